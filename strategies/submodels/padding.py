"""Sub-models for nodes that cannot shrink their model."""

import json
from dataclasses import dataclass

import numpy as np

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

    @classmethod
    def of(cls, layout: ModelLayout) -> "Outline":
        tensors = layout.tensors.items()
        return cls(
            layout.shapes,
            layout.weights,
            [name for name, each in tensors if each.scalable and each.uses and len(each.shape) > 1],
        )

    def to_text(self) -> str:
        return json.dumps([self.shapes, self.trainable, self.scaled], separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Outline":
        shapes, trainable, scaled = json.loads(text)
        return cls({name: tuple(shape) for name, shape in shapes.items()}, trainable, scaled)


class Padding:
    """Lets a node that cannot shrink train a sub-model inside the whole model.

    All that is missing becomes zero. A dropped unit then puts out nothing and nothing depends on
    it, so no gradient reaches it, provided that its activation is zero at zero. Activation scaling
    goes into the weights for the time of training, as the node's forward pass is not ours.
    """

    def __init__(self, outline: Outline, mask: Mask, scaling: float) -> None:
        self._shapes, self._mask = outline.shapes, mask
        self._gains = {
            n: input_gain(outline.shapes[n], mask.shapes[n], scaling) for n in outline.scaled
        }

    def expand(self, small: Arrays) -> Arrays:
        _require(small, self._mask.shapes)
        whole = dict(small)
        for name, shape in self._shapes.items():
            whole[name] = np.zeros(shape, small[name].dtype)
            whole[name][self._mask.index(name)] = small[name] * self._gains.get(name, 1)
        return whole

    def cut(self, whole: Arrays) -> Arrays:
        _require(whole, self._shapes)
        small = self._mask.slice({name: whole[name] for name in self._shapes})
        return whole | small | {name: small[name] / gain for name, gain in self._gains.items()}


def _require(arrays: Arrays, shapes: dict[str, Shape]) -> None:
    for name, shape in shapes.items():
        if name not in arrays or arrays[name].shape != shape:
            raise ValueError(f"the arrays have no {name} of shape {shape}")
