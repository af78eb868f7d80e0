"""Regression, next-token prediction and a user's task, from a file to predictions."""

import copy
import sys
import types

import numpy as np
import pandas as pd
import pytest
import torch
from nodes import InProcessNodes
from pieces import by_job
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error
from torch import nn
from torch.nn import functional

import dtfl_flower as dtfl
from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.gru import CharacterGru
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.tasks.next_token import NEXT_TOKEN
from dtfl_flower.tasks.own import with_own_parts
from dtfl_flower.tasks.regression import regression
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer
from examples.own_task import RareClasses

DIABETES = load_diabetes(scaled=False, as_frame=True).frame
LINES = pd.DataFrame({"role": list("abc") * 10, "text": ["abcd" * (1 + n % 4) for n in range(30)]})


def run(tmp_path, table, name="run", **keys):
    table.to_csv(path := tmp_path / "table.csv", index=False)
    values = {"dataset": str(path)} | {key.replace("_", "-"): v for key, v in keys.items()}
    return dtfl.run(values, out=tmp_path / name, quiet=True, report=False)


def test_a_raw_table_comes_close_to_ridge_in_the_users_units(tmp_path):
    done = run(tmp_path, DIABETES, num_clients=5)
    data, (target,) = done.data, done.data.targets
    ridge = Ridge().fit(data.x_train, data.y_train).predict(data.x_test)
    best = root_mean_squared_error(data.y_test, ridge) * target.deviation
    assert done.summary["metric"] == "rmse"
    assert 40 < done.summary["final_metric"] < 1.2 * best
    held_out = (data.prepare(DIABETES)[:, None] == data.x_test).all(2).any(1)
    found = done.predict(DIABETES[held_out].drop(columns="target")).prediction
    error = root_mean_squared_error(DIABETES.target[held_out], found)
    assert error == pytest.approx(done.summary["final_metric"], rel=1e-4)


def test_nodes_agree_on_targets_that_none_of_them_quotes(tmp_path, monkeypatch):
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for part, name in enumerate("ab"):
        DIABETES[part::2].to_csv(path := tmp_path / f"{name}.csv", index=False)
        nodes.add(name, data=str(path))
    done = nodes.run(rounds=4, **{"label-column": "bmi, target", "learning-rate": 0.2})
    assert [each.mean for each in done.data.targets] == pytest.approx([26.4, 152.1], rel=0.02)
    assert all('"classes":[]' in said for said in nodes.said)
    found = done.predict(DIABETES)
    assert root_mean_squared_error(DIABETES.target, found.prediction_target) < 66
    assert root_mean_squared_error(DIABETES.bmi, found.prediction_bmi) < 4.2


def test_a_pruned_gru_learns_a_pattern_and_resumes(tmp_path):
    keys = {"model": "gru", "client_column": "role", "text_length": 8, "local_epochs": 2}
    whole = run(tmp_path, LINES, num_server_rounds=6, **keys)
    assert whole.clients.pruning_ratio.max() > 0
    assert whole.summary["metric"] == "perplexity"
    assert whole.summary["final_metric"] < 1.5
    found = whole.predict(["abcdab", "abc", "dcba", ""])
    assert found.prediction.tolist()[:2] + found.prediction.tolist()[3:] == ["c", "d", "a"]
    with pytest.raises(dtfl.InputError, match="lacks the column text"):
        whole.predict(LINES[["role"]])
    ids = torch.tensor([[0, 5, 4, 3, 2]])
    loss = functional.cross_entropy(whole.model()(ids[:, :-1])[0], ids[0, 1:])
    assert found.perplexity[2] == pytest.approx(loss.exp().item(), rel=1e-4)
    longer = dtfl.run(None, {"num-server-rounds": 7}, out=whole.folder, resume=True, report=False)
    assert longer.summary["rounds"] == 7


def test_nodes_agree_on_the_characters_that_recur(tmp_path, monkeypatch):
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for name, table in {"a": LINES, "b": LINES.assign(text=["xyz"] * 29 + ["§"])}.items():
        table.to_csv(path := tmp_path / f"{name}.csv", index=False)
        nodes.add(name, data=str(path))
    done = nodes.run(rounds=2, task="next-token", **{"text-length": 8})
    assert done.data.schema.text.characters == "abcdxyz"
    assert done.summary["final_metric"] < 9


def focal(outputs, y):
    return RareClasses().loss(outputs, y).mean()


def doubled(x, y, rng):
    return 2 * x, y


OWN = types.SimpleNamespace(
    loss=RareClasses().loss,
    optimiser=RareClasses().optimiser,
    augment=doubled,
    batches=lambda y, size, rng: [np.arange(len(y))[::2]],
)


