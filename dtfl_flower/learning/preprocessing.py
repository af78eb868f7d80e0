"""Turns arrays from any source into the inputs and labels that models take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twins.errors import InputError
from twins.state import Floats, Ints
from twins.storage import Arrays

Inputs = NDArray[Any]
"""Float32 measurements, or int64 ids."""

MAX_VALUES = 2**31
"""The most input values in a data set, which is 8 GiB as float32."""

BLOCK_VALUES = 2**17
"""Inputs are processed in double precision, in blocks that fit the processor's cache."""


@dataclass(frozen=True)
class Scaling:
    """What is subtracted from each channel or feature, and what it is then divided by."""

    offset: Floats | float
    scale: Floats | float

    @classmethod
    def of(cls, train: NDArray[Any], standardise: bool) -> "Scaling":
        if standardise and train.ndim == 3:  # A sequence's features are its last axis.
            train = train.reshape(-1, train.shape[2])
        return cls(*_mean_and_deviation(train)) if standardise else cls(0.0, _white_level(train))

    def __call__(self, inputs: NDArray[Any]) -> Inputs:
        result = np.empty(inputs.shape, np.float32)
        for block in _blocks(inputs):
            centred = np.subtract(inputs[block], self.offset, dtype=float)
            np.divide(centred, self.scale, out=result[block])
        return result


def require_room(values: int, source: str) -> None:
    if values > MAX_VALUES:
        raise InputError(
            f"{source}: holds {values:,} values, and the limit is {MAX_VALUES:,}; "
            "use fewer or smaller examples"
        )


def hold_out(arrays: Arrays, every: int) -> Arrays:
    """Move one in `every` of each class's training examples to a test set, the same each time."""
    labels = arrays["y_train"].reshape(-1)
    rows = np.random.default_rng(0).permutation(len(labels))
    held = np.zeros(len(labels), bool)
    held[rows[np.argsort(labels[rows], kind="stable")][every - 1 :: every]] = True
    test = {f"{part}_test": arrays[f"{part}_train"][held] for part in "xy"}
    return {name: values[~held] for name, values in arrays.items()} | test


def encode_labels(
    train: NDArray[Any], test: NDArray[Any], source: str
) -> tuple[Ints, Ints, list[Any]]:
    """Number the classes from 0, in sorted order. Return the labels, and the classes."""
    train = checked_labels(train, f"{source}: y_train")
    test = checked_labels(test, f"{source}: y_test")
    if (train.dtype.kind in "US") != (test.dtype.kind in "US"):
        raise InputError(f"{source}: y_train and y_test must both be numbers or both be text")
    classes, codes = np.unique(np.concatenate([train, test]), return_inverse=True)
    y_train, y_test = np.split(codes.astype(np.int64), [len(train)])
    if len(np.unique(y_train)) < 2:
        raise InputError(f"{source}: y_train needs at least two classes")
    if not np.isin(y_test, y_train).any():
        raise InputError(f"{source}: y_train and y_test have no class in common")
    return y_train, y_test, classes.tolist()


def checked_labels(labels: NDArray[Any], source: str) -> NDArray[Any]:
    if labels.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{source} has shape {labels.shape}, but needs one label for each example; "
            "convert one-hot rows with .argmax(1)"
        )
    labels = labels.reshape(-1)
    if labels.dtype.kind not in "biufUS":
        raise InputError(f"{source} must hold whole numbers or text, with none missing")
    if labels.dtype.kind == "f":
        wrong = np.flatnonzero(~np.isfinite(labels) | (labels != labels.round()))
        if len(wrong):
            raise InputError(
                f"{source}[{wrong[0]}] is {labels[wrong[0]]}, but a class is a whole number or text"
            )
    return labels


def checked_inputs(inputs: NDArray[Any], source: str) -> NDArray[Any]:
    if inputs.dtype.kind not in "biuf":
        raise InputError(f"{source} must hold numbers, not {inputs.dtype}")
    require_room(inputs.size, source)
    if inputs.ndim > 4:
        raise InputError(f"{source} has shape {inputs.shape}, which is neither images nor a table")
    if inputs.dtype.kind == "f":
        usable = (np.abs(inputs) <= np.finfo(np.float32).max).reshape(len(inputs), -1).all(1)
        if not usable.all():
            raise InputError(f"{source}[{usable.argmin()}] holds a missing or infinite value")
    if inputs.ndim in (1, 3):
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= 4 and inputs.shape[3] < min(inputs.shape[1:3]):
        return inputs.transpose(0, 3, 1, 2)
    return inputs


def _white_level(inputs: NDArray[Any]) -> float:
    """Return what brings integer images to [0, 1]. Other inputs are in their owner's scale."""
    if inputs.ndim == 2 or inputs.dtype.kind == "f":
        return 1.0
    brightest = float(inputs.max())
    return 1.0 if brightest <= 1 else max(brightest, 255.0)


def _mean_and_deviation(inputs: NDArray[Any]) -> tuple[Floats, Floats]:
    """Return statistics of each channel or feature, shaped to broadcast over the inputs."""
    channels = inputs.shape[1]
    # Measuring from a real value keeps the one-pass variance accurate, and zero for a constant.
    origin = inputs[0].reshape(channels, -1)[:, :1].astype(float)
    total, squares = np.zeros(channels), np.zeros(channels)
    for block in _blocks(inputs):
        values = inputs[block].reshape(-1, channels, inputs[0, 0].size) - origin
        total += np.einsum("ncp->c", values)
        squares += np.einsum("ncp,ncp->c", values, values)
    count = inputs.size / channels
    deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    shape = (channels, *[1] * (inputs.ndim - 2))
    mean = origin[:, 0] + total / count
    return mean.reshape(shape), np.where(deviation > 0, deviation, 1.0).reshape(shape)


def _blocks(inputs: NDArray[Any]) -> list[slice]:
    examples = max(1, BLOCK_VALUES // inputs[0].size)
    return [slice(start, start + examples) for start in range(0, len(inputs), examples)]
