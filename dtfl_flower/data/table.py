"""A table's inputs as its source gives them: named columns of numbers or text, with gaps."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from simulation.tables.errors import DataError
from simulation.tables.file import Column, column_name
from simulation.tables.values import (
    FLAG_WORDS,
    MISSING,
    NUMBER,
    decimal_mark,
    read_flags,
    read_numbers,
)
from twins.base.arrays import Bools, Ints

LARGEST = float(np.finfo(np.float32).max)
FEW_VALUES = 12
DRESSED_NUMBER = (
    "[<>~$£€(+\N{MINUS SIGN}-]* ?[0-9]+([,.' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}][0-9]{3})*"
    "([.,][0-9]*)? ?[%$£€°)a-zA-Z-]{0,3}"
)
"""A measurement with a unit or thousands separators, which must not pass for a category."""


class NumberCells:
    """A column that its source has typed as numbers."""

    is_text = is_flag = False

    def __init__(self, title: str, values: NDArray[Any], source: str) -> None:
        self.name = self.title = title
        self._values, self._source = values, source

    @cached_property
    def numbers(self) -> NDArray[Any]:
        """NaN where a cell is missing."""
        if len(wrong := np.flatnonzero(np.abs(self._values.astype(float)) > LARGEST)):
            cause = f"row {wrong[0]}, column {self.name} is infinite or too large"
            raise DataError(f"{self._source}, {cause}", cause)
        return self._values

    @cached_property
    def texts(self) -> tuple[list[str], Ints]:
        """The distinct cells, and each row's position among them."""
        values, codes = np.unique(self._values, return_inverse=True)
        return ["" if v != v else str(v).removesuffix(".0") for v in values.tolist()], codes

    @property
    def spellings(self) -> tuple[list[str], Ints]:
        return self.texts


class TextCells:
    """A column of text, which may spell numbers."""

    def __init__(self, title: str, column: Column, mark: str) -> None:
        self.name, self.title, self.column, self.mark = column.name, title, column, mark

    @cached_property
    def _present(self) -> "pd.Series[str]":
        lower = self.column.texts.str.lower()
        return lower[~lower.isin(MISSING)]

    @cached_property
    def is_flag(self) -> bool:
        few = len(self.column.texts) <= FEW_VALUES + len(MISSING)
        return few and bool(self._present.isin(FLAG_WORDS).any())

    @cached_property
    def numbers(self) -> NDArray[Any]:
        if self.is_flag:
            return read_flags(self.column, self.mark)
        return read_numbers(self.column, self.mark, -LARGEST, LARGEST)

    @cached_property
    def is_text(self) -> bool:
        """A few words among many measurements are slips, but `0`, `1`, `2`, `3+` are categories."""
        try:
            _ = self.numbers
        except DataError:
            texts = self._present
            plain = texts.str.fullmatch(NUMBER)
            measurements = (plain | texts.str.fullmatch(DRESSED_NUMBER)).sum()
            repeats = 2 * len(texts) <= len(self.column.codes)
            few = measurements <= FEW_VALUES and (repeats or not plain.any())
            return bool(few or len(texts) - measurements > FEW_VALUES)
        return False

    @cached_property
    def texts(self) -> tuple[list[str], Ints]:
        texts = self.column.texts
        return texts.mask(texts.str.lower().isin(MISSING), "").tolist(), self.column.codes

    @property
    def spellings(self) -> tuple[list[str], Ints]:
        """As `texts`, but a cell such as `None` or `?` stands for itself."""
        return self.column.texts.tolist(), self.column.codes


Cells = NumberCells | TextCells


@dataclass(frozen=True)
class Table:
    """Some rows of a source's columns. A column is parsed only once something asks for it."""

    columns: dict[str, Cells]
    """By the name under which columns of different files match."""
    rows: Ints
    source: str

    ndim = 2

    @classmethod
    def of(cls, cells: Iterable[Cells], length: int, source: str) -> Self:
        named = [(column_name(each.title), each) for each in cells]
        uses = Counter(name for name, _ in named)
        columns = {name if uses[name] == 1 else each.title: each for name, each in named}
        if len(columns) < len(named):
            raise DataError(f"{source}: the column {uses.most_common(1)[0][0]} appears twice")
        return cls(columns, np.arange(length), source)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, source: str, used: Collection[str] = ()) -> Self:
        titles = list(map(str, frame.columns))
        parts = [_typed(frame.iloc[:, n], title, source) for n, title in enumerate(titles)]
        texts = [part for part in parts if isinstance(part, Column)]
        mark = decimal_mark(texts, ",", used=used) if texts else "."
        cells = (TextCells(p.name, p, mark) if isinstance(p, Column) else p for p in parts)
        return cls.of(cells, len(frame), source)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def is_numbered(self) -> bool:
        return list(self.columns) == list(map(str, range(len(self.columns))))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, kept: Bools) -> Self:
        return replace(self, rows=self.rows[kept])

    def only(self, names: Sequence[str]) -> Self:
        return replace(self, columns={name: self.columns[name] for name in names})

    def renamed(self, names: Sequence[str]) -> Self:
        return replace(self, columns=dict(zip(names, self.columns.values(), strict=True)))

    def numbers(self, name: str) -> NDArray[Any]:
        return self.columns[name].numbers[self.rows]

    def categories(self, name: str) -> tuple[list[str], Ints]:
        """Return the column's values, spelt alike and "" if missing, and each row's position."""
        texts, codes = self.columns[name].texts
        plain = pd.Series(texts, dtype="string").str.normalize("NFKC").str.casefold()
        # A column of codes is saved as `1.0` once it has a gap.
        plain = plain.str.replace(r"^(-?[0-9]+)[.,]0$", r"\1", regex=True)
        merged, words = plain.str.replace(r"\s+", " ", regex=True).factorize()
        return list(map(str, words)), merged[codes[self.rows]]


def _typed(values: "pd.Series[Any]", title: str, source: str) -> NumberCells | Column:
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        return NumberCells(title, values.to_numpy(), source)
    if values.dtype.kind in "iuf":
        return NumberCells(title, values.to_numpy(float, na_value=np.nan), source)
    texts = values.astype(object).mask(values.isna(), "").map(str).astype("string[pyarrow]")
    codes, distinct = texts.str.strip().factorize()
    return Column(Path(source), title, pd.Series(distinct), codes, np.arange(len(codes)))
