"""The mask of a structured sub-model, in a form that a device can apply with no other knowledge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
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

    def to_bytes(self, compressed: bool) -> bytes:
        return (
            self._brief if compressed and 2 * len(self._brief) < len(self.packed) else self.packed
        )

    @cached_property
    def _brief(self) -> bytes:
        """One bit for each axis, and then the bits of those that are cut. The full mask of a frozen
        transformer would outweigh its compressed adapters."""
        axes = [axis for own in self.kept.values() for axis in own]
        cut = [not axis.all() for axis in axes]
        return np.packbits(np.concatenate([cut, *compress(axes, cut)])).tobytes()

    @classmethod
    def unpack(cls, packed: bytes, whole_shapes: Mapping[str, Sequence[int]]) -> "Mask":
        """Read either form. They differ in length."""
        lengths = [length for shape in whole_shapes.values() for length in shape]
        bits = np.unpackbits(np.frombuffer(packed, np.uint8)).astype(bool)
        start = len(lengths) if 2 * len(packed) < (sum(lengths) + 7) // 8 else 0
        listed = bits[:start] if start else np.ones(len(lengths), bool)
        ends = start + np.cumsum([0, *compress(lengths, listed)])
        if len(packed) != (ends[-1] + 7) // 8:
            raise ValueError("the mask was made for another model")
        given = iter(np.split(bits, ends)[1:])
        axes = (
            next(given) if own else np.ones(n, bool) for n, own in zip(lengths, listed, strict=True)
        )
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
