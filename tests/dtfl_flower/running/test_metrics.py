"""`metric` and `target` in whole runs, and the final model's scores on each device."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from nodes import InProcessNodes
from sklearn import metrics
from torch.nn import functional

import dtfl_flower as dtfl
from dtfl_flower.config.metrics import METRICS, Goal
from dtfl_flower.config.schema import FLOWER_DEFAULTS, parse_assignments
from dtfl_flower.experiment import Experiment
from dtfl_flower.records.devices import DeviceScore, device_row, device_summary
from dtfl_flower.records.totals import Totals
from dtfl_flower.running.progress import closing_lines
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.held_out import dealt_rows
from strategies.channels.scoring import questions
from strategies.submodels.policy import SubModel

QUIETLY = {"quiet": True, "report": False}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each site has its own offset, which its inputs do not show. That of `s3` is far off."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("sites")
    x, site = rng.normal(size=(200, 2)), np.arange(200) % 4
    target = 100 + x @ [20, -10] + np.array([0, 2, -2, 30])[site]
    rows = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "target": target, "site": site})
    rows.assign(site=[f"s{each}" for each in site]).to_csv(folder / "all.csv", index=False)
    for number, own in rows.groupby("site"):
        own.drop(columns="site").to_csv(folder / f"s{number}.csv", index=False)
    keys = {"strategy": "fedavg", "fleet": "ideal", "num-server-rounds": 8, "batch-size": 64}
    return keys | {"dataset": str(folder / "all.csv"), "client-column": "site"}


@pytest.fixture(scope="module")
def plain(table, tmp_path_factory):
    return dtfl.run(table, out=tmp_path_factory.mktemp("plain"), **QUIETLY)


def test_a_falling_metric_stops_a_run_which_resumes_to_another_target(table, plain, tmp_path):
    means = plain.rounds.metric.rolling(3).mean()
    assert means.dropna().is_monotonic_decreasing
    run = dtfl.run(table, {"target": means[3] + 1e-6}, out=tmp_path, **QUIETLY)
    assert run.summary["rounds"] == 4
    assert (run.summary["metric"], run.summary["final_accuracy"]) == ("rmse", None)
    assert run.summary["final_metric"] == pytest.approx(plain.rounds.metric[3])
    assert closing_lines(run).startswith(f"RMSE {plain.rounds.metric[3]:.4g} after 4 rounds")
    for target, rounds, reached in ((means[5] + 1e-6, 6, 5), (1e9, 6, 2), ("off", 8, None)):
        run = dtfl.run(None, {"target": target}, out=tmp_path, resume=True, **QUIETLY)
        assert run.summary["rounds"] == rounds
        assert run.summary["time_to_target_s"] == pytest.approx(plain.rounds.clock_s.get(reached))


def test_a_target_of_zero_is_not_off():
    assert dtfl.load_config(FLOWER_DEFAULTS).target_value is None
    for given in (FLOWER_DEFAULTS | {"target": 0}, parse_assignments(["target=0"])):
        assert dtfl.load_config(given).target_value == 0
    totals, values = Totals(), [-1, -1, 1, math.nan, 1, 1, -2, 9]
    totals.retarget(Goal(METRICS["r2"], 0.0), zip(values, range(8), strict=True))
    assert totals.time_to_target_s == 6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metric": "auroc"}, "metric: this task has no 'auroc'. It has rmse, mae, r2, loss"),
        ({"target-accuracy": 0.9}, "target-accuracy: this task has no 'accuracy'"),
        ({"target": 0}, "target = 0: a target for rmse must be above 0"),
        ({"metric": "r2", "target": 80}, "must be at most 1"),
        ({"target": "soon"}, "target = 'soon': it should be a finite number"),
        ({"target": math.inf}, "finite number"),
        ({"target": 0.5, "target-accuracy": 0.9}, "target is 0.5 too"),
        ({"metric": "mae", "target-accuracy": 0.9}, "metric is mae"),
    ],
)
def test_what_cannot_be_watched_is_refused_before_the_run(table, tmp_path, keys, message):
    with pytest.raises(dtfl.InputError, match=message):
        dtfl.run(table, keys, out=tmp_path / "run", **QUIETLY)
    assert not (tmp_path / "run").exists()


def test_a_diverged_model_leaves_valid_json_and_resumes(table, tmp_path, monkeypatch):
    diverged = lambda self, x: torch.full((len(x), 1), math.nan)  # noqa: E731
    monkeypatch.setattr("dtfl_flower.training.evaluation.Evaluator.logits", diverged)
    keys = {"num-server-rounds": 3, "target": 1e9, "evaluate-devices": True}
    dtfl.run(table, keys, out=tmp_path, **QUIETLY)
    run = dtfl.run(None, {"target": 1e10}, out=tmp_path, resume=True, **QUIETLY)
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert {summary[key] for key in ("final_metric", "time_to_target_s", "device_median")} == {None}
    assert "has diverged" in closing_lines(run)


@pytest.mark.slow
def test_devices_score_their_own_examples_and_fine_tune_a_copy(table, plain, tmp_path):
    run = dtfl.run(table, {"fine-tune-steps": 3, "momentum": 0.0}, out=tmp_path, **QUIETLY)
    pd.testing.assert_frame_equal(*(each.rounds.drop(columns="wall_s") for each in (run, plain)))
    torch.testing.assert_close(run.model().state_dict(), plain.model().state_dict())

    data, expected = Experiment(dtfl.load_config(table)).data, []
    x, y, x_test, y_test = map(torch.tensor, (data.x_train, data.y_train, data.x_test, data.y_test))
    for site in range(4):
        model, own, held = run.model(), data.owners.codes == site, data.owners.test_codes == site
        optimiser = torch.optim.SGD(model.parameters(), run.config["learning-rate"])
        losses = []
        for _ in range(4):
            losses.append(functional.mse_loss(model(x_test[held]), y_test[held]).item())
            optimiser.zero_grad()
            (functional.mse_loss(model(x[own]), y[own]) / 4).backward()
            optimiser.step()
        expected.append(np.sqrt([losses[0], losses[3]]) * data.schema.targets[0].deviation)
    np.testing.assert_allclose(run.devices[["metric", "fine_tuned_metric"]], expected, rtol=1e-4)
    assert run.summary["device_worst_tenth"] == pytest.approx(expected[3][0], rel=1e-4)
    assert run.summary["fine_tuned_median"] == pytest.approx(np.median(expected, 0)[1], rel=1e-4)
    assert "On 4 devices' own held-out examples: median" in closing_lines(run)


@pytest.mark.parametrize(("name", "worst"), [("r2", 1.5), ("rmse", 19.5)])
def test_the_worst_tenth_is_in_the_bad_direction(name, worst):
    scores = [DeviceScore(0, 5, {name: v, "loss": 1.0}) for v in [math.nan, *range(1, 21)]]
    rows = [device_row("d", score, METRICS[name]) for score in scores]
    summary = device_summary(rows, True, METRICS[name])
    assert (summary["devices_evaluated"], summary["device_median"]) == (20, 10.5)
    assert summary["device_worst_tenth"] == worst


def test_dealt_examples_have_each_devices_mix_of_labels():
    experiment = Experiment(dtfl.load_config({"partition": "dirichlet", "num-clients": 12}))
    data, split = experiment.data, experiment.clients.partition
    hands = dealt_rows(data, split, np.arange(12), 0)
    assert len(hands) == 12
    for device, rows in hands.items():
        mix = np.bincount(data.y_train[split.indices(device)], minlength=10) / split.sizes[device]
        assert abs(np.bincount(data.y_test[rows], minlength=10) - mix * len(rows)).max() < 1
        assert len(set(rows)) == len(rows) >= 30


def test_nodes_pool_what_the_server_would_find_and_fine_tune(table, tmp_path, monkeypatch):
    nodes, held_out = InProcessNodes(tmp_path, monkeypatch), []
    for name, rows in pd.read_csv(table["dataset"]).groupby("site"):
        x, y = rows[["a", "b"]].to_numpy(), rows.target.to_numpy()
        np.savez(tmp_path / name, x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
        nodes.add(name, data=str(tmp_path / f"{name}.npz"))
        held_out.append((x[40:], y[40:]))
    np.savez(tmp_path / "tiny", x_train=x[:9], y_train=y[:9], x_test=x[9:11], y_test=y[9:11])
    nodes.add("tiny", data=str(tmp_path / "tiny.npz"))
    run = nodes.run(3, metric="r2", **{"fine-tune-steps": 10})
    assert run.summary["evaluation"]["left_out"] == ["tiny"]
    pairs = [(y, run.predict(x).iloc[:, 0]) for x, y in held_out]
    expected = metrics.r2_score(*np.concatenate(pairs, axis=1))
    assert run.summary["final_metric"] == pytest.approx(expected, abs=1e-5)
    own = run.devices.set_index("device").sort_index()
    assert own.metric.tolist() == pytest.approx([metrics.r2_score(*p) for p in pairs], abs=1e-5)
    assert own.fine_tuned_metric["s3"] > own.metric["s3"] + 0.5

    replayed = dtfl.replay(run, out=tmp_path / "replay", **QUIETLY).run
    assert (replayed.summary["metric"], replayed.summary["rounds"]) == ("r2", 3)


@pytest.mark.slow
def test_a_run_on_nodes_texts_replays_with_a_model_of_its_size(tmp_path, monkeypatch):
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for name, line in (("a", "to be, or not"), ("b", "that is the one")):
        pd.DataFrame({"text": [line] * 20}).to_csv(tmp_path / f"{name}.csv", index=False)
        nodes.add(name, data=str(tmp_path / f"{name}.csv"))
    run = nodes.run(2, task="next-token", model="gru", **{"text-length": 16})
    assert run.summary["final_metric"] == pytest.approx(math.exp(run.rounds.loss.iloc[-1]))
    replayed = dtfl.replay(run, out=tmp_path / "replay", **QUIETLY).run
    assert replayed.data.schema.outputs == run.data.schema.outputs
    assert replayed.clients.local_steps.tolist() == run.clients.local_steps.tolist()


def test_a_scout_of_a_regression_tells_its_loss_and_nothing_of_its_targets(table):
    experiment = Experiment(dtfl.load_config(table))
    data, model = experiment.data, SubModel(arrays_of(experiment.model))
    (said,) = experiment.clients.score(questions(np.array([3]), model, 1.0, local_steps=1))
    x, y = (torch.tensor(each[data.owners.codes == 3]) for each in (data.x_train, data.y_train))
    loss = functional.mse_loss(experiment.model(x), y).item()
    assert said == {"num-examples": len(y), "loss": pytest.approx(loss)}
