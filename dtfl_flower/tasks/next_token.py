"""Next-token prediction: cross-entropy at each position of a text."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from dtfl_flower.tasks.scores import TokenScores
from dtfl_flower.tasks.task import Task
from dtfl_flower.tasks.tokens import NO_TARGET


def token_losses(logits: Tensor, y: Tensor) -> Tensor:
    """Return one for each of `y`, which is 0 for padding."""
    flat = logits.flatten(0, -2), y.flatten()
    return functional.cross_entropy(*flat, ignore_index=NO_TARGET, reduction="none").view_as(y)


def _losses(heads: Sequence[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
    """In the gradient, a token of a short text counts no more than one of a long text."""
    total = token_losses(heads[0], y).sum(-1)
    return total / (y != NO_TARGET).sum(-1), total / y.shape[-1]


NEXT_TOKEN = Task(lambda devices, processor: _losses, TokenScores())
