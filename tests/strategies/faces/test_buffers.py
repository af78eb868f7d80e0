"""Buffers are averaged, whatever a strategy does with the weights."""

import sys
from types import SimpleNamespace

import flwr.serverapp.strategy as flower
import numpy as np
import pytest
import torch
from bench import Bench
from torch import nn

from dtfl_flower.config.registry import FLOWER_STRATEGIES
from dtfl_flower.training.clients import Clients

SMALL = {"fleet": "ideal", "num-clients": 4, "partition": "dirichlet", "model": "own:model"}
ARGUMENTS = {"FedAvgM": "server_momentum=0.9", "MultiKrum": "num_nodes_to_select=2"}
ROBUST = ("Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum")


def model(dtype=torch.float32):
    layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.BatchNorm1d(4), nn.Linear(4, 10))
    layers.register_buffer("flags", torch.tensor([True, False]))
    layers.register_buffer("order", torch.tensor([2**40 + 1, 7]))
    layers[1].bias.requires_grad_(False)
    return layers.to(dtype)


@pytest.fixture
def play(monkeypatch):
    """Return the start, the model after each round, and each device's last reply and examples."""

    def run(values, rounds=3, **own):
        monkeypatch.setitem(sys.modules, "own", SimpleNamespace(**{"model": model, **own}))
        replies, train = {}, Clients.train

        def noting(self, orders):
            for piece in train(self, orders):
                replies.update(
                    {o.devices[0]: (o.first, o.weights[0]) for o in piece.block.singly()}
                )
                yield piece

        monkeypatch.setattr(Clients, "train", noting)
        bench = Bench(SMALL | {"batch-size": 128} | values)
        models = [event.arrays for event in bench.run(rounds)]
        start = bench.start
        for name, values in models[-1].items():
            assert values.dtype == start[name].dtype
            assert np.isfinite(values).all()
            assert np.array_equal(values, start[name]) == (name in ("flags", "order"))
        return start, models, [replies[device] for device in sorted(replies)]

    return run


def mean(replies, name, weighted=True):
    arrays, examples = zip(*replies, strict=True)
    return np.average([each[name] for each in arrays], 0, examples if weighted else None)


@pytest.mark.parametrize("name", sorted({*FLOWER_STRATEGIES} - {*ROBUST}))
@pytest.mark.slow
def test_flowers_strategies_end_with_the_mean_of_the_buffers(play, name):
    _, models, replies = play({"strategy": name, "flower.arguments": ARGUMENTS.get(name, "")})
    for key in ("2.running_mean", "2.running_var"):
        np.testing.assert_allclose(models[-1][key], mean(replies, key), rtol=1e-5)
    assert models[-1]["2.num_batches_tracked"] == mean(replies, "2.num_batches_tracked").round()


@pytest.mark.parametrize("name", ROBUST)
def test_robust_rules_apply_to_buffers_too(play, name):
    arguments = {"FedTrimmedAvg": "beta=0.25", "MultiKrum": ""}.get(name, "")
    _, models, replies = play({"strategy": name, "flower.arguments": arguments}, rounds=1)
    found, sent = models[0]["2.running_var"], [arrays["2.running_var"] for arrays, _ in replies]
    if "Krum" in name:
        assert any(np.allclose(found, each) for each in sent)
    else:
        expected = np.mean(sent, 0) if name == "Bulyan" else np.median(sent, 0)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_buffers_do_not_count_in_qfedavgs_norm(play):
    start, models, replies = play({"strategy": "QFedAvg", "flower.arguments": "q=1"}, rounds=1)
    # With q = 1, a device's weight is its loss over its squared gradient plus its loss over 0.05.
    bench = Bench(SMALL | {"batch-size": 128, "strategy": "FedAvg"})
    losses = [each.report.loss for _, each in sorted(bench.run(1)[0].state.finished.items())]
    weights = [name for name in start if name.endswith(("weight", "bias"))]
    slopes = [{n: (start[n] - arrays[n]) / 0.05 for n in weights} for arrays, _ in replies]
    norms = sum(np.square(values).sum() for slope in slopes for values in slope.values())
    step = sum(loss * slope["3.weight"] for loss, slope in zip(losses, slopes, strict=True))
    expected = start["3.weight"] - step / (norms + sum(losses) / 0.05)
    np.testing.assert_allclose(models[0]["3.weight"], expected, atol=1e-6)


def test_private_statistics_are_noised_and_stay_positive(play):
    def private():
        return flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 8.0, 1.0, 4)

    _, models, replies = play({"strategy": "own:private"}, rounds=1, private=private)
    assert models[0]["2.running_var"].min() > 0
    assert abs(models[0]["2.running_mean"] - mean(replies, "2.running_mean")).max() > 0.5


@pytest.mark.parametrize("name", ["fedavg", "fedbuff", "refl"])
@pytest.mark.parametrize("optimiser", ["momentum", "adam"])
def test_our_optimisers_leave_buffers_at_the_mean(play, name, optimiser):
    values = {"strategy": name, "server.optimiser": optimiser, "cohort-size": 4}
    _, models, replies = play(values | ({"fedbuff.buffer": 4} if name == "fedbuff" else {}))
    expected = mean(replies, "2.running_var", weighted=name == "fedavg")
    np.testing.assert_allclose(models[-1]["2.running_var"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "values", [{"strategy": "FedAdam"}, {"strategy": "fedavg", "server.optimiser": "adam"}]
)
def test_half_precision_weights_step_as_full_ones_do(play, values):
    full, half = (
        play(values, rounds=1, model=lambda dtype=dtype: model(dtype))[1][0]["3.weight"]
        for dtype in (torch.float32, torch.float16)
    )
    assert np.median(abs(full - half)) < 1e-3
