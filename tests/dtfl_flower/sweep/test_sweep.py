"""Whole sweeps, with their cells run in this process."""

import csv
import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from paths import ROOT

from dtfl_flower import InputError, Run, find_runs, run_sweep
from dtfl_flower.cli import main
from dtfl_flower.records.tables import from_text
from dtfl_flower.sweep import schedule
from dtfl_flower.sweep.cell_run import run_attempt
from dtfl_flower.sweep.store import open_store

TINY = {"strategy": "fedavg", "num-clients": 4, "cohort-size": 2, "num-server-rounds": 2}


class PoolOfThisProcess:
    size = 1

    def __init__(self):
        self.ran = []

    def run(self, cell, attempt):
        self.ran.append(cell.label)
        return run_attempt(cell.values, attempt, rule=cell.rule)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def pool(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    pool, threads = PoolOfThisProcess(), torch.get_num_threads()
    monkeypatch.setattr(schedule, "open_pool", lambda *_: pool)
    yield pool
    torch.set_num_threads(threads)


def sweep(**sections):
    return run_sweep({"config": TINY, **sections}, out="out", report=False)


def write_data(path, seed=0):
    x = np.random.default_rng(seed).normal(size=(40, 3))
    np.savez(path, x_train=x, y_train=x[:, 0] > 0, x_test=x, y_test=x[:, 0] > 0)


def test_each_combination_is_tuned_apart_and_reported_on_other_seeds(capsys):
    table = sweep(
        config={**TINY, "fleet": "ideal"},
        seeds=[1],
        grid={"batch-size": [8, 16]},
        strategies={"fedavg": {"learning-rate": [1e-6, 0.1]}},
        tuning={"seeds": [0], "metric": "final_accuracy"},
    )
    assert table[["phase", "seed", "batch-size", "learning-rate"]].to_numpy().tolist() == [
        *(["tune", 0, size, rate] for size in (8, 16) for rate in (1e-6, 0.1)),
        ["report", 1, 8, 0.1],
        ["report", 1, 16, 0.1],
    ]
    printed = capsys.readouterr().out
    assert "fedavg batch-size=16: best is learning-rate=0.1." in printed
    assert "[6/6, about 0:00:00 left]" in printed
    assert "\x1b" not in printed


def test_a_stopped_trial_is_the_beginning_of_the_same_run():
    config = {**TINY, "num-server-rounds": 12, "target-accuracy": 0.3, "start-width": 0.5}
    config |= {"schedule": "cosine", "fleet": "ideal"}
    space = {"fedavg": {"learning-rate": {"low": 0.001, "high": 1}}}
    tuning = {"seeds": [1], "trials": 2, "start": [{"learning-rate": r} for r in (0.3, 0.001)]}
    tables = [
        sweep(config=config, strategies=space, tuning={**tuning, "stop-early": stops})
        for stops in (True, False)
    ]
    assert [list(table.status[:2]) for table in tables] == [
        ["finished", "stopped"],
        ["finished"] * 2,
    ]
    stopped, whole = (Run(Path("out", t.folder[1])).rounds.drop(columns="wall_s") for t in tables)
    assert len(stopped) < len(whole) == 12
    assert stopped.equals(whole[: len(stopped)])
    assert [run.config["seed"] for run in find_runs([Path("out")])] == [0]


def test_an_extended_grid_runs_only_its_new_cells(pool):
    first = sweep(grid={"batch-size": [64]})
    second = sweep(grid={"batch-size": [128, 64]})
    assert pool.ran == ["fedavg batch-size=64 seed=0", "fedavg batch-size=128 seed=0"]
    assert second.iloc[1].equals(first.iloc[0])


def test_a_changed_input_file_is_not_served_from_old_cells(pool, capsys):
    for seed in (0, 0, 1):
        write_data("data.npz", seed)
        sweep(grid={"dataset": "data.npz"})
    assert len(pool.ran) == 2
    assert capsys.readouterr().out.count("data.npz has changed") == 1


def test_a_changed_default_is_not_served_from_old_cells(tmp_path):
    receipt = tmp_path / "out" / sweep().folder[0] / "cell.json"
    then = json.loads(receipt.read_text())
    then["config"]["batch-size"] = 7
    receipt.write_text(json.dumps(then))
    with pytest.raises(InputError, match="ran with batch-size = 7"):
        sweep()


def test_a_failed_cell_sets_the_exit_code_and_is_tried_again(pool, tmp_path, monkeypatch, capsys):
    (tmp_path / "broken.npz").write_text("not an archive")
    (tmp_path / "study.toml").write_text('[grid]\ndataset = ["broken.npz", "digits"]')
    settings = [part for key, value in TINY.items() for part in ("--set", f"{key}={value}")]
    monkeypatch.setattr(sys, "argv", ["dtfl", "sweep", "study.toml", *settings])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 1
    assert "1 of 2 cells failed" in capsys.readouterr().out
    assert (tmp_path / "runs/study/report/report.html").exists()

    table = run_sweep("study.toml", TINY, report=False)
    assert list(table.status) == ["failed", "finished"]
    assert "broken.npz" in table.error[0]
    assert "Traceback" in (tmp_path / "runs/study" / table.folder[0] / "log.txt").read_text()
    assert pool.ran[2:] == ["fedavg dataset=broken.npz seed=0"]


def test_names_like_formulas_or_html_stay_text(tmp_path):
    names = ["=SUM(1,2).npz", '<img src="x">.npz', "@cmd.npz"]
    for name in names:
        write_data(name)
    table = sweep(grid={"dataset": names})
    with (tmp_path / "out/results.csv").open(newline="") as file:
        written = [row["dataset"] for row in csv.DictReader(file)]
    assert written == ["'=SUM(1,2).npz", '<img src="x">.npz', "'@cmd.npz"]
    assert list(map(from_text, written)) == list(table.dataset) == names
    assert set(table.status) == {"finished"}


def test_only_the_sweeps_own_unfinished_folders_are_replaced(pool, tmp_path):
    folder = tmp_path / "out" / sweep().folder[0]
    (folder / "summary.json").unlink()
    assert list(sweep().status) == ["finished"]
    assert len(pool.ran) == 2

    (folder / "summary.json").unlink()
    (folder / "cell.json").unlink()
    with pytest.raises(InputError, match="not made by this sweep"):
        sweep()
    assert (folder / "rounds.csv").exists()


def test_a_folder_with_someone_elses_results_is_refused(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.csv").write_text("mine")
    with pytest.raises(InputError, match="which no sweep made"):
        sweep()


def test_two_sweeps_cannot_share_a_folder(tmp_path):
    with open_store(tmp_path / "out"), pytest.raises(InputError, match="another sweep is running"):
        sweep()


def test_the_example_compares_an_own_selector(monkeypatch):
    monkeypatch.syspath_prepend(root := ROOT)
    spec = tomllib.loads((root / "examples/own_selector.toml").read_text())
    spec |= {"base": str(root / "examples" / spec["base"]), "seeds": [0]}
    spec["config"]["num-server-rounds"] = 2
    table = run_sweep(spec, out="out", report=False)
    assert set(table.strategy) == {"examples.own_selector:Quickest", "fedavg", "oort"}
    assert set(table.status) == {"finished"}


OWN_CODE = {
    "model": "from torch.nn import *\nown = lambda: Sequential(Flatten(), Linear(64, 10))",
    "dataset": "import numpy as np\ndef own():\n    return np.eye(20), np.arange(20) % 2",
    "strategy": "from flwr.serverapp.strategy import FedAvg as own",
}


@pytest.mark.parametrize("key", OWN_CODE)
def test_changed_code_is_not_served_from_old_cells(pool, capsys, monkeypatch, tmp_path, key):
    Path(f"own_{key}.py").write_text(f"import own_{key}_sizes\n{OWN_CODE[key]}")
    monkeypatch.syspath_prepend(tmp_path)
    for width in (8, 8, 16):
        Path(f"own_{key}_sizes.py").write_text(f"WIDTH = {width}")
        assert list(sweep(config={**TINY, key: f"own_{key}:own"}).status) == ["finished"]
    assert len(pool.ran) == 2
    assert capsys.readouterr().out.count(f"own_{key}:own has changed") == 1


def test_a_moved_file_keeps_its_cells(pool):
    write_data("data.npz")
    first = sweep(grid={"dataset": "data.npz"})
    Path("data.npz").rename("moved.npz")
    assert list(sweep(grid={"dataset": "moved.npz"}).folder) == list(first.folder)
    assert len(pool.ran) == 1


def test_a_stopped_sweeps_tuning_runs_are_not_results(pool, monkeypatch):
    def run_until_the_last(cell, attempt):
        if cell.values["seed"] == 2:
            raise KeyboardInterrupt
        return run_attempt(cell.values, attempt)

    monkeypatch.setattr(pool, "run", run_until_the_last)
    tuning = {"seeds": [0], "metric": "final_accuracy"}
    with pytest.raises(KeyboardInterrupt):
        sweep(seeds=[1, 2], strategies={"fedavg": {"batch-size": [64, 128]}}, tuning=tuning)
    for folder in (".", "out", "out/cells"):
        assert [run.config["seed"] for run in find_runs([Path(folder)])] == [1]


def test_what_a_user_adds_to_a_sweeps_folder_outlives_its_next_start():
    cell = Path("out", sweep().folder[0])
    sweep()
    assert {path.name for path in Path("out").glob("*.*")} == {".sweep", "results.csv"}
    Path("out/results.csv").write_text("mine")
    (cell / "notes.txt").write_text("also mine")
    (cell / "summary.json").unlink()
    sweep()
    assert Path("out/results.kept.csv").read_text() == "mine"
    assert (cell / "notes.txt").read_text() == "also mine"
