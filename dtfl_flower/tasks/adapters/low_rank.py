"""A low-rank adapter whose first factor is frozen (FFA-LoRA: Sun et al., 2024).

The mean of devices' second factors is then the exact mean of their changes, at any mix of ranks.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

ALPHA = 16
"""As in peft: the product of the factors is scaled by this over the greatest rank."""


def is_dense(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's dense layers store their weights as [input, output]."""
    return type(layer).__name__ == "Conv1D"


class LowRank(nn.Module):
    """A mask may cut the factors to any rank, even 0. The scale stays as it is."""

    def __init__(self, base: nn.Module, rank: int, rng: np.random.Generator) -> None:
        super().__init__()
        outputs, inputs = base.get_parameter("weight").shape[:: -1 if is_transposed(base) else 1]
        # Signs come out the same to the last bit on any node, which then need not be sent them.
        signs = 2 * rng.integers(2, size=(rank, inputs)) - 1
        self.base, self.scale = base, ALPHA / rank
        self.first = nn.Parameter(torch.tensor(signs / math.sqrt(inputs)).float(), False)
        self.second = nn.Parameter(torch.zeros(outputs, rank))

    @property
    def weight(self) -> Tensor:
        """Some models look at its type."""
        return self.base.get_parameter("weight")

    @property
    def is_idle(self) -> bool:
        """It adds nothing, and is not learning."""
        learns = torch.is_grad_enabled() and self.second.numel()
        return not (learns or self.second.any())

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y: Tensor = self.base(rows)
        if len(self.first):
            y = torch.addmm(y, functional.linear(rows, self.first), self.second.T, alpha=self.scale)
        return y.view(*x.shape[:-1], -1)
