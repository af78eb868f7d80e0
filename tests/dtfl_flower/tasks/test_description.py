from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import shapes_of
from strategies.protocol.codecs import Codec
from strategies.settings import PruningSettings
from strategies.submodels.policy import SubModelPolicy

SHAPE = (2, 8, 8)
X = torch.randn(3, *SHAPE, generator=torch.Generator().manual_seed(0))


class HardCodedView(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 6, 3), nn.Conv2d(6, 4, 3)
        self.hidden, self.out = nn.Linear(64, 10), nn.Linear(10, 3)

    def forward(self, x):
        x = self.second(self.first(x).relu()).relu().view(-1, 64)
        return self.out(self.hidden(x).relu())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(2, 4, 3), nn.Conv2d(2, 6, 3)
        self.norm, self.out = nn.BatchNorm2d(10), nn.Linear(10, 3)

    def forward(self, x):
        return self.out(self.norm(torch.cat([self.left(x), self.right(x)], 1)).relu().mean((2, 3)))


def around(*middle):
    first, last = nn.Conv2d(2, 8, 3), nn.Conv2d(8, 4, 3)
    return nn.Sequential(first, *middle, nn.ReLU(), last, nn.Flatten(), nn.Linear(64, 3))


OWN_MODELS = {
    "hard-coded view": HardCodedView,
    "concatenation": Branches,
    "depthwise": lambda: around(nn.Conv2d(8, 8, 3, padding=1, groups=8)),
    "grouped": lambda: around(nn.Conv2d(8, 8, 1, groups=2)),
    "group norm": lambda: around(nn.GroupNorm(4, 8)),
}
MODELS = ["mlp", "2nn", "lenet", "cnn", "resnet18", *OWN_MODELS]


@cache
def described(name):
    torch.manual_seed(0)
    model = OWN_MODELS[name]() if name in OWN_MODELS else build_model(name, SHAPE, 3, seed=0)
    for key, tensor in model.state_dict().items():
        if "running" in key:  # All channels start alike, which would hide a wrong slice.
            tensor += 0.2 * torch.rand_like(tensor) - 0.1
    return model.eval(), describe_model(model, SHAPE)


def arrays_of(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def forward_flops(model):
    with FlopCounterMode(display=False) as counter:
        model(X[:1])
    return counter.get_total_flops()


@pytest.mark.parametrize("name", MODELS)
def test_costs_are_what_is_really_computed_and_sent_and_fall_with_pruning(name):
    model, layout = described(name)
    policy = SubModelPolicy(layout, PruningSettings(mode="structured"), batch_size=4, seed=0)
    widths = np.array([0.25, 0.625, 1.0])
    submodels = policy.cut(1, arrays_of(model), np.arange(3), widths)
    for width, submodel in zip(widths, submodels, strict=True):
        small, cost = shrink(model, submodel.mask), submodel.cost
        sent = submodel.arrays
        assert {key: values.shape for key, values in sent.items()} == shapes_of(small)
        assert cost == policy.cost(width)
        assert cost.flops_per_sample == 3 * forward_flops(small)
        assert cost.upload_bytes == sum(values.nbytes for values in sent.values())
        assert cost.download_bytes == cost.upload_bytes + (width < 1 and len(submodel.mask.packed))
        kept, whole = (sum(p.numel() for p in each.parameters()) for each in (small, model))
        assert cost.pruning_ratio == pytest.approx(1 - kept / whole)
    for field in ("download_bytes", "upload_bytes", "flops_per_sample", "memory_bytes"):
        narrow, middle, whole = (getattr(submodel.cost, field) for submodel in submodels)
        assert narrow < middle < whole


@pytest.mark.parametrize("name", MODELS)
def test_a_sub_model_computes_as_the_whole_with_pruned_units_zeroed(name):
    (model, layout), rng = described(name), np.random.default_rng(0)
    mask = layout.mask(0.4, [rng.permutation(size) for size in layout.group_sizes])
    zeroed = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for key, tensor in zeroed.items():
        if tensor.ndim and "running" not in key:
            tensor[~torch.from_numpy(mask.kept[key][0])] = 0  # Only what feeds a pruned unit.
    with torch.no_grad():
        expected = functional_call(model, zeroed, X)
        torch.testing.assert_close(shrink(model, mask, scaling=0.5)(X), expected)
        assert not torch.allclose(expected, model(X))


@pytest.mark.parametrize("name", ["cnn", "concatenation"])
@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.91])
def test_pruning_after_training_is_charged_for_what_it_sends(name, ratio):
    model, layout = described(name)
    reply = Codec(ratio).encode(arrays_of(model), arrays_of(model), layout.coded, 0)
    whole, cost = layout.cost(None, 4), layout.cost(None, 4, Codec(ratio))
    assert cost.upload_bytes == sum(values.nbytes for values in reply.values()) < whole.upload_bytes
    assert cost.download_bytes == whole.download_bytes
    assert cost.flops_per_sample == whole.flops_per_sample


def test_a_hard_coded_view_keeps_its_layer_whole_and_says_so(caplog):
    layout = describe_model(HardCodedView(), SHAPE)
    shapes = layout.mask(0.5).shapes
    assert shapes["first.weight"] == (3, 2, 3, 3)
    assert shapes["second.weight"] == (4, 3, 3, 3)
    assert (shapes["hidden.weight"], shapes["out.weight"]) == ((5, 64), (3, 5))
    assert "stay whole: second" in caplog.text


def test_a_model_without_hidden_units_has_no_mask():
    layout = describe_model(nn.Sequential(nn.Flatten(), nn.Linear(128, 3)), SHAPE)
    assert layout.mask(0.5) is None
    assert layout.cost(None, 1).flops_per_sample == 3 * 2 * 128 * 3


def test_describing_leaves_the_model_as_it_was():
    model = Branches()
    before = {name: values.copy() for name, values in arrays_of(model).items()}
    describe_model(model, SHAPE)
    assert model.training
    np.testing.assert_equal(arrays_of(model), before)
