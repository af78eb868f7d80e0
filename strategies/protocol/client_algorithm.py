"""The seam for algorithms that keep state on devices, and exchange more than the model.

An algorithm sees only vectors: one float32 for each trainable weight. On a device they hold just
the weights of its sub-model, so an algorithm need know nothing of pruning.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twins.base.arrays import Arrays
from twins.base.errors import InputError

Vector = NDArray[np.float32]


@dataclass
class DeviceTurn:
    """One device's round."""

    start: Vector
    """The weights as they were received."""
    received: Arrays
    state: Arrays
    """The device's own. Changes to it last only if the server uses this update."""
    learning_rate: float
    """This round's, with the schedule applied."""


@dataclass
class ServerTurn:
    """The end of a round in which the server used some updates."""

    start: Vector
    model: Vector
    """The next model. It may be changed."""
    state: Arrays
    """The server's own. Any name may be read, and starts as zeros."""
    sums: Arrays
    """Of each record that the devices sent, times their numbers of examples."""
    examples: Vector
    """For each weight, the examples of the devices that trained it in this round."""
    all_examples: float
    """Of the whole fleet. A device that has yet to train counts as the mean of those that have."""


class ClientAlgorithm:
    """Subclass this and override what differs from plain local training."""

    keeps: tuple[str, ...] = ()
    """The names in each device's state. They start as zeros."""
    receives: tuple[str, ...] = ()
    """The names in the server's state that go down with the model."""
    sends: tuple[str, ...] = ()
    """The names of the records that `finish` returns, which go up with the update."""
    proximal_mu: float = 0.0
    """Adds mu/2 times the squared distance from the start to the loss, as FedProx does."""
    needs_plain_sgd: bool = False
    """Refuse momentum and other optimisers, as when gradients are read from how weights moved."""

    def correction(self, turn: DeviceTurn) -> Vector | None:
        """Return what is added to the gradient in each of this round's steps."""
        return None

    def finish(self, turn: DeviceTurn, trained: Vector, steps: int) -> Arrays | None:
        """Update `turn.state` and return the records. A device that took no step skips this, and
        sends zeros."""
        return None

    def aggregate(self, turn: ServerTurn) -> None:
        """Update `turn.state`, and perhaps `turn.model`."""


class Load(NamedTuple):
    """How many vectors an algorithm adds to a download, an upload and a device's memory."""

    down: int = 0
    up: int = 0
    held: int = 0

    @classmethod
    def of(cls, algorithm: ClientAlgorithm | None) -> "Load":
        if algorithm is None:
            return cls()
        down, up = len(algorithm.receives), len(algorithm.sends)
        return cls(down, up, len(algorithm.keeps) + down + 1)  # The correction is one too.


def as_vector(what: str, values: Any, size: int) -> Vector:
    """Check what a user's algorithm has made."""
    if np.shape(values) != (size,):
        raise InputError(
            f"client: {what} has the shape {np.shape(values)}, not one value for each of the "
            f"{size:,} weights"
        )
    return np.asarray(values, np.float32)
