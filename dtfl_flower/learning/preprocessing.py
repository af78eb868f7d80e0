"""Turns arrays from any source into the inputs and labels that models take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from twins.errors import InputError
from twins.state import Floats, Ints

Inputs = NDArray[np.float32]

BLOCK_VALUES = 2**17
"""Inputs are processed in double precision, in blocks that fit the processor's cache."""


def encode_labels(train: NDArray[Any], test: NDArray[Any], source: str) -> tuple[Ints, Ints]:
    """Number the classes from 0, in sorted order."""
    train = checked_labels(train, f"{source}: y_train")
    test = checked_labels(test, f"{source}: y_test")
    if (train.dtype.kind in "US") != (test.dtype.kind in "US"):
        raise InputError(f"{source}: y_train and y_test must both be numbers or both be text")
    codes = np.unique(np.concatenate([train, test]), return_inverse=True)[1].astype(np.int64)
    y_train, y_test = np.split(codes, [len(train)])
    if len(np.unique(y_train)) < 2:
        raise InputError(f"{source}: y_train needs at least two classes")
    if not np.isin(y_test, y_train).any():
        raise InputError(f"{source}: y_train and y_test have no class in common")
    return y_train, y_test


def prepare_inputs(
    train: NDArray[Any], test: NDArray[Any], standardise: bool, source: str
) -> tuple[Inputs, Inputs]:
    """Return scaled copies, with channels first. Only the training set decides the scale."""
    if train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"{source}: examples have shape {train.shape[1:]} in x_train "
            f"but {test.shape[1:]} in x_test"
        )
    train = checked_inputs(train, f"{source}: x_train")
    test = checked_inputs(test, f"{source}: x_test")
    offset, scale = _mean_and_deviation(train) if standardise else (0.0, _white_level(train))
    return _scaled(train, offset, scale), _scaled(test, offset, scale)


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


def _scaled(inputs: NDArray[Any], offset: Floats | float, scale: Floats | float) -> Inputs:
    result = np.empty(inputs.shape, np.float32)
    for block in _blocks(inputs):
        np.divide(np.subtract(inputs[block], offset, dtype=float), scale, out=result[block])
    return result


def _blocks(inputs: NDArray[Any]) -> list[slice]:
    examples = max(1, BLOCK_VALUES // inputs[0].size)
    return [slice(start, start + examples) for start in range(0, len(inputs), examples)]
