"""Turns arrays from any source into the inputs and labels that models take."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.data.sources.columns import Examples
from simulation.tables.errors import DataError
from twins.base.arrays import Bools, Floats, Ints
from twins.base.errors import InputError

Inputs = NDArray[Any]
"""Float32 measurements, or int64 ids."""
PixelMax = Literal[0, 1, 255]

MAX_VALUES = 2**31
"""The most input values in a data set, which is 8 GiB as float32."""

BLOCK_VALUES = 2**17
"""Inputs are processed in double precision, in blocks that fit the processor's cache."""


@dataclass(frozen=True)
class Scaling:
    """What is subtracted from each channel or feature, and what it is then divided by."""

    offset: Floats | float
    scale: Floats | float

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


def with_gaps(values: list[Any]) -> list[Any]:
    """Spell a missing value as the list's other values need: empty among text, or else NaN."""
    gap = "" if any(isinstance(value, str) for value in values) else np.nan
    gaps = ("None", "nan", "<NA>")
    return [
        gap if not isinstance(value, str | int | list) and str(value) in gaps else value
        for value in values
    ]


def is_labelled(labels: NDArray[Any]) -> Bools:
    """A missing label is NaN or empty. An example needs all of its targets."""
    present = labels != "" if labels.dtype.kind == "U" else labels == labels
    return np.all(present, axis=tuple(range(1, labels.ndim)))


def without_unlabelled(examples: Examples) -> tuple[Examples, int]:
    """Return the examples that have a label, and how many have none."""
    kept, dropped = dict(examples), 0
    for split in ("train", "test") if "y_test" in examples else ("train",):
        labels = examples[f"y_{split}"]
        if not (labelled := is_labelled(labels)).all():
            kept |= {n: each[labelled] for n, each in examples.items() if n.endswith(f"_{split}")}
            dropped += int((~labelled).sum())
    return kept, dropped


def hold_out(arrays: Examples, every: int) -> Examples:
    """Move one in `every` of each class's training examples to a test set, the same each time.

    Measurements are taken evenly along the first target."""
    labels = arrays["y_train"]
    labels = labels if labels.ndim == 1 else labels[:, 0]
    rows = np.random.default_rng(0).permutation(len(labels))
    held = np.zeros(len(labels), bool)
    held[rows[np.argsort(labels[rows], kind="stable")][every - 1 :: every]] = True
    train = {name: each for name, each in arrays.items() if name.endswith("_train")}
    test = {name.replace("_train", "_test"): each[held] for name, each in train.items()}
    return arrays | {name: each[~held] for name, each in train.items()} | test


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
        raise DataError(
            f"{source} has shape {labels.shape}, but needs one label for each example; "
            "convert one-hot rows with .argmax(1)"
        )
    labels = labels.reshape(-1)
    if labels.dtype.kind not in "biufUS":
        raise InputError(f"{source} must hold whole numbers or text, with none missing")
    if labels.dtype.kind == "f":
        wrong = np.flatnonzero(~np.isfinite(labels) | (labels != labels.round()))
        if len(wrong):
            rule = (
                'but a class is a whole number or text; for measurements, set task = "regression"'
            )
            raise DataError(
                f"{source}[{wrong[0]}] is {labels[wrong[0]]}, {rule}",
                f"label {wrong[0]} is a fraction, {rule}",
            )
    return labels


def checked_inputs(inputs: NDArray[Any], source: str, gaps: bool = True) -> NDArray[Any]:
    """Give images a channel axis, first. With `gaps`, a table may have missing values."""
    if inputs.dtype.kind not in "biuf":
        raise DataError(f"{source} must hold numbers, not {inputs.dtype}")
    require_room(inputs.size, source)
    if inputs.ndim > 4:
        raise DataError(f"{source} has shape {inputs.shape}, which is neither images nor a table")
    if inputs.dtype.kind == "f":
        sound = np.abs(inputs) <= np.finfo(np.float32).max
        if gaps and inputs.ndim < 3:
            sound |= np.isnan(inputs)
        if not (usable := sound.reshape(len(inputs), -1).all(1)).all():
            raise DataError(f"{source}[{usable.argmin()}] holds a missing or infinite value")
    if inputs.ndim in (1, 3):
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= 4 and inputs.shape[3] < min(inputs.shape[1:3]):
        return inputs.transpose(0, 3, 1, 2)
    return inputs


def white_level(inputs: NDArray[Any]) -> float:
    """Return what brings images of whole numbers to [0, 1]. Others are in their owner's scale."""
    if inputs.ndim < 3 or not _are_whole(inputs):
        return 1.0
    brightest = float(inputs.max())
    return 1.0 if brightest <= 1 else max(brightest, 255.0)


def pixel_max_of(inputs: NDArray[Any]) -> PixelMax:
    """Return 1 for images of fractions up to 1, 255 for whole numbers up to 255, or else 0."""
    if inputs.ndim < 4 or inputs.min() < 0 or (brightest := float(inputs.max())) > 255:
        return 0
    if _are_whole(inputs):
        return 255 if brightest > 1 else 0
    return 1 if brightest <= 1 else 0


def pixel_gain(own: int, wanted: int) -> float:
    return wanted / own if own and wanted else 1.0


def _are_whole(inputs: NDArray[Any]) -> bool:
    blocks = (inputs[block] for block in _blocks(inputs))
    return inputs.dtype.kind != "f" or all((each == np.rint(each)).all() for each in blocks)


def moments_of(inputs: NDArray[Any]) -> tuple[Ints, Floats, Floats]:
    """Return each channel's or feature's count, mean and variance, without its missing values."""
    channels = inputs.shape[1]
    count = np.full(channels, inputs.size // channels)
    gaps = np.isnan(inputs) if inputs.ndim == 2 else np.zeros((1, channels), bool)
    # Measuring from a real value keeps the one-pass variance accurate, and zero for a constant.
    firsts = inputs[gaps.argmin(0), np.arange(channels)].reshape(channels, -1)[:, :1]
    origin = np.nan_to_num(firsts.astype(float))
    if gaps.any():
        inputs, count = np.where(gaps, origin.T, inputs), count - gaps.sum(0)
    total, squares = np.zeros(channels), np.zeros(channels)
    for block in _blocks(inputs):
        values = inputs[block].reshape(-1, channels, inputs[0, 0].size) - origin
        total += np.einsum("ncp->c", values)
        squares += np.einsum("ncp,ncp->c", values, values)
    shift = total / np.maximum(count, 1)
    return count, origin[:, 0] + shift, np.maximum(squares / np.maximum(count, 1) - shift**2, 0)


def _blocks(inputs: NDArray[Any]) -> list[slice]:
    examples = max(1, BLOCK_VALUES // inputs[0].size)
    return [slice(start, start + examples) for start in range(0, len(inputs), examples)]
