"""Through `flwr run` and real Ray."""

import re
import subprocess
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from paths import ROOT
from records import assert_same_model

import dtfl_flower as dtfl
from dtfl_flower.launch.superlink import PrivateFlower
from dtfl_flower.training.stacked import packing
from dtfl_flower.training.trainer import Trainer

pytestmark = pytest.mark.slow
FILES = {
    "config.toml",
    "rounds.csv",
    "clients.csv",
    "candidates.csv",
    "summary.json",
    "model.safetensors",
    "report.html",
}


@pytest.fixture(scope="module")
def flower():
    with PrivateFlower() as private:
        yield private


def results_in(log):
    return dtfl.Run(Path(re.search(r"^Results: (.+)$", log, re.MULTILINE)[1]))


def test_the_readme_lines_work_with_two_nodes_and_with_fifty(tmp_path):
    lines = re.findall(r"^flwr run \. .*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    sizes = []
    with PrivateFlower() as flower:
        for line in lines:
            log = subprocess.run(
                line.replace("flwr run .", f"flwr run {ROOT}"),
                shell=True,
                cwd=tmp_path,
                env=flower.environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            ).stdout
            flower.require_success(log)
            run = results_in(log)
            assert run.folder.parent == tmp_path / "runs"
            assert {path.name for path in run.folder.iterdir()} >= FILES
            assert run.summary["final_accuracy"] > 0.5
            sizes.append(run.config["num-clients"])
    assert sizes == [2, 50]


@pytest.mark.parametrize(
    ("strategy", "api"), [("twin", "train"), ("twin", "fit"), ("twin-paper", "fit")]
)
def test_ray_and_the_batched_engine_agree(flower, tmp_path, monkeypatch, strategy, api):
    if one_by_one := api == "fit":
        # Pruning and few bits have thresholds, which the rounding of a larger stack, or of a sum in
        # another order, can tip a weight across.
        monkeypatch.setattr(packing, "stack_size", lambda *_: 1)
        train, first = Trainer.train, attrgetter("positions")
        monkeypatch.setattr(Trainer, "train", lambda *given: sorted(train(*given), key=first))
    values = dtfl.load_config(
        ROOT / "examples/demo.toml",
        {"strategy": strategy, "num-clients": 12, "cohort-size": 6, "num-server-rounds": 4},
    ).values()
    values["out-dir"] = str(tmp_path)
    if not one_by_one:
        values |= {"compression.up-bits": 32, "compression.down-bits": 32}
    batched = dtfl.run(values, quiet=True, report=False)
    on_ray = results_in(flower.run(ROOT, {**values, "engine": "flower", "api": api}, 12))

    assert batched.clients.pruning_ratio.max() > 0
    pd.testing.assert_frame_equal(on_ray.clients, batched.clients, rtol=1e-4)
    pd.testing.assert_series_equal(on_ray.rounds.clock_s, batched.rounds.clock_s)
    assert_same_model(on_ray, batched, atol=1e-5 if one_by_one else 1e-4)


def test_a_key_at_its_usual_default_wins_on_the_server_and_the_nodes(flower, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3))
    np.savez(tmp_path / "sites.npz", x=x, y=x[:, 0] > 0, site=np.arange(60) < 10)
    values = {"strategy": "twin-paper", "predictor.rule": True, "pruning.levels": 3}
    values |= {"dataset": str(tmp_path / "sites.npz"), "client-column": "site", "partition": "iid"}
    values |= {"num-clients": 2, "num-server-rounds": 1, "out-dir": str(tmp_path)}
    on_ray = results_in(flower.run(ROOT, values, 2))
    assert [on_ray.config[f"pruning.{key}"] for key in ("levels", "min-width")] == [3, 0.3]
    assert_same_model(on_ray, dtfl.run(values, quiet=True, report=False), atol=1e-5)


def test_a_wrong_value_fails_the_run_and_names_the_key(flower):
    with pytest.raises(dtfl.InputError, match=r"finished:failed.*twin\.threshold = 3"):
        flower.run(ROOT, {"twin": {"threshold": 3}})


def test_both_engines_agree_on_the_hierarchy_and_the_ledger(flower, tmp_path):
    values = {
        "strategy": "hierarchical",
        "num-clients": 12,
        "num-server-rounds": 2,
        "hierarchy.edges": 2,
        "hierarchy.edge-rounds": 2,
        "hierarchy.guidance": True,
        "incentive.scheme": "ebflim",
        "participants.inflating": 0.2,
        "participants.mislabelling": 0.2,
        "out-dir": str(tmp_path),
    }
    values = dtfl.load_config(values).values()
    batched = dtfl.run(values, quiet=True, report=False)
    on_ray = results_in(flower.run(ROOT, {**values, "engine": "flower"}, 12))

    assert set(batched.payments.accepted) == set(batched.payments.flagged) == {0, 1}
    for table in ("clients", "hierarchy", "payments"):
        pd.testing.assert_frame_equal(getattr(on_ray, table), getattr(batched, table), rtol=1e-3)
    assert_same_model(on_ray, batched, atol=1e-4)
