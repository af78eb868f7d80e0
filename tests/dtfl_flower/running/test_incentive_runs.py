import numpy as np
import pandas as pd
import pytest
from bench import Bench, recorded, timed_fleet
from records import assert_same_records

import dtfl_flower as dtfl
from dtfl_flower.config.registry import STRATEGIES
from dtfl_flower.data.validation import validation_rows

SMALL = {
    "strategy": "fedavg",
    "fleet": "ideal",
    "num-clients": 10,
    "num-server-rounds": 4,
    "local-epochs": 3,
    "incentive.scheme": "ebflim",
}


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "twin-paper"])
def test_every_strategy_of_ours_pays_within_the_budget(name):
    values = {**SMALL, "strategy": name, "samples-per-client": 20, "hierarchy.edge-rounds": 2}
    (event,) = Bench(values).run(1)
    paid = {each.device: each.payment for each in event.state.payments}
    assert paid.keys() == event.state.finished.keys()
    assert sum(paid.values()) == pytest.approx(100)


def test_flowers_own_strategies_are_refused():
    with pytest.raises(dtfl.InputError, match=r"incentive\.scheme: FedAvg aggregates by itself"):
        Bench({**SMALL, "strategy": "FedAvg"})


def test_validation_data_is_training_data_that_no_device_holds():
    run = Bench(SMALL).experiment
    held = np.concatenate([run.clients.partition.indices(device) for device in range(10)])
    kept = validation_rows(1437, run.config.incentive, 0)
    assert sorted([*held, *kept]) == list(range(1437))
    assert (len(kept), run.clients.partition.sizes.sum()) == (144, 1437 - 144)


@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_each_misbehaviour_meets_its_answer(tmp_path, noise):
    shares = {f"participants.{name}": 0.1 for name in ("inflating", "free-riding", "mislabelling")}
    run = recorded(tmp_path, {**SMALL, **shares, "participants.noise": noise})
    groups = run.payments.groupby("behaviour").mean(numeric_only=True)
    assert groups.accepted[["free-riding", "mislabelling"]].tolist() == [0, 0]
    assert groups.accepted[["honest", "inflating"]].min() > 0.9
    assert groups.index[groups.flagged > 0].tolist() == ["inflating"]
    assert groups.reported_cost.inflating == pytest.approx(2 * groups.true_cost.inflating)
    assert groups.payment.honest > 4 * groups.payment.inflating > groups.payment.mislabelling == 0
    np.testing.assert_array_equal(run.clients.outcome == "discarded", run.payments.accepted == 0)


@pytest.mark.parametrize(
    "partition",
    ["dirichlet", *(pytest.param(p, marks=pytest.mark.slow) for p in ("shards", "labels"))],
)
def test_screening_tells_skewed_data_from_flipped_labels(tmp_path, partition):
    values = {"strategy": "fedavg", "incentive.scheme": "ebflim", "partition": partition}
    ledger = recorded(tmp_path, {**values, "participants.mislabelling": 0.3}).payments
    discarded = 1 - ledger.groupby("behaviour").accepted.mean()
    assert discarded.honest < 0.02
    assert discarded.mislabelling > 0.5


def test_expelled_devices_are_not_invited_again(tmp_path):
    values = {**SMALL, "participants.mislabelling": 0.2, "incentive.expel-after": 2}
    rounds = recorded(tmp_path, values).rounds
    assert rounds.selected.tolist() == [10, 10, 8, 8]
    assert rounds.note.str.startswith("Expelled: d").tolist()[:3] == [False, True, False]


def test_a_broadcast_gets_no_honest_device_flagged(tmp_path):
    values = {"strategy": "hierarchical", "fleet": "square", "hierarchy.edges": 1}
    ledger = recorded(tmp_path, {**SMALL, **values, "num-server-rounds": 1}).payments
    np.testing.assert_allclose(ledger.reported_cost, ledger.audited_cost)


def test_a_mislabeller_alone_on_its_edge_is_compared_with_the_other_edges(tmp_path):
    values = {"strategy": "hierfavg", "num-clients": 5, "participants.mislabelling": 0.2}
    ledger = recorded(tmp_path, {**SMALL, **values, "num-server-rounds": 1}).payments
    paid = ledger.groupby("behaviour").payment.mean()
    assert paid.mislabelling < paid.honest / 10


def test_a_stale_model_sent_back_untouched_is_not_paid(tmp_path):
    values = {"strategy": "fedbuff", "fleet": "synthetic", "participants.free-riding": 0.3}
    ledger = recorded(tmp_path, {**SMALL, **values, "fedbuff.buffer": 4}).payments
    assert set(ledger.query("behaviour == 'free-riding'").payment) == {0}


def test_a_round_with_nothing_left_says_so(tmp_path):
    values = {**SMALL, "participants.free-riding": 1.0, "num-server-rounds": 1}
    assert recorded(tmp_path, values).rounds.note[0].startswith("Screening left out every update")


def test_stalling_passes_the_audit_up_to_the_deadline(tmp_path):
    values = {"participants.stalling": 1.0, "deadline-s": 10.0, "num-server-rounds": 1}
    run = recorded(tmp_path, {**SMALL, **timed_fleet(tmp_path, [1, 4]), **values, "num-clients": 2})
    ledger = run.payments
    np.testing.assert_allclose(ledger.true_cost, [2, 8], rtol=1e-3)
    for column in (ledger.reported_cost, ledger.audited_cost, run.clients.duration_s):
        np.testing.assert_allclose(column, [4, 9.7], rtol=1e-3)
    assert not ledger.flagged.any()


def test_participants_drift_to_honesty_and_the_ledger_survives_resuming(tmp_path):
    values = {
        **SMALL,
        "participants.inflating": 0.7,
        "participants.adaptation": 0.5,
        "incentive.threshold": 0.0,
        "samples-per-client": 20,
    }
    whole = recorded(tmp_path, {**values, "num-server-rounds": 8})
    honest = whole.payments.behaviour.eq("honest").groupby(whole.payments["round"]).sum()
    assert (honest[1], honest[8]) == (3, 10)

    half = recorded(tmp_path, {**values, "num-server-rounds": 2})
    rest = dtfl.run(None, {"num-server-rounds": 8}, out=half.folder, resume=True, quiet=True)
    assert_same_records(rest, whole)
    pd.testing.assert_frame_equal(rest.payments, whole.payments)
    assert "Reputation" in (rest.folder / "report.html").read_text()


def test_a_delay_hides_no_inflater_from_the_audit(tmp_path):
    values = {"participants.inflating": 0.5, "num-clients": 4, "latency-s": 5.0}
    run = recorded(tmp_path, {**SMALL, **timed_fleet(tmp_path, [0.1] * 4), **values})
    ledger = run.payments
    assert ledger.flagged.tolist() == (ledger.behaviour == "inflating").tolist()
    np.testing.assert_allclose(ledger.reported_cost[ledger.flagged == 0], 5.2, rtol=1e-3)


def test_a_staller_aims_at_the_deadline_and_not_at_its_grace(tmp_path):
    values = {"strategy": "hierfavg", "participants.stalling": 0.25, "participants.inflation": 3.0}
    run = recorded(tmp_path, values | {"num-clients": 8, "num-server-rounds": 1})
    assert "late" not in run.summary["outcomes"]
