"""Aggregation under masks: each parameter is the weighted mean over the devices that held it."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Mean, Updates
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays


def precise(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which to compute with values of `dtype`."""
    return np.promote_types(dtype, np.float32)


def as_type(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    whole = dtype.kind != "f" and values.dtype.kind == "f"
    return np.asarray(values.round() if whole else values, dtype)


class MaskedMean(Aggregator):
    """A running sum. Updates under one mask are summed in its small shape and spread out once.

    Of the `buffers`, one that no update has changed stays exactly as is.
    """

    def __init__(self, current: Arrays, buffers: Collection[str] = ()) -> None:
        self._current, self._unchanged = current, set(buffers)
        self._sums: dict[bytes | None, tuple[Mask | None, Arrays, dict[str, Any]]] = {}
        self._weight, self._count = 0.0, 0

    def add(self, block: Updates) -> None:
        sums, weights, weight = {}, {}, float(block.weights.sum())
        for name, values in block.arrays.items():
            current = self._current[name]
            if name in self._unchanged:
                before = current[block.mask.index(name)] if block.mask else current
                self._unchanged -= set() if (values == before).all() else {name}
            factors, weights[name] = block.weights.astype(precise(current.dtype)), weight
            if (held := block.held.get(name)) is not None:
                values, weights[name] = values * held, np.einsum("i,i...", factors, held)
            sums[name] = np.einsum("i,i...", factors, values, dtype=factors.dtype, casting="unsafe")
        self._add_sums(block.mask, sums, weights)
        self._weight, self._count = self._weight + weight, self._count + (block.weights > 0).sum()

    def _add_sums(self, mask: Mask | None, sums: Arrays, weights: dict[str, Any]) -> None:
        _, own, counted = self._sums.setdefault(
            mask.packed if mask else None, (mask, sums, weights)
        )
        for name in sums if own is not sums else ():
            own[name], counted[name] = own[name] + sums[name], counted[name] + weights[name]

    def part(self) -> Aggregator:
        return MaskedMean(self._current, self._unchanged)

    def merge(self, part: Self) -> None:
        for sums in part._sums.values():
            self._add_sums(*sums)
        self._unchanged &= part._unchanged
        self._weight, self._count = self._weight + part._weight, self._count + part._count

    def result(self) -> Mean | None:
        """A parameter that nobody held keeps its value."""
        if not self._weight:
            return None
        mean, held = dict(self._current), {}
        for name in self._current.keys() - self._unchanged:
            current = self._current[name]
            total = np.zeros(current.shape, precise(current.dtype))
            weight = np.zeros_like(total)
            for mask, sums, weights in self._sums.values():
                index = mask.index(name) if mask else ...
                total[index] += sums[name]
                weight[index] += weights[name]
            held[name] = weight > 0
            values = np.divide(total, weight, out=current.astype(total.dtype), where=held[name])
            mean[name] = as_type(values, current.dtype)
        return Mean(mean, held, self._weight, int(self._count))


def merged_into(model: Arrays, *blocks: Updates) -> Arrays:
    """Return the model with these updates' mean in it."""
    mean = MaskedMean(model).result_of(blocks)
    return mean.arrays if mean else model
