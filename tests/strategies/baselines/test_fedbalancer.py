import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from bench import Bench, ended_round, recorded, timed_fleet
from nodes import InProcessNodes
from records import assert_same_model
from torch.nn.functional import cross_entropy

import dtfl_flower as dtfl
from dtfl_flower.training.errands.hard_examples import chosen
from strategies.baselines.fedbalancer import peak_s
from strategies.channels.orders import Orders
from strategies.protocol.parcels import Parcel
from strategies.submodels.policy import SubModel

KEYS = {"strategy": "fedbalancer", "batch-size": 4, "samples-per-client": 20}


def test_the_peak_is_where_most_finish_for_the_time():
    assert peak_s(np.array([9.0, 2.0, 3.0, 3.5, 20.0])) == 3.5


@pytest.mark.parametrize(
    ("fitting", "hard_share", "hard", "easy"),
    [(2, 1.0, 4, 0), (6, 1.0, 4, 2), (4, 0.75, 3, 1), (9, 0.5, 4, 5), (99, 0.5, 4, 6)],
)
def test_a_device_takes_what_fits_or_all_that_are_hard(fitting, hard_share, hard, easy):
    taken = chosen(np.arange(10.0), 6.0, fitting, hard_share, np.random.default_rng(0))
    assert (len(set(taken[taken >= 6])), len(set(taken[taken < 6]))) == (hard, easy)


def test_a_device_scores_all_examples_once_and_then_refreshes_those_it_trains_on():
    bench = Bench({**KEYS, "fleet": "ideal", "num-clients": 2, "model": "mlp"})
    run = bench.experiment
    rows = run.clients.partition.indices(1)
    x, y = torch.from_numpy(run.data.x_train[rows]), torch.from_numpy(run.data.y_train[rows])
    truth = cross_entropy(run.model(x), y, reduction="none").detach().numpy()

    def trained(state, threshold):
        told = {"local_steps": 1, "loss_threshold": threshold, "fitting_examples": 1}
        orders = Orders.of(np.array([1]), SubModel(bench.start), 60.0, **told)
        (piece,) = run.clients.train(replace(orders, parcels=[Parcel({}, state)]))
        assert piece.block.weights.tolist() == [20]
        return piece.reports[0], piece.parcels[0].state["losses"]

    hardest = np.sort(truth)[-4:]
    report, losses = trained({}, float(hardest[0]) - 1e-5)
    np.testing.assert_allclose(losses, truth, rtol=1e-5)
    figures = report.loss, report.least_loss, report.high_loss, report.hard_examples
    assert figures == pytest.approx((hardest.mean(), truth.min(), np.percentile(truth, 80), 4))

    kept = np.where(np.arange(20) < 3, 99, 0).astype(np.float32)
    _, losses = trained({"losses": kept}, 50.0)
    np.testing.assert_allclose(losses, np.where(kept, truth, 0), rtol=1e-5)


def test_the_first_pass_is_on_the_clock_once(tmp_path):
    fleet = timed_fleet(tmp_path, [1])
    path = tmp_path / "fleet.csv"
    path.write_text(path.read_text().replace("1e4", "0.1"))
    bench = Bench(fleet | KEYS)
    first, second = (event.state.finished[0].report for event in bench.run(2))
    forward_s = 2 * (64 * 64 + 64 * 10) / 1e8
    assert first.compute_s == pytest.approx(20 * 4 * forward_s, rel=0.05)
    assert second.compute_s == pytest.approx(first.compute_s * 3 / 4)


@pytest.mark.parametrize(
    ("ratio", "deadline_s", "steps"), [(1.0, 16, [10, 10, 10, 1]), (0.5, 11.5, [10, 10, 4, 1])]
)
def test_the_deadline_and_the_steps_by_hand(tmp_path, ratio, deadline_s, steps):
    """A step takes 0.8 s and transfers 3, 3, 8 and 40 s. One epoch peaks at 7 s, two at 16 s."""
    fleet = timed_fleet(tmp_path, [1.5, 1.5, 4, 20])
    bench = Bench(fleet | KEYS | {"local-epochs": 2})
    planner, devices = bench.strategy.planner, np.arange(4)
    planner.estimator.refresh(bench.channel, devices)
    table, flops = planner.estimator.twins.table, bench.strategy.policy.cost(1).flops_per_sample
    table["log_gflops"], table["finished_rounds"] = np.log(4 * flops / 0.8e9), 1
    planner.lists.used, planner.deadline_ratio = dict.fromkeys(range(4), 1), ratio
    plan = planner.plan_for(2, devices, bench.channel)
    assert plan.deadline_s == pytest.approx(1.2 * deadline_s, rel=1e-4)
    assert plan.steps.tolist() == steps
    assert plan.told["fitting_examples"].tolist() == [4 * -(-each // 2) for each in steps]


def test_the_threshold_and_the_ratios_follow_the_reports_but_not_one_liar():
    planner = Bench({**KEYS, "fedbalancer.window": 2, "fedbalancer.threshold-step": 0.25})
    planner = planner.strategy.planner
    planner.estimator.twins.make_room(np.arange(3))
    ratios = []
    for number, loss in enumerate([4, 4, 3, 3, 2, 2, 2.5, 2.5], 1):
        state = ended_round([0, 1, 2], dict.fromkeys(range(3), (1.0, 10, loss)))
        for reply, low, high in zip(state.finished.values(), (1, 2, 3), (1, 2, 1e9), strict=True):
            reply.report.least_loss, reply.report.high_loss = low, high
        planner.learn(number, state)
        ratios.append((planner.threshold_ratio, planner.deadline_ratio))
    assert np.ravel(ratios[1::2]) == pytest.approx([0, 1, 0.25, 0.95, 0.5, 0.9, 0.25, 0.95])
    assert planner.threshold == pytest.approx(1 + 0.25 * ((1 + 2 + 20) / 3 - 1))


@pytest.mark.parametrize(("key", "value"), [("client", "scaffold"), ("api", "fit")])
def test_it_refuses_what_leaves_no_room_for_its_lists(key, value):
    with pytest.raises(dtfl.InputError, match=f"^{key}"):
        Bench({**KEYS, key: value})


@pytest.mark.slow
def test_real_nodes_keep_their_lists_and_make_a_lost_one_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DTFL_CACHE_DIR", str(tmp_path / "cache"))
    nodes, told = InProcessNodes(tmp_path, monkeypatch), []
    for device in range(2):
        nodes.add(f"d{device:02}", **{"partition-id": device, "num-partitions": 2})
    keys = KEYS | {"local-steps": 3}
    simulated = recorded(tmp_path, keys | timed_fleet(tmp_path, [1, 1]) | {"num-server-rounds": 1})
    first = nodes.run(1, **keys)
    assert_same_model(first, simulated, atol=1e-6)

    answer = nodes._answer

    def noting(name, message, context):
        if name == "d00" and "scores-first" in (config := message.content.get("config", {})):
            told.append(config["scores-first"])
        return answer(name, message, context)

    monkeypatch.setattr(nodes, "_answer", noting)
    nodes.script = {3: lambda: shutil.rmtree(tmp_path / "cache" / "client-states")}
    rows = nodes.run(5, **keys, resume=str(first.folder)).clients
    assert rows.outcome[rows.device == "d00"].tolist() == [
        *("completed", "completed", "error", "completed", "completed")
    ]
    assert told == [False, False, True, False]
