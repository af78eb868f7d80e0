"""Classification: logits and cross-entropy."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dtfl_flower.tasks.scores import ClassScores
from dtfl_flower.tasks.task import Labelling, Loss, Objective, Task, objective_of


def class_objective(loss: Loss, devices: Sequence[Labelling], processor: torch.device) -> Objective:
    """The logits of classes that a device lacks become 0, if it names those that it holds."""
    plain, kept, flips = objective_of(loss)(devices, processor), None, None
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
        return plain(heads, y)

    return losses


def _cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    # Examples go last, as there are too few classes to vectorise over.
    return functional.cross_entropy(logits.mT, y, reduction="none")


CLASSIFICATION = Task(partial(class_objective, _cross_entropy), ClassScores())
