"""The mask of a structured sub-model, in a form that a device can apply with no other knowledge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from twins.base.arrays import Arrays, Bools, Shape


def input_gain(whole: Shape, kept: Shape, scaling: float) -> float:
    """Return the factor that makes up for the inputs that a layer's weight has lost."""
    return float((kept[1] / whole[1]) ** -scaling)


@dataclass(frozen=True, eq=False)
class Mask:
    """For each tensor and each of its axes, which indices are kept."""

    kept: dict[str, tuple[Bools, ...]]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(int(axis.sum()) for axis in axes) for name, axes in self.kept.items()}

    @cached_property
    def packed(self) -> bytes:
        """One bit for each index of each axis, in the model's order of tensors."""
        return np.packbits(
            np.concatenate([a for axes in self.kept.values() for a in axes])
        ).tobytes()

    @classmethod
    def unpack(cls, packed: bytes, whole_shapes: Mapping[str, Sequence[int]]) -> "Mask":
        lengths = [length for shape in whole_shapes.values() for length in shape]
        if len(packed) != (sum(lengths) + 7) // 8:
            raise ValueError("the mask was made for another model")
        bits = np.unpackbits(np.frombuffer(packed, np.uint8)).astype(bool)
        axes = iter(np.split(bits, np.cumsum(lengths)))
        return cls({name: tuple(next(axes) for _ in shape) for name, shape in whole_shapes.items()})

    @cached_property
    def _indices(self) -> dict[str, Any]:
        cuts = {
            n: [at for at, axis in enumerate(a) if not axis.all()] for n, a in self.kept.items()
        }
        return {n: np.ix_(*self.kept[n][: cut[-1] + 1]) if cut else ... for n, cut in cuts.items()}

    def index(self, name: str) -> Any:
        """Return the index that picks the kept part out of the whole tensor."""
        return self._indices[name]

    def slice(self, arrays: Arrays) -> Arrays:
        return {name: values[self.index(name)] for name, values in arrays.items()}
