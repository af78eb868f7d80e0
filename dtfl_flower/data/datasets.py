"""Loads the data set that the settings name, in the form that the model takes."""

import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings, Kind, TaskSettings
from dtfl_flower.config.references import is_reference, load_callable
from dtfl_flower.config.schema import Config
from dtfl_flower.config.task_kinds import kind_of, reads_text
from dtfl_flower.data.agreement import agree
from dtfl_flower.data.counting import examples_census
from dtfl_flower.data.input_columns import chosen_inputs
from dtfl_flower.data.model_inputs import prepared_pairs
from dtfl_flower.data.notes import schema_notes
from dtfl_flower.data.preprocessing import (
    Inputs,
    checked_inputs,
    checked_labels,
    encode_labels,
    hold_out,
    white_level,
    without_unlabelled,
)
from dtfl_flower.data.schema import Schema, as_label
from dtfl_flower.data.sources.columns import (
    CLIENTS,
    HELD_OUT_CLIENTS,
    NOTES,
    Examples,
)
from dtfl_flower.data.sources.reading import read_source
from dtfl_flower.data.stored_task import RULES, rules_of
from dtfl_flower.data.targets import kind_in, with_checked_labels
from dtfl_flower.data.text import texts_of
from simulation.tables.errors import DataError
from twins.base.arrays import Ints
from twins.base.errors import InputError
from twins.base.folders import visible_files

HELD_OUT_EVERY = 5


@dataclass(frozen=True)
class Owners:
    """The clients that the data names, in sorted order, and each training example's client."""

    names: list[Any]
    codes: Ints
    test_codes: Ints | None = None
    """Each test example's client or else -1, if the test set was held out of the clients' own."""


@dataclass(frozen=True)
class Dataset:
    """Images [example, channel, height, width], tables [example, feature] or sequences
    [example, time, feature]. Labels are classes from 0, scaled targets [example, target], or the
    next tokens [example, position]."""

    x_train: Inputs
    y_train: NDArray[Any]
    x_test: Inputs
    y_test: NDArray[Any]
    schema: Schema
    owners: Owners | None = None
    notes: list[str] = field(default_factory=list)
    """What was decided for the user, which a run prints."""
    fingerprint: str = ""
    """Of the unscaled examples, their classes and their columns."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.schema.input_shape

    @property
    def classes(self) -> list[Any]:
        """The source's label for each class number."""
        return self.schema.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)


def load_dataset(
    settings: DataSettings, model: str = "", read: Examples | None = None, rules: int = RULES
) -> Dataset:
    """Read, check and scale a data set. Only the training set decides the scale."""
    source = f"dataset {settings.dataset!r}"
    if rules < 3:
        settings = settings.model_copy(update={"task": "classification"})
    found, kept = chosen_inputs(read or read_source(settings, rules == 1), settings, model, rules)
    found, kind, notes, unlabelled = _split(found, settings, source)
    classes: list[Any] = []
    if kind == "classification":
        *labels, classes = encode_labels(found["y_train"], found["y_test"], source)
        found |= {"y_train": labels[0], "y_test": labels[1]}
    train, test = found["x_train"], found["x_test"]
    if isinstance(train, np.ndarray):
        if train.shape[1:] != test.shape[1:]:
            raise InputError(
                f"{source}: examples have shape {train.shape[1:]} in x_train "
                f"but {test.shape[1:]} in x_test"
            )
        found["x_train"] = checked_inputs(train, f"{source}: x_train")
    sequences = train.ndim == 3 and is_reference(model)
    census = examples_census(
        found, kind, list(map(as_label, classes)), settings, model, kept, sequences
    )
    census = census.model_copy(update={"unlabelled": unlabelled})
    schema = agree(
        {source: census}, TaskSettings(**dict(DataSettings.part_of(settings))), model, source
    )
    columns = [train.columns[name].name for name in schema.columns]
    if schema.text:
        unscaled = [
            np.frombuffer(ascii(texts_of(each)).encode(), np.uint8) for each in (train, test)
        ]
    else:
        schema, (train, test) = _settled(schema, train, test, settings.standardise, rules, source)
        unscaled = [train, test]
    x_train, y_train, rows = prepared_pairs(
        train, found["y_train"], schema, model, f"{source}: x_train"
    )
    x_test, y_test, test_rows = prepared_pairs(
        test, found["y_test"], schema, model, f"{source}: x_test"
    )
    if not len(y_test):
        raise InputError(f"{source}: all of the text that is held out is empty")
    named = settings.client_column or CLIENTS in found
    owners = _owners(found, rows, test_rows, source) if named else None
    # Scaled inputs would hide a change of units.
    checksum = zlib.crc32(ascii((classes, columns, x_train.shape)).encode())
    for values in (unscaled[0], found["y_train"], unscaled[1], found["y_test"]):
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    notes += schema_notes(schema, [census], chosen=kind_of(settings) == "auto")
    return Dataset(x_train, y_train, x_test, y_test, schema, owners, notes, f"{checksum:08x}")


