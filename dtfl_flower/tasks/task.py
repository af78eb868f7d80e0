"""What is being learnt. Training and evaluation know of it only through `Task`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.config.learning import TrainingSettings
from dtfl_flower.tasks.optimisers import Optimiser
from twins.base.arrays import Bools, Shape

Objective = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, Tensor]]
"""From a model's outputs and the targets, to the losses to report and the losses to minimise.

Each tensor is [device, example, ...], for the first devices of those that it was made for."""


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    loss: float
    worst_class_accuracy: float
    class_examples: list[int] = field(default_factory=list)
    class_correct: list[int] = field(default_factory=list)
    class_losses: list[float] = field(default_factory=list)
    """By class: how many examples there were, how many were right, and their summed loss."""


class Labelling(Protocol):
    """How one device reads its labels."""

    @property
    def classes(self) -> Bools | None: ...

    @property
    def flip_around(self) -> int | None: ...


class Task(Protocol):
    def build_model(self, name: str, input_shape: Shape, outputs: int, seed: int) -> nn.Module:
        """Return a new model whose weights depend on `seed` alone."""

    def exchanged(self, model: nn.Module) -> list[str]:
        """Name the tensors that are sent. Every device holds the rest, which never change."""

    def outputs(self, model: nn.Module, x: Tensor) -> list[Tensor]:
        """Return the answers to a batch, and then whatever else the objective needs."""

    def objective(self, devices: Sequence[Labelling], processor: torch.device) -> Objective:
        """Return the losses of devices that train together."""

    def optimiser(
        self, weights: list[Tensor], settings: TrainingSettings, proximal_mu: float
    ) -> Optimiser:
        """Return the update rule for weights that have devices on their first axis."""

    def metrics(self, answers: Tensor, y: np.ndarray) -> Evaluation:
        """Score the answers to some examples."""
