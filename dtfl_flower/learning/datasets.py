"""Loads the data set that the settings name, in the form that the model takes."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dtfl_flower.config import Config
from dtfl_flower.learning.dataset_columns import CLIENTS, COLUMNS, NOTES
from dtfl_flower.learning.dataset_images import visible_files
from dtfl_flower.learning.dataset_sources import as_array, by_name, read_source
from dtfl_flower.learning.preprocessing import (
    Inputs,
    Scaling,
    checked_inputs,
    checked_labels,
    encode_labels,
    hold_out,
)
from dtfl_flower.learning.settings import DataSettings
from dtfl_flower.references import is_reference, load_callable
from twins.errors import InputError
from twins.state import Ints
from twins.storage import Arrays

HELD_OUT_EVERY = 5

Conversion = Callable[[NDArray[Any]], Inputs]


@dataclass(frozen=True)
class Owners:
    """The clients that the data names, in sorted order, and each training example's client."""

    names: list[Any]
    codes: Ints


@dataclass(frozen=True)
class Dataset:
    """Images [example, channel, height, width], tables [example, feature] or sequences
    [example, time, feature], with labels from 0."""

    x_train: Inputs
    y_train: Ints
    x_test: Inputs
    y_test: Ints
    classes: list[Any] = field(default_factory=list)
    """The source's label for each class number."""
    owners: Owners | None = None
    conversion: Conversion = np.asarray
    columns: list[str] = field(default_factory=list)
    """The names of a table's inputs, if the source has any."""
    notes: list[str] = field(default_factory=list)
    """What was decided for the user, which a run prints."""
    fingerprint: str = ""
    """Of the unscaled examples, their classes and their columns."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.x_train.shape[1:]

    @property
    def num_classes(self) -> int:
        return int(max(self.y_train.max(), self.y_test.max())) + 1

    def prepare(self, examples: ArrayLike) -> Inputs:
        """Treat new examples, in the source's form, as the training set was."""
        given = as_array(by_name(examples, self.columns, "examples"), "examples")
        inputs = checked_inputs(given, "examples") if given.ndim and given.size else given
        if given.ndim == 3 and len(self.input_shape) == 2:
            inputs = given
        if not given.size or inputs.shape[1:] != self.input_shape:
            raise InputError(
                f"examples have shape {given.shape}, but must be a batch of examples of shape "
                f"{self.input_shape}; write a single one as [example]"
            )
        return self.conversion(inputs)


def load_dataset(settings: DataSettings, model: str = "", read: Arrays | None = None) -> Dataset:
    """Read, check and scale a data set. Only the training set decides the scale."""
    arrays, source = read or read_source(settings), f"dataset {settings.dataset!r}"
    require_pairs(arrays, source)
    columns, notes = (arrays.pop(name, np.zeros(0)).tolist() for name in (COLUMNS, NOTES))
    names: list[Any] = []
    if settings.client_column:
        names, arrays[CLIENTS] = _numbered_clients(arrays, source)
    if "x_test" not in arrays:
        if len(arrays["y_train"]) < HELD_OUT_EVERY:
            raise InputError(f"{source}: needs {HELD_OUT_EVERY} examples or more, to test on one")
        arrays["y_train"] = checked_labels(arrays["y_train"], f"{source}: y_train")
        arrays = hold_out(arrays, HELD_OUT_EVERY)
        count = len(arrays["y_test"])
        notes.append(f"The data has no test set, so a fifth ({count:,} examples) is held out.")
    train, test = arrays["x_train"], arrays["x_test"]
    if not (train.size and test.size):
        raise InputError(f"{source}: x_train and x_test each need at least one example")
    if train.shape[1:] != test.shape[1:]:
        raise InputError(
            f"{source}: examples have shape {train.shape[1:]} in x_train "
            f"but {test.shape[1:]} in x_test"
        )
    y_train, y_test, classes = encode_labels(arrays["y_train"], arrays["y_test"], source)
    train = checked_inputs(train, f"{source}: x_train")
    test = checked_inputs(test, f"{source}: x_test")
    if all(np.array_equal(example, train[0]) for example in train):
        raise InputError(f"{source}: every training example has the same inputs; check the files")
    if arrays["x_train"].ndim == 3 and _takes_sequences(model, train.shape[2:], len(classes)):
        train, test = train[:, 0], test[:, 0]
    convert = id_conversion(model, train.shape[1:], len(classes), source)
    convert = convert or Scaling.of(train, settings.standardise)
    owners = Owners(names, arrays[CLIENTS]) if names else None
    # Scaled inputs would hide a change of units.
    checksum = zlib.crc32(ascii((classes, columns, train.shape)).encode())
    for values in (arrays["x_train"], y_train, arrays["x_test"], y_test):
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    scaled = convert(train), y_train, convert(test), y_test
    return Dataset(*scaled, classes, owners, convert, columns, notes, f"{checksum:08x}")


