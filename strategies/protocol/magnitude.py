"""Pruning after training: a device sends its largest weights, and one bit for every weight."""

import math

import numpy as np

from strategies.protocol.contract import KEPT_WEIGHTS, UnusableReplyError, kept_weight_count
from twins.base.arrays import Arrays, Shape


def keep_largest(arrays: Arrays, weight_names: list[str], pruning_ratio: float) -> Arrays:
    """Replace each named tensor by a flat array of its survivors. Buffers are sent whole."""
    magnitudes = np.abs(np.concatenate([arrays[name].ravel() for name in weight_names]))
    dropped = len(magnitudes) - kept_weight_count(len(magnitudes), pruning_ratio)
    kept = np.ones(len(magnitudes), bool)
    kept[np.argpartition(magnitudes, min(dropped, len(kept) - 1))[:dropped]] = False
    pruned, start = dict(arrays), 0
    for name in weight_names:
        pruned[name] = arrays[name].ravel()[kept[start : start + arrays[name].size]]
        start += arrays[name].size
    return {**pruned, KEPT_WEIGHTS: np.packbits(kept)}


def restore(arrays: Arrays, weight_shapes: dict[str, Shape]) -> tuple[Arrays, Arrays]:
    """Undo `keep_largest`: return the tensors, zero where pruned, and which weights were sent."""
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
