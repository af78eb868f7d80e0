"""CSV files that grow by rows, and in which text stays text in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def as_text(value: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run. `from_text` undoes it."""
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value


def from_text(value: str) -> str:
    return value.removeprefix("'")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if value != value else f"{value:.10g}"
    return as_text(value) if isinstance(value, str) else value


def append_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([_cell(value) for value in row] for row in rows)
