"""A run that keeps its frozen weights at home learns what one that sends them does."""

import shutil

import numpy as np
import pytest
import torch
from bench import UNCOMPRESSED
from frozen_models import HEAD_BYTES, body
from torch import nn

import dtfl_flower as dtfl
from dtfl_flower.records.frozen_store import FROZEN
from dtfl_flower.records.weights import WEIGHTS, read_weights
from dtfl_flower.tasks.models.frozen import Frozen
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer
from strategies.channels.orders import Orders
from strategies.settings import PruningSettings

BASE = {"fleet": "ideal", "num-clients": 4, "cohort-size": 4, "num-server-rounds": 2}
MOMENTUM = {"strategy": "FedAvgM", "flower.arguments": "server_momentum=0.9"}


def run(out, model="body", resume=False, **keys):
    values = BASE | {"strategy": "fedavg", "model": f"frozen_models:{model}"} | keys
    return dtfl.run(values, out=out, resume=resume, quiet=True, report=False)


def send_everything(patch):
    """As versions did whose checkpoints are of format 2."""
    patch.setattr("dtfl_flower.tasks.models.frozen.frozen_names", lambda model: [])


def assert_same_model(one, other):
    found, expected = (read_weights(each.folder / WEIGHTS) for each in (one, other))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"strategy": "twin", "predictor.rule": True, "pruning.min-width": 1.0, **UNCOMPRESSED},
        {"strategy": "fedbuff"},
        {"strategy": "refl"},
        {"strategy": "FedMedian"},
        {"strategy": "hierarchical", "fleet": "square"},
    ],
    ids=lambda keys: keys["strategy"],
)
def test_only_the_head_is_charged_and_the_saved_model_is_whole(tmp_path, keys):
    done = run(tmp_path / "run", **keys)
    finished = done.clients[done.clients.outcome == "completed"]
    assert set(finished.bytes_up) == set(finished.bytes_down) == {HEAD_BYTES}
    start = arrays_of(dtfl.Experiment(dtfl.load_config(done.config)).model)
    end = arrays_of(done.model())
    assert [n for n in start if not np.array_equal(start[n], end[n])] == ["2.weight", "2.bias"]


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("body", MOMENTUM),
        ("body", {"strategy": "power-of-choice", "cohort-size": 2}),
        ("sequences", {"server.optimiser": "momentum"}),
        ("convolutions", {}),
        ("convolutions", {"strategy": "federated-dropout"}),
        ("convolutions", {"strategy": "heterofl"}),
        ("unstackable", {}),
        ("unstackable", {"strategy": "federated-dropout"}),
        ("growing", {"start-width": 0.25, "num-server-rounds": 4}),
    ],
)
def test_the_result_is_that_of_sending_them(tmp_path, monkeypatch, model, keys):
    kept = run(tmp_path / "kept", model, **keys)
    send_everything(monkeypatch)
    sent = run(tmp_path / "sent", model, **keys)
    assert_same_model(kept, sent)
    np.testing.assert_allclose(kept.rounds.loss, sent.rounds.loss, rtol=1e-4)
    assert (kept.rounds.bytes_down < sent.rounds.bytes_down).all()


@pytest.mark.parametrize("padded", [False, True])
def test_a_mask_cuts_frozen_weights_for_training_and_scoring(padded):
    experiment = dtfl.Experiment(dtfl.load_config(BASE | {"model": "frozen_models:body"}))
    policy, clients = experiment.policy(PruningSettings(min_width=0.5)), experiment.clients
    device, found = np.array([1]), []
    for names in (["2.weight", "2.bias"], None):
        models = policy.cut(1, arrays_of(experiment.model, names), device, np.array([0.5]))
        orders = Orders.of(device, models, 0, padded=padded)
        ((_, block, *_),) = clients.train(orders)
        assert list(block.first) == list(models[0].arrays)
        found.append((block.first["2.weight"], next(clients.score(orders))["loss"]))
    assert found[0][0].shape == (10, 12)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("keys", [{"strategy": "fedbuff"}, {"strategy": "FedAdam"}, MOMENTUM])
