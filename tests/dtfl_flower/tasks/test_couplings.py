"""Which units shrink together, against plain PyTorch on the whole model with the rest silenced."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from dtfl_flower.tasks.models import description
from dtfl_flower.tasks.models.calling import logits_of
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.probing import probe_of
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.sub_model_check import MismatchError, check
from strategies.submodels.masks import Mask

SHAPE = (2, 4, 4)


class Between(nn.Module):
    """Eight channels, whatever `glue` does with them, and two dense layers."""

    def __init__(self, glue, **parts):
        super().__init__()
        self.first, self.glue, self.parts = nn.Conv2d(2, 8, 1), glue, nn.ModuleDict(parts)
        width = glue(torch.ones(2, 8, 4, 4), self).flatten(1).shape[1]
        self.hidden, self.out = nn.Linear(width, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.out(self.hidden(self.glue(self.first(x), self).flatten(1)).tanh())


def shuffled(x, _):
    return x.view(len(x), 2, x.shape[1] // 2, 4, 4).transpose(1, 2).reshape(x.shape)


def gated(x, _):
    values, gates = x.chunk(2, 1)
    return values * gates.sigmoid()


def overwritten(x, _):
    x[:, 0] = 1
    return x


MUST_SHRINK = {
    "channels last": lambda x, _: x.permute(0, 2, 3, 1),
    "rows first": lambda x, _: x.transpose(1, 2),
    "tokens": lambda x, _: x.flatten(2).mT[:, 1:].mean(1),
    "flipped": lambda x, _: x.flip(1),
    "gated halves": gated,
    "halves swapped": lambda x, _: torch.cat(x.chunk(2, 1)[::-1], 1),
    "maxout": lambda x, _: x.view(len(x), -1, 2, 4, 4).amax(2),
    "twice": lambda x, _: torch.cat([x.amax((2, 3)), x.mean((2, 3))], 1),
    "stacked": lambda x, _: torch.stack([x, x.relu()], 1),
    "beside constants": lambda x, _: torch.cat([x.new_ones(len(x), 3, 4, 4), x], 1),
    "pooled by weights": lambda x, _: x.flatten(2) @ torch.arange(16.0)[:, None] / 99,
    "pooled by einsum": lambda x, _: torch.einsum("bchw,h->bwc", x, torch.arange(4.0) / 9),
    "last in training": lambda x, own: x * 2 if own.training else x,
}
MAY_STAY_WHOLE = {
    "shuffled": shuffled,
    "shuffled by a layer": lambda x, _: functional.channel_shuffle(x, 2),
    "pixels shuffled": lambda x, _: functional.pixel_shuffle(x, 2),
    "pixels unshuffled": lambda x, _: functional.pixel_unshuffle(x, 2),
    "rolled": lambda x, _: x.roll(1, 1),
    "rolled in training": lambda x, own: x.roll(1, 1) if own.training else x,
    "flipped in training": lambda x, own: x.flip(1) if own.training else x,
    "split unevenly": lambda x, _: torch.cat(x.split([3, 5], 1)[::-1], 1),
    "sliced at its middle": lambda x, _: x[:, : x.shape[1] // 2] - x[:, x.shape[1] // 2 :],
    "every other": lambda x, _: x[:, ::2],
    "gated by one": lambda x, _: x * x[:, :1],
    "softmax": lambda x, _: x.softmax(1),
    "centred": lambda x, _: x - x.mean(1, keepdim=True),
    "summed up": lambda x, _: x.cumsum(1),
    "scaled by its width": lambda x, _: x / x.shape[1],
    "sorted": lambda x, _: x.sort(1).values,
    "overwritten": overwritten,
    "neighbours' norm": lambda x, _: functional.local_response_norm(x, 3, alpha=9),
    "viewed as rows": lambda x, _: x.reshape(len(x), 4, -1).mT,
}


def silenced(model, mask):
    whole = copy.deepcopy(model)
    for name, parameter in whole.named_parameters():
        kept = np.zeros(parameter.shape, bool)
        kept[mask.index(name)] = True
        parameter.detach()[torch.from_numpy(~kept)] = 0
    return whole


def assert_right(model, layout, shape=SHAPE):
    rng, x = np.random.default_rng(5), torch.randn(4, *shape)
    for width in (0.25, 0.5, 0.75):
        mask = layout.mask(width, [rng.permutation(size) for size in layout.group_sizes])
        small, whole = shrink(model, mask), silenced(model, mask)
        for training in (False, True):
            found, expected = (each.train(training)(x) for each in (small, whole))
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("name", [*MUST_SHRINK, *MAY_STAY_WHOLE])
def test_a_sub_model_is_right_however_its_channels_are_moved(name):
    model = Between((MUST_SHRINK | MAY_STAY_WHOLE)[name])
    layout = describe_model(model, SHAPE)
    assert_right(model, layout)
    shapes = layout.mask(0.5).shapes
    assert shapes["out.weight"] == (3, 3)
    assert shapes["first.weight"][0] == 4 or name in MAY_STAY_WHOLE


def test_no_layer_can_lose_all_its_units():
    def glue(x, own):
        return x + torch.cat([own.parts.left(x), own.parts.right(x)], 1)

    model = Between(glue, left=nn.Conv2d(8, 6, 1), right=nn.Conv2d(8, 2, 1))
    layout = describe_model(model, SHAPE)
    assert layout.group_sizes == (6, 2, 6)
    assert_right(model, layout)


def test_a_shared_layer_stays_shared():
    twice = nn.Conv2d(8, 8, 1)
    model = Between(lambda x, own: own.parts.b(own.parts.a(x).relu()), a=twice, b=twice)
    layout = describe_model(model, SHAPE)
    assert layout.mask(0.5).shapes["parts.b.weight"] == (4, 4, 1, 1)
    assert layout.tensors["parts.b.weight"].tied_to == "parts.a.weight"
    assert_right(model, layout)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x, own: functional.dropout2d(x, 0.5, own.training),
        lambda x, own: x + own.training * torch.randn_like(x),
    ],
)
def test_noise_does_not_keep_a_layer_whole(noise):
    assert describe_model(Between(noise), SHAPE).group_sizes == (8, 6)


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8), nn.BatchNorm1d(8)])
@pytest.mark.parametrize("wrong", [None, "3.weight", "1.weight"])
def test_the_check_finds_one_wrong_unit_behind_a_head_of_zeros(norm, wrong):
    layers = nn.Linear(5, 8), norm or nn.PReLU(), nn.ReLU(), nn.Linear(8, 3)
    model = nn.Sequential(*layers)
    nn.init.zeros_(model[3].weight)
    layout = describe_model(model, (5,))
    assert (layout.group_sizes, layout.separable) == ((8,), not isinstance(norm, nn.LayerNorm))
    kept = dict(layout.mask(0.5).kept)
    if wrong and len(kept[wrong][-1]) == 8:
        kept[wrong] = (*kept[wrong][:-1], np.array([1, 1, 1, 0, 1, 0, 0, 0], bool))
        with pytest.raises(MismatchError):
            check(*probe_of(model, (5,)), Mask(kept), [False, True])
    else:
        assert check(*probe_of(model, (5,)), Mask(kept), [False, True]) == layout.separable


def test_under_a_layer_norm_the_kept_units_are_normalised_among_themselves():
    model = nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    x, mask = torch.randn(4, 5), describe_model(model, (5,)).mask(0.5, [np.arange(8)[::-1]])
    expected = functional.layer_norm(model[0](x)[:, 4:], (4,)) @ model[2].weight[:, 4:].T
    torch.testing.assert_close(shrink(model, mask)(x), expected + model[2].bias)


@pytest.mark.parametrize("trials", [1, 4, 8, 99])
def test_what_the_trials_do_not_reach_stays_whole(monkeypatch, trials):
    class Rolling(nn.Linear):
        def forward(self, x):
            return super().forward(x).roll(1, 1)

    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(7)), Rolling(8, 8), nn.Linear(8, 3))
    made, settled = [], description._settled
    monkeypatch.setattr(description, "check", lambda *given: made.append(1) or check(*given))
    monkeypatch.setattr(description, "_settled", lambda *a, **_: settled(*a, trials=trials))
    layout = describe_model(model, (8,))
    assert len(made) <= trials
    assert len(layout.group_sizes) == {1: 0, 4: 4, 8: 6, 99: 7}[trials]
    if layout.group_sizes:
        assert_right(model, layout, (8,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swin", "shufflenet", "googlenet"])
def test_torchvisions_awkward_models_shrink_rightly(name):
    from torchvision import models

    model = {
        "swin": lambda: models.SwinTransformer([2, 2], 16, [1, 1], [2, 2], [2, 2], 4, 0, 0, 0, 10),
        "shufflenet": lambda: models.ShuffleNetV2([2, 2, 2], [8, 16, 16, 16, 32]),
        "googlenet": lambda: models.GoogLeNet(10, init_weights=False, dropout=0, dropout_aux=0),
    }[name]()
    layout = describe_model(model, (3, 32, 32))
    assert layout.cost(layout.mask(0.5), 1).pruning_ratio > 0.15
    mask = layout.mask(0.5, [np.arange(size)[::-1] for size in layout.group_sizes])
    x = torch.randn(4, 3, 32, 32, dtype=torch.float64)
    small, whole = shrink(model.double(), mask).train(), silenced(model, mask).train()
    torch.testing.assert_close(logits_of(small, x), logits_of(whole, x))


class Written(nn.Module):
    def __init__(self, product, shape):
        super().__init__()
        self.product, self.weight = product, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.product(x, self.weight).flatten(1)[:, :3]


@pytest.mark.parametrize(
    ("product", "shape", "multiply_adds"),
    [
        (lambda x, w: functional.conv2d(x, w, padding=1), (5, 2, 3, 3), 16 * 5 * 18),
        (lambda x, w: functional.conv2d(x, w.tanh(), groups=2), (6, 1, 3, 3), 4 * 6 * 9),
        (lambda x, w: functional.conv1d(x.flatten(2), w, stride=2), (5, 2, 2), 8 * 5 * 4),
        (lambda x, w: functional.conv3d(x[:, None], w), (5, 1, 2, 2, 2), 9 * 5 * 8),
        (lambda x, w: functional.conv_transpose2d(x, w, stride=2), (2, 5, 2, 2), 16 * 40),
        (lambda x, w: functional.linear(x, w), (5, 4), 8 * 20),
        (lambda x, w: functional.linear(x, w[1:3]), (5, 4), 8 * 8),
        (lambda x, w: w @ x, (5, 4), 8 * 20),
        (lambda x, w: torch.addmm(w[0], x.flatten(1), w), (32, 5), 160),
        (lambda x, w: torch.einsum("bchw,cwk->bhk", x, w), (2, 4, 5), 4 * 40),
        (lambda x, w: torch.tensordot(x, w, 2), (4, 4, 5), 2 * 80),
        (lambda x, w: x @ w, (4,), 32),
        (lambda x, w: functional.bilinear(x, x, w), (5, 4, 4), 8 * 80),
    ],
)
def test_products_cost_the_same_however_they_are_written(product, shape, multiply_adds):
    layout = describe_model(Written(product, shape), SHAPE)
    assert layout.cost(None, 1).flops_per_sample == pytest.approx(3 * 2 * multiply_adds)


def test_a_large_product_is_counted_and_checked_without_being_computed():
    wide = nn.Conv2d(3, 128, 3, 2, 2, 2), nn.ReLU(), nn.Conv2d(128, 256, (5, 3), (1, 2), (1, 0))
    model = nn.Sequential(*wide, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 3))
    layout = describe_model(model, (3, 37, 41))
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 3, 37, 41))
    assert layout.cost(None, 1).flops_per_sample == 3 * counter.get_total_flops() > 3e8
    assert layout.group_sizes == (128, 256)
