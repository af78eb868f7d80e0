import pytest
from torch import nn

from dtfl_flower.tasks.models.description import describe_model

FIRST, SECOND, THIRD = 4 * 8, 8 * 6, 6 * 2
"""Each layer's weights, which are also its multiply-adds."""
BATCH = 10


def layers(*trains):
    sizes = zip((4, 8, 6), (8, 6, 2), trains, strict=True)
    first, second, third = (nn.Linear(a, b, bias=False).requires_grad_(on) for a, b, on in sizes)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)


@pytest.mark.parametrize(
    ("trains", "multiply_adds", "floats", "example_floats"),
    [
        ((True, True, True), 3 * (FIRST + SECOND + THIRD), 3 * 92, 2 * (8 + 6 + 2)),
        ((False, False, True), FIRST + SECOND + 3 * THIRD, 80 + 3 * 12, 8 + 2 * 2),
        ((False, True, False), FIRST + 3 * SECOND + 2 * THIRD, 44 + 3 * 48, 8 + 2 * (6 + 2)),
        ((True, False, False), 3 * FIRST + 2 * (SECOND + THIRD), 60 + 3 * 32, 2 * (8 + 6 + 2)),
    ],
)
def test_a_frozen_layer_has_a_backward_pass_only_after_a_trainable_one(
    trains, multiply_adds, floats, example_floats
):
    cost = describe_model(layers(*trains), (4,)).cost(None, BATCH)
    assert cost.flops_per_sample == 2 * multiply_adds
    assert cost.forward_flops_per_sample == 2 * (FIRST + SECOND + THIRD)
    assert cost.memory_bytes == 4 * (floats + BATCH * example_floats)


def test_a_sub_model_is_priced_by_what_is_left_of_its_frozen_layers():
    layout = describe_model(layers(False, True, False), (4,))
    assert layout.cost(layout.mask(0.5), 1).flops_per_sample == 2 * (4 * 4 + 3 * 4 * 3 + 2 * 3 * 2)


class Adapted(nn.Module):
    """Two frozen layers with a product of activations after each. The second has an adapter."""

    def __init__(self):
        super().__init__()
        self.low, self.high, self.out = (nn.Linear(4, n).requires_grad_(False) for n in (4, 4, 2))
        self.down, self.up = nn.Linear(4, 1, bias=False), nn.Linear(1, 4, bias=False)

    def forward(self, x):
        x = self.low(x).view(-1, 2, 2)
        x = (x @ x).flatten(1)
        x = (self.high(x) + self.up(self.down(x))).view(-1, 2, 2)
        return self.out((x @ x).flatten(1))


def test_before_means_upstream_and_not_earlier_in_the_code():
    low, square, high, adapter, out = 16, 8, 16, 4 + 4, 8
    expected = low + square + high + 3 * adapter + 3 * square + 2 * out
    assert describe_model(Adapted(), (4,)).cost(None, 1).flops_per_sample == 2 * expected