def test_a_checkpoint_with_frozen_weights_in_every_model_resumes(tmp_path, monkeypatch, keys):
    keys = keys | {"model": "never_alike"}
    with monkeypatch.context() as earlier:
        send_everything(earlier)
        run(tmp_path / "old", **keys)
        shutil.copytree(tmp_path / "old", tmp_path / "new")
        keys |= {"num-server-rounds": 3, "resume": True}
        expected = run(tmp_path / "old", **keys)
    resumed = run(tmp_path / "new", **keys)
    assert resumed.rounds.bytes_down.iloc[-1] < expected.rounds.bytes_down.iloc[-1]
    if keys["strategy"] != "fedbuff":  # There, shorter transfers change who is late.
        assert_same_model(resumed, expected)


def test_a_resumed_run_keeps_the_frozen_weights_that_it_began_with(tmp_path, monkeypatch):
    def from_first_build(name, rounds):
        monkeypatch.setattr("frozen_models.BUILDS", iter(range(99)))
        return run(tmp_path / name, "never_alike", **{"num-server-rounds": rounds})

    straight, longer = from_first_build("straight", 3), {"num-server-rounds": 3}
    from_first_build("stopped", 2)
    assert_same_model(run(tmp_path / "stopped", "never_alike", True, **longer), straight)
    other = run(tmp_path / "other", "never_alike")
    shutil.copy(other.folder / FROZEN, straight.folder / FROZEN)
    with pytest.raises(dtfl.InputError, match="not the checkpoint's frozen weights"):
        run(straight.folder, "never_alike", True, **longer)


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.Softsign()], ids=["stacked", "single"])
def test_training_reads_the_models_own_frozen_memory(middle, monkeypatch):
    model, seen, linear = body(), set(), torch.Tensor.__matmul__
    model[1][1] = middle
    x, y = np.ones((4, 64), np.float32), np.zeros(4, np.int64)
    trainer = Trainer(model, x, y, dtfl.load_config({}))
    start = arrays_of(model, ["2.weight", "2.bias"])
    jobs = [Job(start, np.arange(4), 1, np.random.default_rng(0))] * 2
    list(trainer.train(jobs))  # The first time, it tries copies of the model.

    def watched(function):
        return lambda x, weight, *rest: seen.add(weight.data_ptr()) or function(x, weight, *rest)

    monkeypatch.setattr(torch.Tensor, "__matmul__", watched(linear))
    monkeypatch.setattr(nn.functional, "linear", watched(nn.functional.linear))
    monkeypatch.setattr(Frozen, "checksum", None)
    list(trainer.train(jobs))
    assert {model[1][0].weight.data_ptr(), model[1][2].weight.data_ptr()} <= seen


class Averaging(nn.Module):
    """Keeps a running average of its weight in a parameter that has no gradient."""

    def __init__(self, after_steps=0):
        super().__init__()
        self.out, self.waits = nn.Linear(64, 10), after_steps
        self.average = nn.Parameter(self.out.weight.detach().clone(), requires_grad=False)

    def forward(self, x):
        self.waits -= self.training
        if self.training and self.waits < 0:
            self.average.lerp_(self.out.weight.detach(), 0.5)
        return self.out(x.flatten(1))


def test_a_weight_that_the_model_changes_by_itself_is_sent_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("frozen_models.averaging", Averaging, raising=False)
    assert set(run(tmp_path / "sent", "averaging").clients.bytes_up) == {4 * (2 * 640 + 10)}
    monkeypatch.setattr("frozen_models.late", lambda: Averaging(5), raising=False)
    with pytest.raises(dtfl.InputError, match="changed its frozen weight average"):
        run(tmp_path / "refused", "late")
