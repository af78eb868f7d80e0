"""Pruning after training: a device sends its largest weights, and one bit for every weight."""

import math
from collections.abc import Mapping

import numpy as np

from strategies.protocol.contract import UnusableReplyError
from twins.base.arrays import Arrays, Bools, Shape

KEPT_WEIGHTS = "kept-weights"
"""In a reply: the array of packed bits that says which weights are sent."""


def choose(arrays: Arrays, count: int) -> Arrays:
    """Return flags for the `count` largest of all these weights."""
    magnitudes = np.abs(_joined(arrays))
    kept = np.ones(len(magnitudes), bool)
    if dropped := len(kept) - count:
        kept[np.argpartition(magnitudes, min(dropped, len(kept) - 1))[:dropped]] = False
    return _split(kept, {name: values.shape for name, values in arrays.items()})


def pack(kept: Arrays) -> np.ndarray:
    return np.packbits(_joined(kept))


def unpack(packed: np.ndarray | None, shapes: Mapping[str, Shape]) -> Arrays:
    size_bytes = (sum(map(math.prod, shapes.values())) + 7) // 8
    if packed is None or packed.dtype != np.uint8 or packed.shape != (size_bytes,):
        raise UnusableReplyError("it does not say which weights it kept")
    return _split(np.unpackbits(packed).astype(bool), shapes)


def spread(name: str, values: np.ndarray | None, kept: Bools) -> np.ndarray:
    """Return the whole tensor, with zeros for the weights that were not sent."""
    if values is None or values.shape != (kept.sum(),):
        raise UnusableReplyError(f"{name} does not match the weights it says it kept")
    dense = np.zeros(kept.shape, values.dtype)
    dense[kept] = values
    return dense


def _joined(arrays: Arrays) -> np.ndarray:
    return np.concatenate([values.ravel() for values in arrays.values()] or [np.zeros(0, bool)])


def _split(flags: Bools, shapes: Mapping[str, Shape]) -> Arrays:
    parts = np.split(flags, np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int))
    return {
        name: part.reshape(shape)
        for (name, shape), part in zip(shapes.items(), parts, strict=False)
    }