def _settled(
    schema: Schema, train: Any, test: Any, standardise: bool, rules: int, source: str
) -> tuple[Schema, tuple[Inputs, Inputs]]:
    """Return the schema with what only the values can tell, and those as unscaled arrays."""
    if rules == 1:
        schema = schema.model_copy(update={"pixel_max": 0})
    if not isinstance(train, np.ndarray):
        train = schema.encoded(train, f"{source}: x_train")
        test = schema.encoded(test, f"{source}: x_test")
    if not (standardise or schema.ids):
        white = 1.0 if rules == 1 and train.dtype.kind == "f" else white_level(train)
        schema = schema.model_copy(update={"white": white})
    if all(np.array_equal(example, train[0], equal_nan=True) for example in train):
        raise InputError(f"{source}: every training example has the same inputs; check the files")
    return schema, (train, test)


def labelled(found: Examples, source: str) -> tuple[Examples, int]:
    """Return the examples that have a label, and how many have none."""
    for split in ("train", "test") if "x_test" in found else ("train",):
        inputs, labels = found[f"x_{split}"], found[f"y_{split}"]
        if 0 in (inputs.ndim, labels.ndim) or len(inputs) != len(labels):
            raise DataError(
                f"{source}: x_{split} has shape {inputs.shape} and y_{split} {labels.shape}; "
                "they need the same number of examples"
            )
    return without_unlabelled(found)


def _split(
    found: Examples, settings: DataSettings, source: str
) -> tuple[Examples, Kind, list[str], int]:
    count, notes = len(np.atleast_1d(found["y_train"])), list(map(str, found.get(NOTES, ())))
    if (clients := found.get(CLIENTS)) is not None and clients.shape not in ((count,), (count, 1)):
        raise InputError(
            f"client-column: {source} must name a client for each of its {count:,} training "
            f"examples, but names {clients.size:,}"
        )
    has_test_set = np.size(found.get("y_test", ()))
    found, unlabelled = labelled(found, source)
    found = with_checked_labels(found, kind := kind_in(found, settings), f"{source}: ")
    if "x_test" not in found or (has_test_set and not len(found["y_test"])):
        if len(found["y_train"]) < HELD_OUT_EVERY:
            raise InputError(
                f"{source}: needs {HELD_OUT_EVERY} examples with a label, to test on one"
            )
        found = hold_out(found, HELD_OUT_EVERY)
        count = len(found["y_test"])
        notes.append(f"The data has no test set, so a fifth ({count:,} examples) is held out.")
    if not (found["x_train"].size and found["x_test"].size):
        raise InputError(f"{source}: x_train and x_test each need at least one example")
    return found, kind, notes, unlabelled


def _owners(found: Examples, rows: Ints, test_rows: Ints, source: str) -> Owners:
    if CLIENTS not in found:
        raise InputError(f"client-column: {source} names no clients")
    clients = checked_labels(found[CLIENTS], f"{source}: client")
    names, codes = np.unique(clients, return_inverse=True)
    test_codes = None
    if (held := found.get(HELD_OUT_CLIENTS)) is not None:  # Some may have no training example.
        places = np.searchsorted(names, held := held.reshape(-1)).clip(max=len(names) - 1)
        test_codes = np.where(names[places] == held, places, -1)[test_rows]
    return Owners(names.tolist(), codes.astype(np.int64)[rows], test_codes)


def shared_dataset(config: Config) -> Dataset:
    """Load the data once per process, and again if its files or the user's code have changed."""
    path = Path(config.data_dir or config.dataset)
    files = [path, *visible_files(path)] if path.is_dir() and not config.data_dir else [path]
    named = {"dataset": config.dataset, "model": config.model, "task": config.task}
    code = [load_callable(key, name) for key, name in named.items() if is_reference(name)]
    versions = (*code, *(file.stat().st_mtime_ns for file in files if file.exists()))
    model = config.model if is_reference(config.model) or reads_text(config, config.model) else ""
    return _dataset(DataSettings.part_of(config), model, rules_of(config), versions)


@lru_cache(maxsize=1)
def _dataset(settings: DataSettings, model: str, rules: int, versions: object) -> Dataset:
    if not is_reference(settings.dataset):
        return load_dataset(settings, model, rules=rules)
    called = _called(settings, load_callable("dataset", settings.dataset))
    return load_dataset(settings, model, called, rules)


@lru_cache(maxsize=1)
def _called(settings: DataSettings, loader: object) -> Examples:
    """Another model may need its inputs prepared afresh, but a loader can be slow: call it once."""
    return read_source(settings)
