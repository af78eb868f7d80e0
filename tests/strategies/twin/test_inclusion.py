"""No site is silently left out."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import torch
from bench import Bench, recorded, timed_fleet
from records import assert_same_records
from sklearn.datasets import load_digits

import dtfl_flower as dtfl
from dtfl_flower.records.recorder import Recorder
from strategies.aggregation.aggregator import Updates
from strategies.aggregation.mean import MaskedMean
from strategies.channels.scoring import Score, questions
from strategies.planning.patience import LEAST_PATIENCE_S
from strategies.rounds.part import Horizon
from strategies.submodels.policy import SubModel
from strategies.twin.scouting import Answer
from strategies.twin.seats import Reserved, Seats

DIGITS = load_digits()
Y = DIGITS.target
PAIRS = Y // 2


def sites(folder, owner, mbps, gflops=1.0, x=DIGITS.data / 16, y=Y):
    """Return the keys of a run in which site `owner[i]` holds digit i, but for every fifth."""
    test = np.arange(len(Y)) % 5 == 0
    names = np.array([f"s{site:03}" for site in range(len(mbps))])
    splits = {"x_train": x[~test], "y_train": y[~test], "x_test": x[test], "y_test": y[test]}
    np.savez(folder / "d.npz", **splits, client=names[owner[~test]])
    rows = zip(names, mbps, np.broadcast_to(gflops, len(mbps)), strict=True)
    lines = (f"{name},0,{link},{speed}" for name, link, speed in rows)
    (folder / "f.csv").write_text("\n".join(["device,time_s,link_mbps,gflops", *lines]))
    return {
        "dataset": str(folder / "d.npz"),
        "client-column": "client",
        "fleet": str(folder / "f.csv"),
    }


def test_a_slow_site_is_learnt_in_the_default_rounds(tmp_path):
    run = recorded(tmp_path, sites(tmp_path, PAIRS, [20, 20, 20, 20, 1]))
    assert run.summary["worst_class_accuracy"] >= 0.7
    assert (run.summary["never_heard"], run.summary["weak_classes"]) == ([], {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mbps", "gflops", "values"),
    [
        ([20, 20, 20, 20, 0.001], 1, {}),
        ([20, 20, 0.3, 0.02, 1], 1, {"seed": 1}),
        ([20] * 5, [1, 1, 1, 1, 1e-5], {}),
        ([20, 20, 20, 20, 0.1], 1, {"cohort-size": 2}),
        ([20, 20, 20, 20, 1], 1, {"deadline-s": 0.5, "latency-s": 0.0}),
    ],
    ids=["far slower", "several", "slow to compute", "small cohort", "a deadline given"],
)
def test_slow_sites_are_learnt_however_slow(tmp_path, mbps, gflops, values):
    run = recorded(tmp_path, sites(tmp_path, PAIRS, mbps, gflops) | values)
    assert run.summary["worst_class_accuracy"] >= 0.7


@pytest.mark.slow
def test_a_slow_site_of_a_regression_is_learnt(tmp_path):
    x, owner = np.random.default_rng(0).normal(size=(len(Y), 3)), np.arange(len(Y)) // 5 % 5
    x[:, 2] = odd = owner == 4
    y = np.where(odd, 3 * x[:, 1], x[:, 0])
    values = sites(tmp_path, owner, [20, 20, 20, 20, 0.01], x=x, y=y)
    errors = recorded(tmp_path, values).predict(x[odd]).iloc[:, 0] - y[odd]
    assert errors.std() < 0.5 * y[odd].std()


@pytest.mark.slow
def test_one_site_among_more_than_are_polled_is_learnt(tmp_path):
    owner = np.where(Y == 9, 0, 1 + np.arange(len(Y)) // 5 % 59)
    values = sites(tmp_path, owner, [0.05, *[20] * 59]) | {"twin.candidates": 25}
    run = recorded(tmp_path, values)
    predicted = run.model()(torch.from_numpy(run.data.x_test)).argmax(1).numpy()
    assert (predicted[run.data.y_test == 9] == 9).mean() > 0.6
    assert run.candidates.groupby("round").size().max() == 25


@pytest.mark.slow
def test_a_site_whose_inputs_differ_gets_a_seat_and_one_like_the_rest_does_not(tmp_path):
    owner = np.arange(len(Y)) // 5 % 8
    x = np.where((owner == 7)[:, None], 1 - DIGITS.data / 16, DIGITS.data / 16)
    run = recorded(tmp_path, sites(tmp_path, owner, [20] * 6 + [0.1, 0.1], x=x))
    updates = run.clients[run.clients.outcome == "completed"].device.value_counts()
    assert updates["s007"] >= 15
    assert run.summary["final_accuracy"] > 0.9


def test_a_dead_link_delays_the_run_once_and_is_named(tmp_path, capsys):
    values = sites(tmp_path, PAIRS, [20, 20, 20, 20, 0]) | {"num-server-rounds": 12}
    run = dtfl.run(values, out=tmp_path / "run", report=False)
    assert (run.rounds.clock_s.diff() > 2).sum() == 1
    assert LEAST_PATIENCE_S < run.summary["clock_s"] < LEAST_PATIENCE_S + 20
    printed = capsys.readouterr().out
    assert "Never heard from in training: s004." in printed
    assert "Classes near zero: 8 (0%), 9 (0%)." in printed


@pytest.mark.parametrize(
    ("devices", "cohort"), [(12, 1), pytest.param(90, 4, marks=pytest.mark.slow)]
)
def test_every_device_is_asked_and_heard_again_and_again(tmp_path, devices, cohort):
    values = timed_fleet(tmp_path, np.geomspace(0.01, 3, devices).tolist())
    bench = Bench(values | {"cohort-size": cohort, "twin.candidates": 6, "predictor.rule": True})
    within = max(30, 3 * devices // cohort)
    events, asked = bench.run(2 * within), defaultdict(list)
    for _, orders in bench.pushes:
        for device, number in zip(orders.devices, orders.column("server_round"), strict=True):
            asked[device].append(number)
    assert max(np.diff([0, *asked[d], 2 * within + 1]).max() for d in range(devices)) <= within
    heard = ({*event.state.scored, *event.state.finished} for event in events[:within])
    assert set().union(*heard) == set(range(devices))


@pytest.mark.slow
def test_a_run_killed_with_answers_in_flight_resumes_to_the_same_records(tmp_path, monkeypatch):
    values = sites(tmp_path, PAIRS, [20, 20, 20, 0, 0.01])
    values |= {"num-server-rounds": 18, "checkpoint-every-s": 0.0}
    options, record, in_flight = {"quiet": True, "report": False}, Recorder.record, []
    whole = dtfl.run(values, out=tmp_path / "whole", **options)

    def record_then_stop(self, event):
        if event.server_round in (3, 6, 12)[len(in_flight) :][:1]:
            in_flight.append(set(self._channel.lasting()))
            raise KeyboardInterrupt
        return record(self, event)

    monkeypatch.setattr(Recorder, "record", record_then_stop)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            dtfl.run(values, out=tmp_path / "parts", resume=True, **options)
    assert_same_records(dtfl.run(values, out=tmp_path / "parts", resume=True, **options), whole)
    assert in_flight[0] == {3, 4}
    assert "s004" in set(whole.clients[whole.clients.outcome == "completed"].device)


def test_the_paper_has_no_scouts(tmp_path):
    values = timed_fleet(tmp_path, [0.5, 0.5, 900]) | {"strategy": "twin-paper"}
    bench = Bench(values | {"predictor.rule": True, "deadline-s": 10.0})
    bench.run(3)
    assert {message.metadata.message_type for message in bench.sent} == {"train"}


def holders_over_time(loss_when_seated, rounds=120):
    """A device reports a loss of 6 unless it has a seat, and stands out above 1.9."""
    seats, found = Seats(), []
    for number in range(1, rounds + 1):
        found.append(len(seats.holders(number, Horizon())))
        if found[-1]:
            seats.note_loss(number, 0, loss_when_seated, 1.9)
        elif number % 5 == 0:
            seats.hear(number, Answer(0, Score(32, 6.0), number), 1.9)
    return np.flatnonzero(np.diff(found)).tolist()


def test_a_seat_takes_two_scores_and_lasts_longer_each_time_that_it_is_needed():
    assert [n + 1 for n in holders_over_time(0.4)] == [10, 40, 50, 110]


def test_a_device_that_a_seat_does_not_help_loses_it_for_good():
    assert [n + 1 for n in holders_over_time(6.0)] == [10, 40]


def test_fixed_weights_by_hand():
    reserved = Reserved({0: 0.2, 3: 0.3}, MaskedMean({"w": np.zeros(3)}))
    mean = reserved.result_of([Updates(np.arange(3), {"w": np.eye(3)}, np.array([500.0, 10, 30]))])
    assert mean.arrays["w"] == pytest.approx([0.2, 0.2, 0.6])


def test_a_group_within_a_class_that_only_a_slow_site_holds_is_learnt(tmp_path):
    owner = np.where(Y == 9, 4, np.arange(len(Y)) // 5 % 5)
    values = sites(tmp_path, owner, [20, 20, 20, 20, 1], y=np.isin(Y, [0, 1, 2, 4, 9]).astype(int))
    run = recorded(tmp_path, values)
    assert (run.predict(DIGITS.data[Y == 9] / 16).prediction == 1).mean() > 0.7


def test_a_scouts_sample_holds_every_class_and_stands_for_all_its_data(tmp_path):
    values = sites(
        tmp_path, np.zeros(len(Y), int), [20], y=np.where(np.arange(len(Y)) < 6, 2, Y < 9)
    )
    bench = Bench(values | {"batch-size": 4})
    clients, asked = bench.experiment.clients, questions(np.zeros(1, int), SubModel(bench.start), 9)
    whole, sample = (next(clients.score(asked.telling(local_steps=n))) for n in (None, 32))
    assert sample["class-examples"] == [62, 62, 4]
    assert sample["loss"] == pytest.approx(whole["loss"], rel=0.1)


def test_every_unit_is_trained_under_a_deadline_that_the_whole_model_cannot_meet(tmp_path):
    # At 2 bits up and 6 down, the whole model takes 2 s.
    values = timed_fleet(tmp_path, [7.7] * 3) | {"deadline-s": 1.6, "predictor.rule": True}
    bench = Bench(values)
    events = bench.run(12)
    assert all(cost.pruning_ratio for event in events for cost in event.state.costs.values())
    assert (events[-1].arrays["1.weight"] != bench.start["1.weight"]).any(1).all()


@pytest.mark.parametrize(("up_mbps", "waits"), [(0, 1), (2e-5, 3)])
def test_a_site_that_downloads_but_cannot_upload_stops_delaying_the_run(tmp_path, up_mbps, waits):
    values = sites(tmp_path, PAIRS, [20, 20, 20, 20, up_mbps])
    fleet = pd.read_csv(values["fleet"]).assign(downlink_mbps=20)
    fleet.to_csv(values["fleet"], index=False)
    run = dtfl.run(values, out=tmp_path / "run", quiet=True, report=False)
    assert (run.rounds.clock_s.diff() > 100).sum() == waits
