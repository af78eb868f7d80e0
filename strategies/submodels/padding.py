"""Sub-models for nodes that cannot shrink their model."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from strategies.protocol.codecs import Weights
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask, input_gain
from twins.base.arrays import Arrays, Shape


@dataclass(frozen=True)
class Outline:
    """What it takes to follow a pruning instruction without looking at the model."""

    shapes: dict[str, Shape]
    trainable: list[str]
    scaled: list[str]
    """The weights of dense and convolutional layers, which make up for lost inputs."""
    unsent: frozenset[str] = frozenset()
    """The tensors that a sub-model may come without."""
    weights: Weights | None = None
    """What a codec needs beyond their names. It is sent only with compression."""

    @classmethod
    def of(cls, layout: ModelLayout, compressed: bool = False) -> "Outline":
        tensors = layout.tensors.items()
        return cls(
            layout.shapes,
            layout.weights,
            [name for name, each in tensors if each.scalable and each.uses and len(each.shape) > 1],
            weights=layout.coded if compressed else None,
        )

    def to_text(self) -> str:
        parts: list[Any] = [self.shapes, self.trainable, self.scaled]
        if self.weights:
            parts += [[dtype.name for dtype in self.weights.dtypes.values()], self.weights.tied]
        return json.dumps(parts, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Outline":
        shapes, trainable, scaled, *more = json.loads(text)
        dtypes, tied = more or (["float32"] * len(trainable), {})
        weights = Weights(dict(zip(trainable, map(np.dtype, dtypes), strict=True)), tied)
        shapes = {name: tuple(shape) for name, shape in shapes.items()}
        return cls(shapes, trainable, scaled, weights=weights)


class Padding:
    """Lets a node that cannot shrink train a sub-model inside the whole model.

    All that is missing becomes zero. A dropped unit then puts out nothing and nothing depends on
    it, so no gradient reaches it, provided that its activation is zero at zero. Activation scaling
    goes into the weights for the time of training, as the node's forward pass is not ours.
    """

    def __init__(
        self, outline: Outline, mask: Mask, scaling: float, held: Arrays | None = None
    ) -> None:
        """`held` is what the mask leaves of the tensors that it cuts, but that are not sent."""
        self._outline, self._mask, self._held = outline, mask, held or {}
        self._gains = {
            n: input_gain(outline.shapes[n], mask.shapes[n], scaling) for n in outline.scaled
        }

    def expand(self, small: Arrays) -> Arrays:
        small = small | {name: values for name, values in self._held.items() if name not in small}
        whole = dict(small)
        for name in self._checked(small, self._mask.shapes):
            whole[name] = np.zeros(self._outline.shapes[name], small[name].dtype)
            whole[name][self._mask.index(name)] = small[name] * self._gains.get(name, 1)
        return whole

    def cut(self, whole: Arrays) -> Arrays:
        small = self._mask.slice({n: whole[n] for n in self._checked(whole, self._outline.shapes)})
        return whole | small | {n: small[n] / gain for n, gain in self._gains.items() if n in small}

    def _checked(self, arrays: Arrays, shapes: dict[str, Shape]) -> list[str]:
        """Name the model's tensors among the arrays."""
        names = [name for name in shapes if name in arrays or name not in self._outline.unsent]
        for name in names:
            if name not in arrays or arrays[name].shape != shapes[name]:
                raise ValueError(f"the arrays have no {name} of shape {shapes[name]}")
        return names
