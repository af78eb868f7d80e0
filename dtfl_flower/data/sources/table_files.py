"""Reads a CSV or Parquet table: one example in each row."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dtfl_flower.config.learning import PARQUET_SUFFIXES, DataSettings, Kind
from dtfl_flower.config.task_kinds import kind_of
from dtfl_flower.data.preprocessing import is_labelled, require_room
from dtfl_flower.data.sources.columns import (
    CLIENTS,
    LABEL,
    LABEL_COLUMNS,
    NOTES,
    NUMBERED,
    Examples,
    roles_of,
)
from dtfl_flower.data.table import LARGEST, Cells, NumberCells, Table, TextCells
from dtfl_flower.data.targets import FEW_CLASSES, are_measurements
from dtfl_flower.data.text import TEXT_TITLES
from simulation.tables.errors import DataError
from simulation.tables.file import DELIMITERS, Column, column_name, read_every_column
from simulation.tables.values import MISSING, NUMBER, decimal_mark, read_numbers
from twins.base.errors import InputError

MAX_TABLE_BYTES = 2**30
MAX_COLUMNS = 10_000
UNNAMED = [word for word in MISSING if word != "none"]
"""`None` may well be a class."""
NOT_A_CLASS = 'is not a class: a whole number or text. For measurements, set task = "regression"'


def read_labelled(path: Path, settings: DataSettings, always_header: bool = False) -> Examples:
    label, client = map(column_name, (settings.label_column, settings.client_column))
    parts, kind = list(map(column_name, settings.label_column.split(","))), kind_of(settings)
    titles = [*dict.fromkeys([label, parts[0]])] if label else LABEL_COLUMNS
    if kind == "next-token":
        titles = [*filter(None, (column_name(settings.text_column), client)), *TEXT_TITLES]
    table, untitled = read_table(path, titles, always_header)
    names = list(table.columns)
    label = label if label in names else ",".join(parts)
    is_unnamed = parts[0] not in names or settings.label_column.startswith("-")
    if table.is_numbered and is_unnamed and kind != "next-token":
        cause = (
            f"has no header, so its columns are numbered from 0 to {names[-1]}; "
            "set label-column to the label's number"
        )
        raise DataError(f"{path}: {cause}", f"it {cause}")
    spelt = {"label_column": label, "client_column": client}
    try:
        roles = roles_of(names, settings.model_copy(update=spelt), str(path))
    except DataError as error:  # What passed for a header may be a row of data.
        wanted = " and ".join(filter(None, (label or "label", client)))
        raise DataError(
            str(error), f"it lacks the column {wanted}, or has two for the label"
        ) from None
    if not roles.inputs:
        raise InputError(f"{path}: has no columns of inputs beside {', '.join(names)}")
    kind = "regression" if roles.labels[1:] else kind
    examples: Examples = {
        "x_train": table.only(roles.inputs),
        "y_train": roles.joined(
            [_labels(table.columns[n], kind) for n in roles.labels], len(table)
        ),
        LABEL: roles.label,
        NUMBERED: len(names) * table.is_numbered,
        NOTES: [*filter(None, [roles.note(names, untitled)])],
    }
    if roles.client:
        examples[CLIENTS] = _clients(table.columns[roles.client], examples["y_train"])
    return examples


def read_table(
    path: Path, one_of: Sequence[str], always_header: bool = False, used: Collection[str] = ()
) -> tuple[Table, int]:
    """Return the titled columns, and how many have no title. A header may name `one_of`.

    If only some columns are `used`, the others' numbers need not be clear.
    """
    if path.is_file() and path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: is larger than {MAX_TABLE_BYTES >> 30} GiB; save it as .npz")
    if path.name.lower().endswith(PARQUET_SUFFIXES):
        return _read_parquet(path, used), 0
    found = read_every_column(path, one_of, MAX_COLUMNS, always_header)
    columns, titles = list(found.columns.values()), {column_name(t): t for t in found.titles}
    mark = decimal_mark(columns, found.delimiter, used=used if found.titles else ())
    cells = (TextCells(titles.get(each.name, each.name), each, mark) for each in columns)
    return Table.of(cells, len(columns[0].codes), str(path)), found.titles.count("")


def needs_hub_reader(path: Path) -> bool:
    """Say whether this is a Parquet file of Hugging Face's, with images or token ids."""
    from pyarrow import parquet

    with suppress(OSError, pa.ArrowException):
        fields = parquet.read_schema(path) if path.name.lower().endswith(PARQUET_SUFFIXES) else ()
        return any(pa.types.is_struct(each.type) or each.name == "input_ids" for each in fields)
    return False


