"""Classification: logits and cross-entropy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dtfl_flower.tasks.scores import ClassScores
from dtfl_flower.tasks.task import Labelling, Objective, Task

SIDE_HEAD_WEIGHT = 0.3
"""In the loss, as GoogLeNet was trained."""


def _objective(devices: Sequence[Labelling], processor: torch.device) -> Objective:
    """The logits of classes that a device lacks become 0, if it names those that it holds."""
    kept = flips = None
    if held := [each.classes for each in devices if each.classes is not None]:
        every = np.ones_like(held[0])
        rows = [every if each.classes is None else each.classes for each in devices]
        kept = torch.from_numpy(np.array(rows)[:, None]).to(processor)
    if any(each.flip_around is not None for each in devices):
        # The magnitude of 0 less a label is that label.
        flips = torch.tensor([[each.flip_around or 0] for each in devices], device=processor)

    def losses(heads: Sequence[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        if flips is not None:
            y = (flips[: len(y)] - y).abs()
        if kept is not None:
            heads = [head * kept[: len(y)] for head in heads]
        main, *side = (_cross_entropy(head, y) for head in heads)
        return main, (main + SIDE_HEAD_WEIGHT * sum(side) if side else main)

    return losses


def _cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    # Examples go last, as there are too few classes to vectorise over.
    return functional.cross_entropy(logits.mT, y, reduction="none")


CLASSIFICATION = Task(_objective, ClassScores())
