"""Codecs: how an update's trainable weights are written for the uplink. Buffers are sent whole."""

import math
from dataclasses import dataclass

import numpy as np

from strategies.protocol.contract import UnusableReplyError
from twins.base.arrays import Arrays, Shape

KEPT_WEIGHTS = "kept-weights"
"""In a reply pruned after training: the array of packed bits that says which weights are sent."""


@dataclass(frozen=True)
class Codec:
    """This one sends the weights as they are. Its fields are keys of the `Instruction`."""

    def kept(self, weights: int) -> int:
        return weights

    def size_bytes(self, weights: int, plain_bytes: int) -> int:
        """The clock prices an upload before it is trained, so its size follows from counts."""
        return plain_bytes

    def encode(self, arrays: Arrays, weight_names: list[str]) -> Arrays:
        return arrays

    def decode(self, arrays: Arrays, weight_shapes: dict[str, Shape]) -> tuple[Arrays, Arrays]:
        """Return the tensors and, for those of which only some weights came, which they are."""
        return arrays, {}


PLAIN = Codec()


@dataclass(frozen=True)
class LargestWeights(Codec):
    """Pruning after training: a device sends its largest weights, and one bit for every weight."""

    pruning_ratio: float

    def kept(self, weights: int) -> int:
        return math.ceil(round(weights * (1 - self.pruning_ratio), 6))

    def size_bytes(self, weights: int, plain_bytes: int) -> int:
        dropped = weights - self.kept(weights)
        return plain_bytes + (weights + 7) // 8 - dropped * plain_bytes // weights

    def encode(self, arrays: Arrays, weight_names: list[str]) -> Arrays:
        magnitudes = np.abs(np.concatenate([arrays[name].ravel() for name in weight_names]))
        dropped = len(magnitudes) - self.kept(len(magnitudes))
        kept = np.ones(len(magnitudes), bool)
        kept[np.argpartition(magnitudes, min(dropped, len(kept) - 1))[:dropped]] = False
        pruned, start = dict(arrays), 0
        for name in weight_names:
            pruned[name] = arrays[name].ravel()[kept[start : start + arrays[name].size]]
            start += arrays[name].size
        return {**pruned, KEPT_WEIGHTS: np.packbits(kept)}

    def decode(self, arrays: Arrays, weight_shapes: dict[str, Shape]) -> tuple[Arrays, Arrays]:
        dense = dict(arrays)
        packed = dense.pop(KEPT_WEIGHTS, None)
        sizes = [math.prod(shape) for shape in weight_shapes.values()]
        if packed is None or packed.dtype != np.uint8 or packed.shape != ((sum(sizes) + 7) // 8,):
            raise UnusableReplyError("it does not say which weights it kept")
        bits = np.split(np.unpackbits(packed).astype(bool), np.cumsum(sizes))
        held = {}
        for (name, shape), kept in zip(weight_shapes.items(), bits, strict=False):
            if name not in arrays or arrays[name].shape != (kept.sum(),):
                raise UnusableReplyError(f"{name} does not match the weights it says it kept")
            held[name] = kept.reshape(shape)
            dense[name] = np.zeros(shape, arrays[name].dtype)
            dense[name][held[name]] = arrays[name]
        return dense, held


def codec_of(pruning_ratio: float | None) -> Codec:
    return LargestWeights(pruning_ratio) if pruning_ratio else PLAIN
