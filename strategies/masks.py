"""The mask of a structured sub-model, in a form that a device can apply with no other knowledge."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord

from strategies.contract import Instruction
from strategies.wire import from_record, to_record
from twins.state import Bools
from twins.storage import Arrays

if TYPE_CHECKING:
    from strategies.layout import ModelLayout

Shape = tuple[int, ...]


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

    def index(self, name: str) -> Any:
        """Return the index that picks the kept part out of the whole tensor."""
        axes = self.kept[name]
        cut = [position for position, axis in enumerate(axes) if not axis.all()]
        return np.ix_(*axes[: cut[-1] + 1]) if cut else ...

    def slice(self, arrays: Arrays) -> Arrays:
        return {name: values[self.index(name)] for name, values in arrays.items()}


@dataclass(frozen=True)
class Outline:
    """What it takes to follow a pruning instruction without looking at the model."""

    shapes: dict[str, Shape]
    trainable: list[str]
    scaled: list[str]
    """The weights of dense and convolutional layers, which make up for lost inputs."""

    @classmethod
    def of(cls, layout: "ModelLayout") -> "Outline":
        tensors = layout.tensors.items()
        multiplying = (name for name, each in tensors if each.uses and len(each.shape) > 1)
        return cls(
            layout.shapes,
            [name for name, each in tensors if each.trainable],
            [name for name in multiplying if name.rpartition(".")[2] == "weight"],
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
