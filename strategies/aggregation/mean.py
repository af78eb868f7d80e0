"""Aggregation under masks: each parameter is the weighted mean over the devices that held it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from strategies.protocol.contract import HELD_CLASSES, UnusableReplyError
from strategies.protocol.magnitude import restore
from strategies.protocol.wire import from_record
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays

LARGEST_WEIGHT = 1e6
LARGEST_BUFFER = 1e15  # The variance of unscaled inputs can be large, but no sum may overflow.


@dataclass(frozen=True)
class Contribution:
    """A checked update: tensors in the shapes of the sub-model that was sent."""

    arrays: Arrays
    mask: Mask | None = None
    held: Arrays = field(default_factory=dict)
    """For tensors of which only some elements count, which those are."""


def precise(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which to compute with values of `dtype`."""
    return np.promote_types(dtype, np.float32)


def as_type(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    whole = dtype.kind != "f" and values.dtype.kind == "f"
    return np.asarray(values.round() if whole else values, dtype)


def _within(values: np.ndarray, limit: float) -> bool:
    flat = values.ravel("K")
    if flat.dtype == np.float32 and np.vdot(flat, flat) < limit**2:  # One pass settles most.
        return True
    return not flat.size or -limit < float(flat.min()) <= float(flat.max()) < limit


def read_contribution(
    record: ArrayRecord,
    layout: ModelLayout,
    mask: Mask | None,
    pruned_after_training: bool = False,
    own_classes_only: bool = False,
) -> Contribution:
    """Decode a reply's arrays, or raise UnusableReplyError if they are not what was asked for."""
    try:
        arrays = from_record(record)
    except ValueError as error:
        raise UnusableReplyError(str(error)) from error
    shapes = mask.shapes if mask else layout.shapes
    held: Arrays = {}
    if pruned_after_training:
        trainable = {name: shapes[name] for name in shapes if layout.tensors[name].trainable}
        arrays, held = restore(arrays, trainable)
    if own_classes_only:
        classes = arrays.pop(HELD_CLASSES, np.zeros(0))
        for name in layout.classifier:
            if classes.dtype != bool or classes.shape != shapes[name][:1]:
                raise UnusableReplyError("it does not say which classes it holds")
            held[name] = classes.reshape(-1, *[1] * (len(shapes[name]) - 1))
    if arrays.keys() != shapes.keys():
        raise UnusableReplyError("its tensors are not the model's")
    for name, values in arrays.items():
        if values.shape != shapes[name]:
            raise UnusableReplyError(f"{name} has shape {values.shape}, not {shapes[name]}")
        limit = LARGEST_WEIGHT if layout.tensors[name].trainable else LARGEST_BUFFER
        if not _within(values, limit):
            raise UnusableReplyError(
                f"{name} holds NaN, infinite or huge values; if all replies do, lower learning-rate"
            )
    return Contribution(arrays, mask, held)


Weighted = dict[int, tuple[Contribution, float]]
"""Each device's update and its weight in the mean."""


class MaskedMean:
    """A running sum. Updates under one mask are summed in its small shape and spread out once."""

    def __init__(self, current: Arrays, updates: Iterable[tuple[Contribution, float]] = ()) -> None:
        self._current = current
        self.held: Arrays = {}
        """After `result`, which parameters anybody held."""
        self._sums: dict[Mask | None, tuple[Arrays, dict[str, Any]]] = {}
        for update, weight in updates:
            self.add(update, weight)

    def add(self, update: Contribution, weight: float) -> None:
        sums, weights = self._sums.setdefault(update.mask, ({}, {}))
        for name, values in update.arrays.items():
            precision = precise(self._current[name].dtype)
            counted = weight * update.held.get(name, 1.0)
            term = np.multiply(values, counted, dtype=precision)
            if name in sums:
                sums[name] += term
            else:
                sums[name] = term
            weights[name] = weights.get(name, 0.0) + counted

    def result(self) -> Arrays:
        """Return the mean. A parameter that nobody held keeps its value."""
        mean = {}
        for name, current in self._current.items():
            total = np.zeros(current.shape, precise(current.dtype))
            weight = np.zeros_like(total)
            for mask, (sums, weights) in self._sums.items():
                index = mask.index(name) if mask else ...
                total[index] += sums[name]
                weight[index] += weights[name]
            held = self.held[name] = weight > 0
            values = np.divide(total, weight, out=current.astype(total.dtype), where=held)
            mean[name] = as_type(values, current.dtype)
        return mean