@pytest.mark.parametrize("kind", ["regression", "next-token", "own"])
def test_training_equals_a_plain_loop(kind):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(12, 4)
    task, y = regression([0] * 3, [1] * 3), torch.randn(12, 3)

    def loss(outputs, y):
        return functional.mse_loss(outputs, y) / 4

    if kind == "own":
        task, y, loss = with_own_parts(CLASSIFICATION, OWN, "own"), torch.arange(12) % 3, focal
    if kind == "next-token":
        model, x, task = CharacterGru(6, 6, True), torch.randint(6, (12, 4)), NEXT_TOKEN
        y = torch.randint(6, (12, 4)).masked_fill(torch.arange(48).view(12, 4) % 12 > 9, -100)

        def loss(outputs, y):
            return functional.cross_entropy(outputs.mT, y, reduction="sum") / y.numel()

    jobs = [Job(arrays_of(model), np.arange(n), 3, np.random.default_rng(0)) for n in (12, 7)]
    trainer = Trainer(model, x.numpy(), y.numpy(), TrainingSettings(), task)
    for job, found in zip(jobs, by_job(trainer.train(jobs)), strict=True):
        own, rows, gain = copy.deepcopy(model), job.examples, 1
        optimiser = torch.optim.SGD(own.parameters(), 0.05)
        if kind == "own":
            optimiser, rows, gain = OWN.optimiser(own.parameters(), 0.05), rows[::2], 2
        for _ in range(job.steps):
            optimiser.zero_grad()
            loss(own(gain * x[rows]), y[rows]).backward()
            optimiser.step()
        for name, values in arrays_of(own).items():
            np.testing.assert_allclose(found.arrays[name], values, atol=1e-6)


def test_the_example_task_stops_at_its_own_metric(tmp_path):
    keys = {"task": "examples.own_task:RareClasses", "target": 0.4, "strategy": "fedavg"}
    done = dtfl.run(keys | {"num-clients": 4}, out=tmp_path, quiet=True, report=False)
    chances = done.model()(torch.from_numpy(done.data.x_test)).softmax(1).detach().numpy()
    brier = np.square(chances - np.eye(10)[done.data.y_test]).sum(1).mean()
    assert (done.summary["metric"], done.summary["rounds"] < 30) == ("brier", True)
    assert done.summary["final_metric"] == pytest.approx(brier, rel=1e-4)
    assert brier < 0.4


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"loss": functional.cross_entropy}, "one for each example"),
        ({"loss": lambda outputs, y: outputs.softmax(0)[:, 0]}, "each example alone"),
        ({"batches": lambda y, size, rng: [[len(y)]]}, "positions in y"),
        ({"loss": lambda outputs, y: -outputs.square()}, "not be negative"),
        ({"loss": lambda outputs, y: outputs.detach().square()}, "have a gradient"),
        ({"augment": lambda x, y, rng: (x, y[:, None])}, "needs a loss too"),
        ({"optimiser": torch.optim.LBFGS}, "needs no closure"),
        ({"batches": lambda y, size, rng: []}, "positions in y"),
        ({"augment": lambda x, y, rng: x}, "the tensors x and y"),
        ({"metrics": lambda outputs, y: 1 / 0}, "metrics method .* failed"),
        ({"optimizer": torch.optim.SGD}, "did you mean optimiser"),
        ({"kind": "ranking"}, "the kind of"),
        ({}, "has none of"),
    ],
)
def test_a_faulty_task_is_named(tmp_path, monkeypatch, parts, message):
    module = types.SimpleNamespace(task=lambda: types.SimpleNamespace(**parts))
    monkeypatch.setitem(sys.modules, "faulty", module)
    keys = {"task": "faulty:task", "strategy": "fedavg", "num-server-rounds": 1, "fleet": "ideal"}
    with pytest.raises(dtfl.InputError, match=message):
        dtfl.run(keys, out=tmp_path, quiet=True, report=False)


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (DIABETES, {"incentive.scheme": "equal"}, "incentive.scheme: needs classes"),
        (DIABETES, {"participants.mislabelling": 0.1}, "mislabelling: needs classes"),
        (DIABETES, {"text-length": 9}, "text-length: is for text"),
        (LINES, {"task": "next-token", "model": "mlp"}, "mlp cannot read text"),
        (LINES, {"model": "gru", "partition": "dirichlet"}, "goes by labels"),
    ],
)
def test_what_cannot_work_is_refused_before_there_is_a_folder(tmp_path, table, keys, message):
    with pytest.raises(dtfl.InputError, match=message):
        run(tmp_path, table, **keys)
    assert not (tmp_path / "run").exists()


def test_a_node_whose_few_labels_look_like_measurements_joins_a_classifier(tmp_path, monkeypatch):
    nodes = InProcessNodes(tmp_path, monkeypatch)
    table = DIABETES.assign(target=50 + 9 * (DIABETES.index % 12))
    for name, own in {"a": table, "b": table[:12]}.items():
        own.to_csv(path := tmp_path / f"{name}.csv", index=False)
        nodes.add(name, data=str(path))
    assert set(nodes.run(rounds=6).clients.device) == {"a", "b"}


def test_bare_strings_need_no_labels(tmp_path):
    np.savez(tmp_path / "lines.npz", x=LINES.text.to_numpy(str))
    config = dtfl.load_config({"dataset": str(tmp_path / "lines.npz"), "task": "next-token"})
    assert dtfl.Experiment(config).schema.text.characters == "abcd"
