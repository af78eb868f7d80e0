"""A replay predicts runs on nodes whose links are known, and is an ordinary run."""

import math
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from shaped import Shape, ShapedNodes, steady
from typer.testing import CliRunner

import dtfl_flower as dtfl
from dtfl_flower.cli import app

QUIETLY = {"quiet": True, "report": False}


def shapes():
    return {
        "=wavy": Shape(lambda t: 0.5, lambda t: 0.12 + 0.06 * math.sin(t // 5), loading_s=3),
        "slow": steady(0.2, 0.04, latency_s=0.6, step_s=0.002, loading_s=3),
        "007": steady(1, 0.5, step_s=0.05, loading_s=3),
    }


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        nodes = ShapedNodes(tmp_path_factory.mktemp("real"), patch, shapes(), server_s=0.5)
        return nodes.run(8, partition="dirichlet")


def test_the_same_run_keeps_its_clock_and_its_partitions(real, tmp_path):
    replay = dtfl.replay(real, out=tmp_path, **QUIETLY)
    assert replay.run.rounds.clock_s.tolist() == pytest.approx(real.rounds.clock_s, rel=0.02)
    steps = [
        run.clients.groupby("device").local_steps.max().to_dict() for run in (real, replay.run)
    ]
    assert steps[0] == steps[1] and len(set(steps[0].values())) == 3
    clocks_s = [run.summary["clock_s"] for run in (real, replay.run)]
    assert replay.times.loc["clock_s"].tolist() == pytest.approx(clocks_s)


@pytest.mark.parametrize(
    "change",
    [
        {"strategy": "federated-dropout", "federated-dropout.keep": 0.2},
        {"deadline-s": 3.0, "num-server-rounds": 16},
        {"local-epochs": 10},
    ],
    ids=["smaller messages", "a deadline", "more work"],
)
def test_a_changed_run_is_predicted(real, tmp_path, monkeypatch, change):
    predicted = dtfl.replay(real, change, out=tmp_path / "replay", **QUIETLY).run.rounds
    nodes = ShapedNodes(tmp_path, monkeypatch, shapes(), server_s=0.5)
    observed = nodes.run(8, partition="dirichlet", **change).rounds
    later_s = [rounds.clock_s.diff().mean() for rounds in (predicted, observed, real.rounds)]
    assert later_s[0] == pytest.approx(later_s[1], rel=0.1)
    assert later_s[2] != pytest.approx(later_s[1], rel=0.3)


@pytest.mark.parametrize(
    "keys",
    [
        {"strategy": "power-of-choice", "cohort-size": 1},
        {"strategy": "fedbuff", "fedbuff.buffer": 2},
    ],
    ids=lambda keys: keys["strategy"],
)
def test_waits_that_the_simulator_charges_are_not_the_servers_time(tmp_path, monkeypatch, keys):
    nodes = ShapedNodes(tmp_path, monkeypatch, {name: steady(0.2, 0.2) for name in "abc"}, 0.2)
    replay = dtfl.replay(real := nodes.run(5, **keys), out=tmp_path / "replay", **QUIETLY)
    assert replay.run.config["server-s"] == pytest.approx(0.2, abs=0.02)
    assert replay.times.predicted.clock_s == pytest.approx(real.summary["clock_s"], rel=0.15)


def test_the_folder_moves_resumes_and_is_reported_on(real, tmp_path, monkeypatch):
    whole = dtfl.replay(real, {"num-server-rounds": 4}, out=tmp_path / "whole", **QUIETLY).run
    dtfl.replay(real, {"num-server-rounds": 2}, out=tmp_path / "first", **QUIETLY)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    run = dtfl.run(None, {"num-server-rounds": 4}, out=moved, resume=True, quiet=True)
    pd.testing.assert_frame_equal(run.clients, whole.clients)
    assert run.config["fleet"] == str(moved / "fleet.csv")
    assert 'fleet = "fleet.csv"' in (moved / "config.toml").read_text()
    assert (moved / "report.html").exists()


def test_a_delay_that_is_set_replaces_the_fitted_one(real, tmp_path):
    replay = dtfl.replay(real, {"latency-s": 20, "num-server-rounds": 1}, out=tmp_path, **QUIETLY)
    assert replay.run.clients.duration_s.between(20, 26).all()


def test_the_commands_print_the_times_and_write_one_fleet(real, tmp_path):
    def printed(*words):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output

    output = printed("replay", real.folder, "--set", "evaluate-every=2", "--out", tmp_path / "r")
    assert re.search(rf"Clock at the end, s +{real.summary['clock_s']:.2f} +[\d.]+ +[-+]", output)
    assert "another evaluate-every" in output
    assert "server-s=0.5" in printed("fleet", "export", real.folder, "--out", tmp_path / "f.csv")
    pd.testing.assert_frame_equal(*map(pd.read_csv, (tmp_path / "f.csv", tmp_path / "r/fleet.csv")))


def test_nodes_own_data_is_stood_in_for(tmp_path, monkeypatch):
    nodes = ShapedNodes(tmp_path, monkeypatch, {"few": steady(1, 1), "many": steady(1, 1)})
    for name, count in (("few", 100), ("many", 2000)):
        x = np.random.default_rng(count).normal(size=(count, 5))
        np.savez(tmp_path / f"{name}.npz", x=x, y=x[:, 0] > 0)
        nodes.add(name, data=str(tmp_path / f"{name}.npz"))
    real = nodes.run(3)
    replay = dtfl.replay(real, out=tmp_path / "replay", **QUIETLY)
    observed, predicted = (
        run.clients.sort_values(["round", "device"]) for run in (real, replay.run)
    )
    assert predicted.local_steps.tolist() == observed.local_steps.tolist()
    assert predicted.duration_s.tolist() == pytest.approx(observed.duration_s, rel=0.03)
    assert replay.times.predicted.clock_s == pytest.approx(real.summary["clock_s"], rel=0.05)
    assert "final_accuracy" not in replay.times.index and "random examples" in replay.notes[-1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"deadlin-s": 3}, "did you mean 'deadline-s'"),
        ({"fleet": "ideal"}, "fleet: a replay"),
        ({"num-clients": 9}, "num-clients: the real run had only 3"),
        ({"model": "frozen_models:body", "start-width": 0.25}, "cannot grow"),
        ({"partition": "column"}, "needs client-column"),
    ],
)
def test_bad_settings_leave_no_folder(real, tmp_path, overrides, message):
    with pytest.raises(dtfl.InputError, match=message):
        dtfl.replay(real, overrides, out=tmp_path / "replay", **QUIETLY)
    assert not (tmp_path / "replay").exists()


