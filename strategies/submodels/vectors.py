"""A model's trainable weights as one vector, which is how client algorithms see them."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from strategies.protocol.client_algorithm import Vector
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Shape


class Vectors:
    """Those of one sub-model. `shapes` are the whole model's, and give the order."""

    def __init__(
        self, shapes: Mapping[str, Shape], trainable: Collection[str], mask: Mask | None = None
    ) -> None:
        whole = {name: shape for name, shape in shapes.items() if name in trainable}
        self._shapes = {name: mask.shapes[name] for name in whole} if mask else whole
        self.size, self.whole_size = (
            sum(map(math.prod, each.values())) for each in (self._shapes, whole)
        )
        self.places: Any = slice(None)
        """Where its values lie in a vector of the whole model."""
        if mask:
            kept = {name: np.zeros(shape, bool) for name, shape in whole.items()}
            for name, flags in kept.items():
                flags[mask.index(name)] = True
            self.places = np.flatnonzero(np.concatenate([each.ravel() for each in kept.values()]))

    def joined(self, arrays: Arrays) -> Vector:
        vector = np.empty(self.size, np.float32)
        for name, part in self.split(vector).items():
            part[...] = arrays[name]
        return vector

    def split(self, vector: Vector) -> Arrays:
        """Return views."""
        parts, start = {}, 0
        for name, shape in self._shapes.items():
            parts[name] = vector[start : (start := start + math.prod(shape))].reshape(shape)
        return parts