def _read_parquet(path: Path, used: Collection[str]) -> Table:
    """A column of lists of one length, such as an embedding, becomes that many columns."""
    from pyarrow import dataset

    try:  # Spark and pandas also write a folder of parts under such a name.
        files = dataset.dataset(path, partitioning="hive" if path.is_dir() else None)
        require_room(files.count_rows() * len(files.schema), str(path))
        found = files.to_table()
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{path}: not a readable Parquet file ({error})") from error
    if not found.num_rows:
        raise DataError(f"{path}: has no rows")
    names, columns = [], []
    for name, column in zip(found.column_names, found.columns, strict=True):
        parts = _spread(column, f"{path}, column {name}")
        names += [name] if len(parts) == 1 else [f"{name}_{n}" for n in range(len(parts))]
        columns += parts
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{path}: has more than {MAX_COLUMNS:,} columns; save it as .npz")
    return Table.from_frame(pa.table(columns, names).to_pandas(), str(path), used)


def _spread(column: Any, source: str) -> list[Any]:
    if not pa.types.is_nested(column.type):
        return [column]
    from pyarrow import compute

    is_flat_list = hasattr(column.type, "value_type") and not pa.types.is_nested(
        column.type.value_type
    )
    lengths = compute.list_value_length(column).unique().to_pylist() if is_flat_list else []
    if len(lengths) != 1 or not lengths[0]:
        raise DataError(f"{source}: holds neither single values nor lists of one length")
    return [compute.list_element(column, position) for position in range(lengths[0])]


def _labels(cells: Cells, kind: Kind) -> NDArray[Any]:
    """A missing label is NaN or empty."""
    if isinstance(cells, NumberCells):
        return cells.numbers
    column = cells.column
    if kind == "regression" or (kind == "auto" and _holds_measurements(cells)):
        return cells.numbers
    labels, named = _names(column), ~column.texts.str.lower().isin(UNNAMED)
    if column.texts[named].str.fullmatch(NUMBER).all():
        labels = read_numbers(column, cells.mark, -LARGEST, LARGEST)
        first_cells = np.unique(column.codes, return_index=True)[1]
        column.reject(labels[first_cells] % 1 > 0, NOT_A_CLASS)
    _, first_cells, counts = np.unique(labels, return_index=True, return_counts=True)
    if lone := [cell for cell in first_cells[counts == 1] if named[column.codes[cell]]]:
        logging.getLogger("dtfl").warning(
            "%s, row %d: no other row has the label %r; is it mistyped, a total or cut short?",
            column.path,
            column.rows[lone[0]],
            column.texts[column.codes[lone[0]]],
        )
    return labels


def _holds_measurements(cells: TextCells) -> bool:
    """Also if a few are words or all have a unit, which reading them will then point out."""
    column = cells.column
    is_plain = column.texts.str.fullmatch(NUMBER).to_numpy(bool)
    if cells.is_text or cells.is_flag:
        return False
    if not is_plain.any():
        return len(column.texts) > max(FEW_CLASSES, len(column.codes) / 3)
    plain = replace(column, texts=column.texts.where(is_plain, ""))
    return are_measurements(read_numbers(plain, cells.mark, -LARGEST, LARGEST), column.name)


def _clients(cells: Cells, labels: NDArray[Any]) -> NDArray[Any]:
    if isinstance(cells, NumberCells):
        return cells.numbers
    # A name may be wrapped, but one that has swallowed rows after a stray quote holds delimiters.
    texts = cells.column.texts
    unwrapped = texts.str.replace(r"\s*\n\s*", " ", regex=True)
    column = replace(
        cells.column, texts=texts.where(texts.str.contains(f"[{DELIMITERS}]"), unwrapped)
    )
    names = _names(column)
    if len(rows := column.rows[(names == "") & is_labelled(labels)]):
        cause = f"row {rows[0]}, column {column.name} is missing, but every example needs a client"
        raise DataError(f"{column.path}, {cause}", cause)
    return names


def _names(column: Column) -> NDArray[Any]:
    texts = column.texts.str.normalize("NFKC")  # One accent or letter has several encodings.
    texts = texts.mask(texts.str.lower().isin(UNNAMED), "")
    column.reject(texts.str.contains(r"[\x00-\x1f]"), "holds a line break or control code")
    # Single letters may well be classes in both cases.
    alike = texts.str.lower().str.rstrip(".")
    column.reject(
        alike.duplicated() & ~texts.duplicated() & (texts.str.len() > 1),
        "differs only in letter case or a full stop from an earlier row; spell them alike",
    )
    return np.array(texts.tolist())[column.codes]
