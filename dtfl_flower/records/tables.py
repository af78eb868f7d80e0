"""CSV files that grow by rows, and in which text stays text in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from twins.base.storage import writing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def as_text(value: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run. `from_text` undoes it."""
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value


def from_text(value: str) -> str:
    return value.removeprefix("'")


def table_bytes(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            (f"{value:.10g}" if value == value else "")
            if isinstance(value, float)
            else (as_text(value) if isinstance(value, str) else value)
            for value in row
        ]
        for row in rows
    )
    return text.getvalue().encode()


def append_bytes(path: Path, content: bytes) -> None:
    """Add all of it or, on a full disk, none: half a row could pass for a whole one."""
    rest = memoryview(content)
    with writing(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise
