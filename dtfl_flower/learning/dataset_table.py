"""Reads a CSV table: one example in each row."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.learning.dataset_columns import CLIENTS, COLUMNS, LABEL_COLUMNS, NOTES, roles_of
from dtfl_flower.learning.settings import DataSettings
from simulation.table_file import Column, column_name, read_every_column
from simulation.table_values import (
    FLAG_WORDS,
    MISSING,
    NUMBER,
    decimal_mark,
    read_flags,
    read_numbers,
)
from twins.errors import InputError
from twins.state import Floats
from twins.storage import Arrays

MAX_TABLE_BYTES = 2**30
MAX_COLUMNS = 10_000
LARGEST = float(np.finfo(np.float32).max)


def read_csv(path: Path, settings: DataSettings) -> Arrays:
    if path.is_file() and path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: is larger than {MAX_TABLE_BYTES >> 30} GiB; save it as .npz")
    label, client = map(column_name, (settings.label_column, settings.client_column))
    table = read_every_column(
        path, [label] if label else LABEL_COLUMNS, "label-column", MAX_COLUMNS
    )
    names = list(table.columns)
    roles = roles_of(names, DataSettings(label_column=label, client_column=client), str(path))
    if not roles.inputs:
        raise InputError(f"{path}: has no columns of inputs beside {', '.join(names)}")
    inputs, labels = [table.columns[name] for name in roles.inputs], table.columns[roles.label]
    mark = decimal_mark([*inputs, labels], table.delimiter)
    arrays = {
        "x_train": np.column_stack([_feature(column, mark) for column in inputs]),
        "y_train": _labels(labels, mark),
        COLUMNS: np.array(roles.inputs),
        NOTES: np.array([roles.note(names, table.untitled)]),
    }
    if roles.client:
        arrays[CLIENTS] = _names(table.columns[roles.client])
    return arrays


def _feature(column: Column, mark: str) -> Floats:
    texts = column.texts.str.lower()
    column.reject(texts.isin(MISSING), "is missing; fill it in, or remove the row")
    if texts.isin(FLAG_WORDS).any():
        return read_flags(column, mark)
    if not (numbers := texts.str.contains("[0-9]")).any():
        column.reject(~numbers, "is text; remove the column, encode it, or set it as client-column")
    return read_numbers(column, mark, -LARGEST, LARGEST)


def _labels(column: Column, mark: str) -> NDArray[Any]:
    labels = _names(column)
    if column.texts.str.fullmatch(NUMBER).all():
        labels = read_numbers(column, mark, -LARGEST, LARGEST)
        first_cells = np.unique(column.codes, return_index=True)[1]
        column.reject(labels[first_cells] % 1 != 0, "is not a class: a whole number or text")
    _, first_cells, counts = np.unique(labels, return_index=True, return_counts=True)
    if len(lone := first_cells[counts == 1]):
        logging.getLogger("dtfl").warning(
            "%s, row %d: no other row has the label %r; is it mistyped, a total or cut short?",
            column.path,
            column.rows[lone[0]],
            column.texts[column.codes[lone[0]]],
        )
    return labels


def _names(column: Column) -> NDArray[Any]:
    texts = column.texts.str.normalize("NFKC")  # One accent or letter has several encodings.
    lower = texts.str.lower()
    column.reject(lower.isin(MISSING) & (lower != "none"), "is missing, but every row needs one")
    column.reject(texts.str.contains(r"[\x00-\x1f]"), "holds a line break or control code")
    # Single letters may well be classes in both cases.
    column.reject(
        lower.str.rstrip(".").duplicated() & ~texts.duplicated() & (texts.str.len() > 1),
        "differs only in letter case or a full stop from an earlier row; spell them alike",
    )
    return np.array(texts.tolist())[column.codes]
