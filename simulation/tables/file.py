"""Splits a CSV file, as people and spreadsheets save it, into named columns of text."""

import csv
import difflib
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from simulation.tables.cells import read_text, split_cells, split_line
from simulation.tables.errors import DataError
from simulation.tables.header import FirstRow, first_row
from twins.base.arrays import Ints
from twins.base.errors import InputError

HEADER_WITHIN_ROWS = 100
DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Column:
    """A column's cells. Traces repeat themselves, so each distinct text is parsed only once."""

    path: Path
    name: str
    texts: pd.Series
    """The distinct texts, without surrounding space, in order of first appearance.
    A column that was read as `measured` has a text for every cell instead."""
    codes: Ints
    """Each cell's position in `texts`."""
    rows: Ints
    """Each cell's row in the file, counted from 1 as a spreadsheet does."""

    def reject(self, wrong: ArrayLike, reason: str) -> None:
        """Raise for the first cell whose text is marked as `wrong`, if there is one."""
        wrong = np.asarray(wrong, bool)
        if wrong.any() and len(cells := np.flatnonzero(wrong[self.codes])):
            text = self.texts[self.codes[cells[0]]][:80]
            place = f"row {self.rows[cells[0]]}, column {self.name}"
            raise DataError(f"{self.path}, {place}: {text!r} {reason}", f"{place} {reason}")


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]
    delimiter: str
    titles: list[str]
    """As the header spells them; none if there is no header."""


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str],
    *,
    measured: Collection[str] = (),
    keys: Mapping[str, str] | None = None,
) -> Table:
    """Return the `required` columns and those of the `optional` ones that the file has.

    `measured` columns seldom repeat a text, so no time is spent on looking for repeats. `keys` are
    the config keys that choose each column, for messages. Any other column comes under its own
    title, as a measured one.
    """
    with _readable(path):
        text = read_text(path)
        start, header_row, delimiter, header = _find_header(path, text, required, keys or {})
        positions = _locate_columns(path, header, [*required, *optional], keys or {})
        cells, rows = split_cells(path, text, start, header_row, delimiter, len(header))
    del text
    others = {
        title: at for at, title in enumerate(header) if title and at not in positions.values()
    }
    return _table(path, header, delimiter, positions | others, cells, rows, {*measured, *others})


def read_every_column(
    path: Path, one_of: Sequence[str], most_columns: int, always_header: bool = False
) -> Table:
    """Return all titled columns. A row that names `one_of` is the header, wherever it stands.

    Without a header, the columns are numbered from 0.
    """
    with _readable(path):
        text = read_text(path)
        top = _top_row(path, text, one_of, always_header)
        if len(top.cells) > most_columns:
            raise InputError(f"{path}: has more than {most_columns:,} columns; save it as .npz")
        header = top.cells if top.is_header else list(map(str, range(len(top.cells))))
        positions = _locate_columns(path, header, list(filter(None, map(column_name, header))), {})
        cells, rows = split_cells(path, text, top.offset, top.number, top.delimiter, len(header))
    del text
    return _table(path, header, top.delimiter, positions, cells, rows, (), top.is_header)


def _top_row(path: Path, text: bytearray, one_of: Sequence[str], always_header: bool) -> FirstRow:
    # Any row may hold a number, so such a title says nothing of where the header is.
    for title in (name for name in one_of if always_header or not name.isdecimal()):
        with suppress(InputError):
            return FirstRow(*_find_header(path, text, [title], {}), is_header=True)
    if (top := first_row(text)) is None:
        cause = "has no rows of equal length" if text.strip() else "the file is empty"
        raise DataError(f"{path}: {cause}", cause)
    years = (name for name in one_of if name.isdecimal() and int(name) >= len(top.cells))
    return top._replace(is_header=top.is_header or any(name in top.cells for name in years))


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV in UTF-8 ({error})") from error
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: not a readable CSV file ({cause})") from error


