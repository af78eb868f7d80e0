"""Which runs a report compares, and which it counts."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from fabricated import make_run

import dtfl_flower as dtfl
from dtfl_flower.report.discovery import search

SMALL = {"num-clients": 2, "samples-per-client": 16, "num-server-rounds": 3}
SMALL |= {"strategy": "fedavg", "target-accuracy": 0.01}
MODEL = """from torch import nn
def net(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.{}(), nn.Linear(64, num_classes))
"""
PRETRAINED = """import numpy, torch
def net():
    layer = torch.nn.Linear(64, 10)
    layer.weight.data = torch.from_numpy(numpy.load("weights.npy"))
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)


def run(**values):
    values = {key.replace("_", "-"): value for key, value in values.items()}
    return dtfl.run(SMALL, values, quiet=True, report=False)


def write_fleet(name, version):
    Path(f"{name}.csv").write_text(f"device,time_s,link_mbps\na,0,{1 + 99 * version}\nb,0,50\n")
    return {"fleet": f"{name}.csv"}


def write_data(name, version, sites=2):
    x = np.random.default_rng(version).normal(size=(40, 3))
    np.savez(name, x=x, y=x[:, 0] > 0, site=np.arange(40) // sites % 2)
    return {"dataset": f"{name}.npz"}


def write_owners(name, version):
    return write_data(name, 0, sites=2 + version) | {"client_column": "site"}


def write_model(name, version):
    Path(f"{name}.py").write_text(MODEL.format(("ReLU", "Tanh")[version]))
    sys.modules.pop(name, None)
    return {"model": f"{name}:net"}


def write_weights(name, version):
    np.save("weights.npy", np.full((10, 64), version / 100, np.float32))
    Path(f"{name}.py").write_text(PRETRAINED)
    sys.modules.pop(name, None)
    return {"model": f"{name}:net"}


@pytest.mark.parametrize(
    "write", [write_fleet, write_data, write_owners, write_model, write_weights]
)
def test_a_task_is_its_contents_whatever_they_are_called(write):
    first = run(**write("first", 0))
    renamed = run(**write("second", 0), seed=1)
    rival = run(**write("third", 0), strategy="over-selection")
    edited = run(**write("first", 1), seed=2)
    table = dtfl.comparison_table([first, renamed, rival])
    assert (table.runs.tolist(), table.speed_up.notna().all()) == ([2, 1], True)
    assert dtfl.comparison_table([edited, rival]).speed_up.isna().all()
    table = dtfl.comparison_table([first, edited])
    assert (table.series.nunique(), table.speed_up.isna().all()) == (2, True)


def test_a_run_that_resumed_with_other_code_is_of_neither_version():
    old, mixed = (run(**write_model("net", 0), seed=seed, target_accuracy=0) for seed in (0, 1))
    new = run(**write_model("net", 1), seed=2, target_accuracy=0)
    mixed = dtfl.run(out=mixed.folder, resume=True, quiet=True, report=False)
    assert dtfl.comparison_table([old, mixed, new]).runs.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"model_mbit": 9.0}, False),
        ({"standardise": False}, False),
        ({"label_column": "other"}, False),
        ({"evaluate_every": 5}, False),
        ({"trace": {"link-unit": "kbit/s"}}, False),
        ({"hierarchy": {"backhaul-mbps": 1.0}}, False),
        ({"learning_rate": 0.5}, True),
        ({"dirichlet_alpha": 9.0}, True),
        ({"synthetic": {"radius-m": 900.0}}, True),
    ],
)
def test_a_key_sets_the_task_if_it_bears_on_it(tmp_path, change, same):
    baseline = make_run(tmp_path / "a", 100, strategy="fedavg", fleet="/f.csv")
    other = make_run(tmp_path / "b", 10, fleet="/f.csv", **change)
    assert dtfl.comparison_table([baseline, other]).speed_up.notna().all() == same


def test_a_copy_or_an_exact_repeat_is_no_second_seed():
    original, repeat, _ = run(), run(), run(seed=1)
    copy = shutil.copytree(original.folder, Path("runs/copy").absolute())
    found = search([Path("runs")])
    assert found.left_out == {copy: f"a copy of {original.folder.name}"}
    assert dtfl.comparison_table(found.runs).runs.tolist() == [2]
    assert dtfl.comparison_table([original, repeat, dtfl.Run(copy)]).runs.tolist() == [1]
