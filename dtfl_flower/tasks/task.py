"""What is being learnt. Training and evaluation know of it only through `Task`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.calling import heads_of
from dtfl_flower.tasks.models.frozen import exchanged_names
from dtfl_flower.tasks.optimisers import Optimiser, local_optimiser
from dtfl_flower.tasks.scores import Scores
from twins.base.arrays import Bools, Ints, Shape

SIDE_HEAD_WEIGHT = 0.3
"""In the loss, as GoogLeNet was trained."""

Objective = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, Tensor]]
"""From a model's outputs and the targets, to the losses to report and the losses to minimise.

Each tensor is [device, example, ...], for the first devices of those that it was made for."""
Loss = Callable[[Tensor, Tensor], Tensor]
"""From answers and targets, [device, example, ...], to each example's loss."""
Builder = Callable[[str, Shape, int, int], nn.Module]
"""From a model's name, one example's shape, the number of outputs and a seed, to a new model whose
weights depend on those alone."""
Batcher = Callable[[np.ndarray, int, np.random.Generator], Iterable[Ints]]
"""From a device's targets and the batch size, to one epoch's batches, as positions among them."""
Augmenter = Callable[[Tensor, Tensor, np.random.Generator], tuple[Tensor, Tensor]]
"""From one device's batch of inputs and targets, to what it trains on in their place."""


class Labelling(Protocol):
    """How one device reads its labels."""

    @property
    def classes(self) -> Bools | None: ...

    @property
    def flip_around(self) -> int | None: ...


ObjectiveFor = Callable[[Sequence[Labelling], torch.device], Objective]
"""Returns the losses of devices that train together."""


def objective_of(loss: Loss, weight: float = 1.0) -> ObjectiveFor:
    """Return the objective of devices that minimise `weight` times `loss`, on side heads too."""

    def losses(heads: Sequence[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        main, *side = (loss(head, y) for head in heads)
        total = main + SIDE_HEAD_WEIGHT * sum(side) if side else main
        return main, total if weight == 1 else weight * total

    return lambda devices, processor: losses


@dataclass(frozen=True)
class Task:
    """A kind of model or a user's own task replaces some of these parts."""

    objective: ObjectiveFor
    scores: Scores
    build_model: Builder = build_model
    exchanged: Callable[[nn.Module], list[str]] = exchanged_names
    """Names the tensors that are sent. Every device holds the rest, which never change."""
    outputs: Callable[[nn.Module, Tensor], list[Tensor]] = heads_of
    """Returns the answers to a batch, and then whatever else the objective needs."""
    optimiser: Callable[[list[Tensor], TrainingSettings, float], Optimiser] = local_optimiser
    """Takes weights that have devices on their first axis, and FedProx's mu."""
    batches: Batcher | None = None
    """By default an epoch is a fresh shuffle."""
    augment: Augmenter | None = None
