"""One device's training: what is asked, and what comes of it."""

from dataclasses import dataclass

import numpy as np

from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Bools, Floats, Ints


@dataclass(frozen=True)
class Job:
    """One device's training."""

    start: Arrays
    examples: Ints
    """Its rows of the training set."""
    steps: int
    rng: np.random.Generator
    mask: Mask | None = None
    scaling: float = 0.0
    proximal_mu: float = 0.0
    classes: Bools | None = None
    """If set, the loss sees only these classes' logits."""
    full_batch: bool = False
    flip_around: int | None = None
    """If set, it trains on this less each label."""
    correction: Arrays | None = None
    """Added to the gradient in every step."""

    @property
    def size(self) -> int:
        return sum(values.size for values in self.start.values())

    def batch_width(self, batch_size: int) -> int:
        return len(self.examples) if self.full_batch else min(batch_size, len(self.examples))


@dataclass(frozen=True)
class Trained:
    """A piece of a cohort. Every array has the piece's devices on its first axis."""

    positions: list[int]
    """Of their jobs."""
    arrays: Arrays
    """The model's state. These may be strided views, and are not to be written to."""
    steps: Ints
    loss: Floats
    """The mean over all the examples trained on."""
    squared_loss: Floats
    first_loss: Floats

    def arrays_of(self, place: int) -> Arrays:
        return {name: values[place, ...] for name, values in self.arrays.items()}