def test_wrong_folders_are_refused(real, tmp_path):
    with pytest.raises(dtfl.InputError, match="is not a run's folder"):
        dtfl.replay(tmp_path)
    simulated = dtfl.replay(real, {"num-server-rounds": 1}, out=tmp_path, **QUIETLY).run
    with pytest.raises(dtfl.InputError, match="did not run on real nodes"):
        dtfl.replay(simulated)
    with pytest.raises(dtfl.InputError, match="already exists"):
        dtfl.replay(real, out=tmp_path)
    assert (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    ("table", "column", "value", "message"),
    [
        ("telemetry", "partition_id", "first", "row 2, column partition_id"),
        ("clients", "started_s", None, "row 2: started_s is empty"),
    ],
)
def test_an_edited_record_is_refused_by_its_row(real, tmp_path, table, column, value, message):
    path = shutil.copytree(real.folder, tmp_path / "real") / f"{table}.csv"
    pd.read_csv(path).assign(**{column: value}).to_csv(path, index=False)
    with pytest.raises(dtfl.InputError, match=message):
        dtfl.replay(path.parent, out=tmp_path / "replay", **QUIETLY)


def test_an_export_replaces_none_of_the_runs_own_files(real):
    before = (path := real.folder / "rounds.csv").read_bytes()
    result = CliRunner().invoke(app, ["fleet", "export", str(real.folder), "--out", str(path)])
    assert result.exit_code == 1 and path.read_bytes() == before
