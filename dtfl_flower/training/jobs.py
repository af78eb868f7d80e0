"""One device's training: what is asked, and what comes of it."""

from dataclasses import dataclass, field

import numpy as np

from strategies.protocol.contract import LARGEST_REPORT
from strategies.protocol.parcels import Parcel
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
    only_scores: bool = False
    """In place of its steps, it makes one forward pass over its examples."""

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
    seen: tuple[Ints, Floats] | None = None
    """Rows of the training set, or -1, and their losses. These are [step, device, example]."""
    said: dict[int, dict[str, float]] = field(default_factory=dict)
    parcels: dict[int, Parcel] = field(default_factory=dict)
    """By place, what errands add to a device's report and to its reply."""

    def losses_of(self, place: int) -> tuple[Ints, Floats]:
        """Return the rows that a device trained on and their losses, in the order of its steps."""
        if self.seen is None:
            return np.zeros(0, int), np.zeros(0)
        taken = slice(self.steps[place]), place
        rows, losses = self.seen[0][taken], self.seen[1][taken]
        return rows[rows >= 0], losses[rows >= 0]

    def says(self, place: int, **figures: float) -> None:
        """Add to a device's report those figures that a server would accept."""
        sound = {name: value for name, value in figures.items() if 0 <= value < LARGEST_REPORT}
        self.said.setdefault(place, {}).update(sound)

    def arrays_of(self, place: int) -> Arrays:
        return {name: values[place, ...] for name, values in self.arrays.items()}