def _table(
    path: Path,
    header: list[str],
    delimiter: str,
    positions: Mapping[str, int],
    cells: list[pa.ChunkedArray],
    rows: Ints,
    measured: Collection[str],
    has_header: bool = True,
) -> Table:
    fields = [_trimmed(cells.pop(0)) for _ in header]
    is_data = np.any([np.asarray(field != "") for field in fields], axis=0)
    if has_header:  # Files joined end to end repeat it.
        is_data &= ~np.all([np.asarray(fields[p] == header[p]) for p in positions.values()], axis=0)
        is_data[0] = False
    if not is_data.any():
        raise InputError(f"{path}: has no rows below its header")
    # A slice copies nothing, and will do for a file with no gaps.
    kept = slice(int(has_header), None) if is_data[1:].all() else is_data
    columns, rows = {}, rows[kept]
    each_cell = np.arange(len(rows))
    for name, position in positions.items():
        texts = fields[position].array[kept]
        codes, texts = (each_cell, texts) if name in measured else texts.factorize()
        columns[name] = Column(path, name, pd.Series(texts), codes, rows)
    return Table(columns, delimiter, header if has_header else [])


def column_name(title: str) -> str:
    """Return `time_s` for `Time (s)`, and so on. A title such as `$` stays as it is."""
    name = re.sub(r"[\W_]+", "_", title.lower().replace("%", " percent")).strip("_")
    return name or title.strip()


def _find_header(
    path: Path, text: bytearray, required: Sequence[str], keys: Mapping[str, str]
) -> tuple[int, int, str, list[str]]:
    """Return the offset, row, delimiter and titles of the line that names the required columns."""
    nearest, absent = "", list(required)
    for row, match in enumerate(islice(re.finditer(rb".*\n", text), HEADER_WITHIN_ROWS), start=1):
        line = match[0].decode()
        nearest = nearest or line.strip()
        for delimiter in DELIMITERS:
            titles = split_line(line, delimiter)
            names = set(map(column_name, titles))
            lacking = [name for name in required if column_name(name) not in names]
            if titles and not lacking:
                while not titles[-1].strip():
                    titles.pop()
                return match.start(), row, delimiter, [title.strip() for title in titles]
            if len(lacking) < len(absent):
                nearest, absent = line.strip(), lacking
    if not nearest:
        raise InputError(f"{path}: the file is empty")
    advice = " and ".join(keys[name] for name in absent if name in keys)
    need = f"needs a header with the columns {' and '.join(required)}"
    remedy = f"; set {advice} to the file's own titles" if advice else ""
    raise DataError(
        f"{path}: {need}, but {nearest[:200]!r} lacks {' and '.join(absent)}{remedy}",
        f"it {need}{remedy}",
    )


def _locate_columns(
    path: Path, header: list[str], known: Sequence[str], keys: Mapping[str, str]
) -> dict[str, int]:
    names, wanted = [column_name(title) for title in header], {column_name(k): k for k in known}
    absent = [name for name in wanted if name not in names]
    for title, name in zip(header, names, strict=True):
        if name in wanted and names.count(name) > 1:
            raise InputError(f"{path}: the column {name} appears more than once")
        if name and name not in wanted:
            bare = re.sub("_(percent|pct)$", "", name)
            if close := difflib.get_close_matches(bare, absent, n=1, cutoff=0.8):
                key = keys.get(wanted[close[0]])
                raise InputError(
                    f"{path}: unknown column {title!r}; did you mean {close[0]}, in that unit?"
                    + (f' To use it, set {key} = "{title}"' if key else "")
                )
    return {each: names.index(name) for each in known if (name := column_name(each)) in names}


def _trimmed(cells: pa.ChunkedArray) -> pd.Series:
    texts = pd.Series(pd.array(cells, dtype="string[pyarrow]"))
    # Arrow takes a quote that follows a space for part of the text.
    if texts[:HEADER_WITHIN_ROWS].str.match(' +"').any():
        texts = texts.str.replace(r'^ +"(.*)" *$', r"\1", regex=True)
    return texts.str.strip()
