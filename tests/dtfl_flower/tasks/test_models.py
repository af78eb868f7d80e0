import sys

import pytest
import torch
from torch import nn

from dtfl_flower.config.learning import BUILT_IN_MODELS
from dtfl_flower.tasks.models.built_in import build_model
from twins.base.errors import InputError


@pytest.fixture
def build_own(monkeypatch):
    def build(factory):
        monkeypatch.setitem(sys.modules, "own", type("own", (), {"model": factory}))
        return build_model("own:model", (6,), 3, seed=0)

    return build


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("mlp", (1, 28, 28), 785 * 64 + 65 * 10),
        ("2nn", (1, 28, 28), 199_210),  # McMahan et al., 2017
        ("lenet", (3, 32, 32), 62_006),  # PyTorch's CIFAR-10 tutorial
        ("cnn", (1, 28, 28), 26 * 16 + 401 * 32 + 513 * 128 + 129 * 10),
        ("cnn", (1, 8, 8), 26 * 16 + 401 * 32 + 129 * 128 + 129 * 10),
        ("resnet18", (3, 32, 32), 11_173_962),
        ("resnet18", (3, 65, 65), 11_181_642),
    ],
)
def test_parameter_counts(name, shape, count):
    assert len(weights(build_model(name, shape, 10, seed=0))) == count


@pytest.mark.parametrize("name", [name for name in BUILT_IN_MODELS if name != "gru"])
def test_built_in_models_fit_odd_images(name):
    for shape in [(2, 4, 9), (1, 29, 35)]:
        assert build_model(name, shape, 7, seed=0)(torch.zeros(2, *shape)).shape == (2, 7)


def test_seed_decides_the_weights_and_spares_the_global_generator():
    before = torch.get_rng_state()
    first, again, other = (weights(build_model("mlp", (5,), 2, seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("LeNet5", (1, 8, 8), "did you mean 'lenet'"),
        ("cnn", (20,), "needs images"),
        ("lenet", (1, 3, 30), "at least 4x4"),
        ("resnet18", (20,), "needs images"),
        ("absent_module:model", (20,), "cannot load"),
    ],
)
def test_unusable_names(name, shape, message):
    with pytest.raises(InputError, match=f"^model: .*{message}"):
        build_model(name, shape, 2, seed=0)


@pytest.mark.parametrize(
    "factory",
    [
        lambda: nn.Linear(6, 3),
        lambda num_classes: nn.LazyLinear(num_classes),
        lambda num_classes, input_shape, bias=True: nn.Linear(*input_shape, num_classes, bias),
    ],
)
def test_factory_gets_the_arguments_that_it_names(build_own, factory):
    assert build_own(factory).weight.shape == (3, 6)
    assert torch.equal(weights(build_own(factory)), weights(build_own(factory)))


def test_trial_pass_leaves_no_trace(build_own):
    model = build_own(lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))
    assert model.training
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: nn.Linear(5, 3), r"cannot take examples of shape \(6,\)"),
        (lambda: nn.Linear(6, 4), r"gives \(2, 4\)"),
        (lambda: nn.GRU(6, 4), r"gives \(2, 4\), \(1, 4\)"),
        (lambda: nn.AdaptiveAvgPool1d(3), "no parameters"),
        (lambda: "net", "returned str"),
        (lambda width: nn.Linear(6, width), "width"),
    ],
)
def test_unfit_models(build_own, factory, message):
    with pytest.raises(InputError, match=f"^model: .*{message}"):
        build_own(factory)
