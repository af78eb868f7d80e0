"""A new head that learns within a few steps, and is still the dense layer that peft expects."""

import torch
from torch import Tensor, nn
from torch.nn import functional

GAIN = 1.0
"""How fast the head learns beside the adapters, which have the same learning rate."""
PLAIN_TEXTS = (
    "The train was late again, so we walked home in the rain.",
    "Please send me the report before Friday.",
    "I loved every minute of it!",
    "Prices rose by three per cent last year.",
    "What is the tallest mountain in Africa?",
    "Stir the flour into the butter, and add two eggs.",
    "The patient has had a cough for a week.",
    "My password no longer works and nobody answers.",
    "She plays the violin in a small orchestra.",
    "The court will hear the case in March.",
    "Light travels more slowly in water than in air.",
    "This is the worst hotel that I have ever stayed in.",
    "They won the game with a goal in the last minute.",
    "Once upon a time, a fox lived at the edge of a forest.",
    "ok, see you later",
    "The new law gives towns more say over their schools.",
)
"""On no one subject. Unlike a device's data, they are known to everybody."""


class CentredHead(nn.Module):
    """A dense layer with no bias, learnt in coordinates in which its inputs are standardised.

    What a transformer puts out is mostly the same for every text. A plain layer would spend a
    device's few steps on that part, fitting no more than the device's mix of classes. Here the
    length of an input along the mean, which is nearly constant, stands in for the bias's 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, replaced: nn.Linear, features: Tensor) -> None:
        """`features` are its inputs for `PLAIN_TEXTS`."""
        super().__init__()
        outputs, self._had_bias = replaced.out_features, replaced.bias is not None
        variance = features.var(0)
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("deviation", (variance + variance.mean()).sqrt().clamp(min=1e-3))
        self.slopes = nn.Parameter(torch.zeros(outputs, features.shape[1]))
        self.intercepts = nn.Parameter(torch.zeros(outputs))

    @property
    def weight(self) -> Tensor:
        slopes, mean = self.slopes * (GAIN / self.deviation), self.mean
        along_mean = self.intercepts - (slopes * mean).sum(1)
        return slopes + along_mean[:, None] * (mean / mean.square().sum().clamp(min=1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def plain(self) -> nn.Linear:
        """Return the same function as a layer like the one that this replaced."""
        layer = nn.Linear(len(self.mean), len(self.slopes), self._had_bias, "meta")
        layer.weight = nn.Parameter(self.weight.detach())
        if self._had_bias:
            layer.bias = nn.Parameter(torch.zeros_like(self.intercepts))
        return layer


@torch.no_grad()
def pass_through(layer: nn.Linear) -> None:
    """A pooler that was trained for another purpose, or not at all, only blurs its input."""
    layer.weight.copy_(torch.eye(layer.in_features))
    if layer.bias is not None:
        layer.bias.zero_()
