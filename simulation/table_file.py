"""Splits a CSV file, as people and spreadsheets save it, into named columns of text."""

import csv
import difflib
import gzip
import logging
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twins.errors import InputError
from twins.state import Ints

MAX_ROWS = 10_000_000
HEADER_WITHIN_ROWS = 100
DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Column:
    """A column's cells. Traces repeat themselves, so each distinct text is parsed only once."""

    path: Path
    name: str
    texts: pd.Series
    """The distinct texts, without surrounding space, in order of first appearance."""
    codes: Ints
    """Each cell's position in `texts`."""
    rows: Ints
    """Each cell's row in the file, counted from 1 as a spreadsheet does."""

    def reject(self, wrong: ArrayLike, reason: str) -> None:
        """Raise for the first cell whose text is marked as `wrong`, if there is one."""
        cells = np.flatnonzero(np.asarray(wrong, bool)[self.codes])
        if len(cells):
            text = self.texts[self.codes[cells[0]]]
            raise InputError(
                f"{self.path}, row {self.rows[cells[0]]}, column {self.name}: {text!r} {reason}"
            )


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]
    delimiter: str


def read_table(path: Path, required: Sequence[str], optional: Sequence[str]) -> Table:
    """Return the `required` columns and those of the `optional` ones that the file has."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            header_row, delimiter, header = _find_header(path, file, required)
            positions = _locate_columns(path, header, [*required, *optional])
            cells, widths = _read_cells(path, file, header_row, delimiter)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV in UTF-8 ({error})") from error
    except (OSError, EOFError, zlib.error, csv.Error, pd.errors.ParserError) as error:
        raise InputError(f"{path}: not a readable CSV file ({error})") from error

    fields = [_distinct_texts(cells[position]) for position in cells]
    filled = np.array([np.asarray(texts != "")[codes] for codes, texts in fields])
    # Files joined end to end repeat their header.
    is_header = np.all(
        [np.asarray(fields[p][1] == header[p])[fields[p][0]] for p in positions.values()], axis=0
    )
    is_data = filled.any(0) & ~is_header
    if not is_data.any():
        raise InputError(f"{path}: has no rows below its header")
    rows = header_row + np.arange(len(cells))
    ragged = is_data & ((widths < len(header)) | filled[len(header) :].any(0))
    if ragged.any():
        raise InputError(
            f"{path}, row {rows[ragged][0]}: has {widths[ragged][0]} values, but the header names "
            f"{len(header)}; look for a line cut short, a note, or an unquoted {delimiter!r}"
        )
    columns, rows = {}, rows[is_data]
    for name, position in positions.items():
        codes, texts = fields[position]
        codes, used = pd.factorize(codes[is_data])
        columns[name] = Column(path, name, texts[used].reset_index(drop=True), codes, rows)
    return Table(columns, delimiter)


def _column_name(title: str) -> str:
    """Return `time_s` for `Time (s)`, and so on."""
    return re.sub(r"[\W_]+", "_", title.lower().replace("%", " percent")).strip("_")


def _find_header(path: Path, file: TextIO, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the row, delimiter and titles of the first line that names the required columns."""
    lines = list(islice(file, HEADER_WITHIN_ROWS))
    for row, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS:
            titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if set(required) <= set(map(_column_name, titles)):
                while not titles[-1].strip():
                    titles.pop()
                return row, delimiter, [title.strip() for title in titles]
    first = next(
        (f"starts with {line.strip()[:80]!r}" for line in lines if line.strip()), "is empty"
    )
    raise InputError(
        f"{path}: needs a header with the columns {' and '.join(required)}; the file {first}"
    )


def _locate_columns(path: Path, header: list[str], known: Sequence[str]) -> dict[str, int]:
    names = [_column_name(title) for title in header]
    absent = [name for name in known if name not in names]
    ignored = []
    for title, name in zip(header, names, strict=True):
        if name in known and names.count(name) > 1:
            raise InputError(f"{path}: the column {name} appears more than once")
        if name and name not in known:
            if close := difflib.get_close_matches(name, absent, n=1, cutoff=0.8):
                raise InputError(
                    f"{path}: unknown column {title!r}; did you mean {close[0]}, in that unit?"
                )
            ignored.append(title)
    if ignored:
        logging.getLogger("dtfl").warning("%s: ignoring columns %s", path, ", ".join(ignored))
    return {name: names.index(name) for name in known if name in names}


def _read_cells(
    path: Path, file: TextIO, header_row: int, delimiter: str
) -> tuple[pd.DataFrame, Ints]:
    """Return the rows from the header down, and how many values each really has."""

    def from_header() -> TextIO:
        file.seek(0)
        for _ in range(header_row - 1):
            file.readline()
        return file

    # pandas pads short rows without a word, which would hide a truncated file: count first.
    records = csv.reader(from_header(), delimiter=delimiter, skipinitialspace=True)
    widths = np.fromiter(map(len, islice(records, MAX_ROWS + 2)), np.int64)
    if len(widths) > MAX_ROWS + 1:
        raise InputError(f"{path}: has more than {MAX_ROWS:,} rows; keep fewer devices or times")
    if widths.max() > 2 * widths[0]:  # One such row would widen every other.
        raise InputError(
            f"{path}, row {header_row + widths.argmax()}: has {widths.max()} values, "
            f"but the header names {widths[0]}"
        )
    cells = pd.read_csv(
        from_header(),
        sep=delimiter,
        header=None,
        names=range(widths.max()),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return cells, widths


def _distinct_texts(cells: pd.Series) -> tuple[Ints, pd.Series]:
    codes, padded = pd.factorize(cells.to_numpy())
    merged, texts = pd.factorize(pd.Series(padded, dtype="string").str.strip())
    return merged[codes], pd.Series(texts)
