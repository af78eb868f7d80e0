"""Sub-models for nodes that cannot shrink their model."""

import json
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord

from strategies.protocol.contract import Instruction
from strategies.protocol.wire import from_record, to_record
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
            [name for name, each in tensors if each.trainable],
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

    def __init__(self, outline: Outline, instruction: Instruction) -> None:
        self._shapes = outline.shapes
        self._mask = Mask.unpack(instruction.mask or b"", outline.shapes)
        scaling = instruction.activation_scaling or 0.0
        self._gains = {
            name: input_gain(outline.shapes[name], self._mask.shapes[name], scaling)
            for name in outline.scaled
        }

    def expand(self, record: ArrayRecord) -> ArrayRecord:
        arrays = from_record(record)
        for key, name in self._names(arrays, self._mask.shapes):
            whole = np.zeros(self._shapes[name], arrays[key].dtype)
            whole[self._mask.index(name)] = arrays[key] * self._gains.get(name, 1)
            arrays[key] = whole
        return to_record(arrays)

    def cut(self, record: ArrayRecord) -> ArrayRecord:
        arrays = from_record(record)
        for key, name in self._names(arrays, self._shapes):
            kept = arrays[key][self._mask.index(name)]
            arrays[key] = kept / self._gains[name] if name in self._gains else kept
        return to_record(arrays)

    @staticmethod
    def _names(arrays: Arrays, shapes: dict[str, Shape]) -> list[tuple[str, str]]:
        """Pair each key with its tensor's name. Flower's older API numbers the tensors."""
        pairs = list(zip(arrays if "0" in arrays else shapes, shapes, strict=False))
        for key, name in pairs:
            if key not in arrays or arrays[key].shape != shapes[name]:
                raise ValueError(f"the arrays have no {name} of shape {shapes[name]}")
        return pairs
