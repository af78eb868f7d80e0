"""A node's own examples, from the file, folder or callable that its node config names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings, Kind, TaskSettings
from dtfl_flower.config.references import is_reference
from dtfl_flower.data.census import Census, Label
from dtfl_flower.data.counting import examples_census
from dtfl_flower.data.datasets import Dataset, labelled
from dtfl_flower.data.input_columns import chosen_inputs
from dtfl_flower.data.model_inputs import declared_schema, prepared_pairs
from dtfl_flower.data.preprocessing import checked_inputs, hold_out
from dtfl_flower.data.schema import (
    Schema,
    as_label,
    class_numbers,
    declared_classes,
    label_place,
)
from dtfl_flower.data.sources.columns import LABEL, Examples
from dtfl_flower.data.sources.reading import read_source
from dtfl_flower.data.stored_task import RULES
from dtfl_flower.data.targets import FEW_CLASSES, kind_in, with_checked_labels
from simulation.tables.errors import DataError
from twins.base.errors import InputError

HELD_OUT_EVERY = 10
FEWEST_ROWS = 3
"""No category, mean or variance leaves a node that rests on fewer of its rows."""


@dataclass(frozen=True)
class _Held:
    """Without a test set of its own, a node holds out a fixed random tenth of its examples."""

    examples: Examples
    """Labels that are classes are positions in `classes`."""
    kind: Kind
    classes: list[Label]
    kept: set[str]
    unlabelled: int


def census_of(source: str, task: TaskSettings, model: str) -> Census:
    """Return what may leave the node. An error's text may too."""
    with _discreetly(source):
        return _census(_read(source, task, model, RULES), task, model)


def load_own_data(
    source: str, task: TaskSettings, schema: Schema | None = None, model: str = ""
) -> Dataset:
    """Without an agreed `schema`, go by what the `task` declares."""
    schema = schema or declared_schema(task, model)
    with _discreetly(source):
        task = task.model_copy(update={"task": schema.kind})
        held = _read(source, task, model, RULES if schema.is_agreed else 1)
        if schema.is_agreed and (cause := schema.misfit(_census(held, task, model))):
            raise DataError(cause)
        numbers, parts = class_numbers(held.classes, schema.classes), list[Any]()
        for split in ("train", "test"):
            x, y = held.examples[f"x_{split}"], held.examples[f"y_{split}"]
            y = numbers[y] if schema.classes else y
            # An empty test set has the form of the training set.
            found = prepared_pairs(x, y, schema, model, f"x_{split}")[:2] if len(x) else None
            parts += found or [each[:0] for each in parts]
    x_train, y_train, x_test, y_test = parts
    return Dataset(x_train, y_train, x_test, y_test, schema)


@contextmanager
def _discreetly(source: str) -> Iterator[None]:
    """Errors go to the server, so only the node's own log may quote a cell."""
    try:
        yield
    except InputError as error:
        logging.getLogger("dtfl").error("%s", error)
        unknown = "cannot be read; the node's log says why"
        cause = error.cause if isinstance(error, DataError) else unknown
        raise InputError(f"data {source}: {cause}") from None


def _read(source: str, task: TaskSettings, model: str, rules: int) -> _Held:
    if task.classes:
        task = task.model_copy(update={"task": "classification"})
    path = Path(source).expanduser().absolute()
    if not is_reference(source) and not path.exists():
        raise DataError("does not exist")
    name = source if is_reference(source) else str(path)
    settings = DataSettings.part_of(task).model_copy(update={"dataset": name, "data_dir": ""})
    found, kept = chosen_inputs(read_source(settings, rules == 1), settings, model, rules)
    found, unlabelled = labelled(found, "it")
    found = with_checked_labels(found, kind := kind_in(found, task))
    found, classes = _numbered(found, task) if kind == "classification" else (found, [])
    if not len(found["y_train"]):
        raise DataError("holds no labelled examples")
    every = HELD_OUT_EVERY
    if kind == "regression":  # No score of fewer measurements may leave.
        every = min(every, max(2, len(found["y_train"]) // FEWEST_ROWS))
    examples = found if "x_test" in found else hold_out(found, every)
    return _Held(examples, kind, classes, kept, unlabelled)


def _numbered(found: Examples, task: TaskSettings) -> tuple[Examples, list[Label]]:
    splits = [split for split in ("y_train", "y_test") if split in found]
    labels = [found[split] for split in splits]
    values, codes = np.unique(np.concatenate([y for y in labels if len(y)] or labels), False, True)
    classes = list(map(as_label, values.tolist()))
    if task.classes:
        classes, numbers = (declared := declared_classes(task)), class_numbers(classes, declared)
        if len(rows := np.flatnonzero((codes := numbers[codes]) < 0)):
            place = label_place(found.get(LABEL, ""))
            raise DataError(f"{place} of example {rows[0]} is not one of `classes`")
    return found | dict(zip(splits, np.split(codes, [len(labels[0])]), strict=False)), classes


def _census(held: _Held, task: TaskSettings, model: str) -> Census:
    inputs, label = held.examples["x_train"], held.examples.get(LABEL, "")
    if label and not task.classes and len(held.classes) > max(FEW_CLASSES, len(inputs) / 2):
        raise DataError(f"the column {label} has another class in most rows; set label-column")
    sequences = inputs.ndim == 3 and is_reference(model)
    if isinstance(inputs, np.ndarray):
        inputs = _as_declared(inputs, task)
    found, said = held.examples | {"x_train": inputs}, {"unlabelled": held.unlabelled}
    census = examples_census(
        found, held.kind, held.classes, task, model, held.kept, sequences, FEWEST_ROWS
    )
    return census.model_copy(update=said)


def _as_declared(inputs: NDArray[Any], task: TaskSettings) -> NDArray[Any]:
    checked = checked_inputs(inputs, "x_train")
    return inputs if inputs.shape[1:] == task.shape else checked
