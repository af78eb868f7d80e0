"""The Aggregator seam: blocks of updates go in as they are trained, and a mean comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Floats, Ints


@dataclass(frozen=True)
class Updates:
    """Some devices' updates of one sub-model. All arrays have the devices on their first axis."""

    devices: Ints
    arrays: Arrays
    weights: Floats
    """In the mean. They start as the numbers of examples."""
    mask: Mask | None = None
    held: Arrays = field(default_factory=dict)
    """For tensors of which only some elements count, which those are."""

    @classmethod
    def of_one(cls, device: int, arrays: Arrays, weight: float, mask: Mask | None = None) -> Self:
        stacked = {name: np.asarray(values)[None] for name, values in arrays.items()}
        return cls(np.array([device]), stacked, np.array([weight], float), mask)

    def __getitem__(self, rows: Any) -> "Updates":
        arrays, held = ({n: v[rows] for n, v in own.items()} for own in (self.arrays, self.held))
        return Updates(self.devices[rows], arrays, self.weights[rows], self.mask, held)

    def singly(self) -> Iterator["Updates"]:
        return (self[row : row + 1] for row in range(len(self.devices)))

    def weighing(self, weights: Any) -> Self:
        return replace(self, weights=np.broadcast_to(weights, self.weights.shape).astype(float))

    @property
    def first(self) -> Arrays:
        return {name: values[0, ...] for name, values in self.arrays.items()}


@dataclass(frozen=True)
class Mean:
    arrays: Arrays
    held: Arrays | None = None
    """Which parameters anybody trained."""
    weight: float = 1.0
    count: int = 1
    """Of the updates in it."""


class Aggregator(ABC):
    @abstractmethod
    def add(self, block: Updates) -> None: ...

    @abstractmethod
    def result(self) -> Mean | None:
        """Return None if no update had any weight."""

    def part(self) -> "Aggregator":
        """Return an empty aggregator, which another process may fill and `merge` then takes in."""
        return Collector()

    def merge(self, part: Any) -> None:
        for block in part.updates.values():
            self.add(block)

    def result_of(self, blocks: Iterable[Updates]) -> Mean | None:
        for block in blocks:
            self.add(block)
        return self.result()


class Collector(Aggregator):
    """Keeps every update, for a `rule` that needs them all. It gets them in order of device."""

    def __init__(self, rule: Callable[[dict[int, Updates]], Mean | None] | None = None) -> None:
        self._rule = rule
        self.updates: dict[int, Updates] = {}

    def add(self, block: Updates) -> None:
        self.updates.update(zip(block.devices.tolist(), block.singly(), strict=True))

    def result(self) -> Mean | None:
        counted = {device: own for device, own in sorted(self.updates.items()) if own.weights[0]}
        return self._rule(counted) if counted and self._rule else None


@dataclass
class Changed(Aggregator):
    """Changes each block on its way to another aggregator."""

    change: Callable[[Updates], Updates]
    inner: Aggregator

    def add(self, block: Updates) -> None:
        self.inner.add(self.change(block))

    def result(self) -> Mean | None:
        return self.inner.result()

    def part(self) -> Aggregator:
        return Changed(self.change, self.inner.part())

    def merge(self, part: Self) -> None:
        self.inner.merge(part.inner)


def equally(block: Updates) -> Updates:
    return block.weighing(block.weights > 0)