def _takes_sequences(model: str, shape: tuple[int, ...], num_classes: int) -> bool:
    """Grey images and sequences look alike, and only images get a channel axis."""
    if not is_reference(model):
        return False
    from dtfl_flower.learning.models import build_model

    errors = []
    for tried in ((1, *shape), shape):
        try:
            build_model(model, tried, num_classes, seed=0)
            return tried == shape
        except InputError as error:
            errors.append(str(error))
    raise InputError(
        ". Without the channel axis that is added to images: ".join(dict.fromkeys(errors))
    )


def require_pairs(arrays: Arrays, source: str) -> None:
    for split in ("train", "test") if "x_test" in arrays else ("train",):
        inputs, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if 0 in (inputs.ndim, labels.ndim) or len(inputs) != len(labels):
            raise InputError(
                f"{source}: x_{split} has shape {inputs.shape} and y_{split} {labels.shape}; "
                "they need the same number of examples"
            )


def id_conversion(
    model: str, input_shape: tuple[int, ...], num_classes: int, source: str
) -> Conversion | None:
    """Return what takes the place of scaling if the model looks its inputs up. Only the model
    can tell: token ids and counts look alike."""
    if not is_reference(model):
        return None
    from dtfl_flower.learning.examples import as_ids, takes_ids
    from dtfl_flower.learning.models import build_model

    built = build_model(model, input_shape, num_classes, seed=0)
    return partial(as_ids, built, source=source) if takes_ids(built, input_shape) else None


def shared_dataset(config: Config) -> Dataset:
    """Load the data once per process, and again if its files or the user's code have changed."""
    path = Path(config.data_dir or config.dataset)
    files = [path, *visible_files(path)] if path.is_dir() and not config.data_dir else [path]
    named = {"dataset": config.dataset, "model": config.model}
    code = [load_callable(key, name) for key, name in named.items() if is_reference(name)]
    versions = (*code, *(file.stat().st_mtime_ns for file in files if file.exists()))
    model = config.model if is_reference(config.model) else ""
    return _dataset(DataSettings.part_of(config), model, versions)


@lru_cache(maxsize=1)
def _dataset(settings: DataSettings, model: str, versions: object) -> Dataset:
    if not is_reference(settings.dataset):
        return load_dataset(settings, model)
    called = _called(settings, load_callable("dataset", settings.dataset))
    return load_dataset(settings, model, {name: np.copy(values) for name, values in called.items()})


@lru_cache(maxsize=1)
def _called(settings: DataSettings, loader: object) -> Arrays:
    """Another model may need its inputs prepared afresh, but a loader can be slow: call it once."""
    return read_source(settings)


def _numbered_clients(arrays: Arrays, source: str) -> tuple[list[Any], Ints]:
    clients, count = arrays.get(CLIENTS, np.zeros(0)), len(arrays["y_train"])
    if clients.shape not in ((count,), (count, 1)):
        raise InputError(
            f"client-column: {source} must name a client for each of its {count:,} training "
            f"examples, but names {clients.size:,}"
        )
    names, codes = np.unique(checked_labels(clients, f"{source}: client"), return_inverse=True)
    return names.tolist(), codes.astype(np.int64)
