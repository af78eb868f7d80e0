"""Finds where a table begins when no title is known, and whether that row is a header."""

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

from simulation.tables.cells import split_line

SAMPLED_ROWS = 100
# A comma comes last, since a file with another delimiter may have decimal commas.
DELIMITERS = "\t;|,"


class FirstRow(NamedTuple):
    offset: int
    number: int
    delimiter: str
    cells: list[str]
    is_header: bool


def first_row(text: bytearray) -> FirstRow | None:
    """Return the first row that is as wide as most are, if the text looks like a table at all."""
    lines = list(islice(re.finditer(rb".*\n", text), SAMPLED_ROWS))
    for delimiter in DELIMITERS:
        split = (split_line(line[0].decode(), delimiter) for line in lines)
        rows = {
            n: [c.strip() for c in cells] for n, cells in enumerate(split) if "".join(cells).strip()
        }
        width, count = next(iter(Counter(map(len, rows.values())).most_common(1)), (0, 0))
        if (width < 2 and delimiter != DELIMITERS[-1]) or 2 * count <= len(rows):
            continue
        full = {n: cells for n, cells in rows.items() if len(cells) == width}
        # A spreadsheet pads a title to the table's width.
        start = next((n for n, cells in full.items() if not _is_title(cells)), None)
        if start is None:
            return None
        kept = [cells for n, cells in full.items() if n >= start]
        while not any(cells[-1] for cells in kept):  # Rows may end in spare delimiters.
            kept = [cells[:-1] for cells in kept]
        top, *below = kept
        return FirstRow(lines[start].start(), start + 1, delimiter, top, _is_header(top, below))
    return None


def _is_title(cells: list[str]) -> bool:
    filled = list(filter(None, cells))
    return len(filled) == 1 < len(cells) and not _is_number(filled[0])


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+\N{MINUS SIGN}-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?", cell) is not None


def _is_word(cell: str) -> bool:
    """Say whether this is text, and not a number or a sign of a missing one."""
    missing = cell.lower() in ("na", "n/a", "#n/a", "nan", "null", "none")
    return not (missing or _is_number(cell)) and any(map(str.isalpha, cell))


def _is_header(top: list[str], below: list[list[str]]) -> bool:
    columns = list(zip(*below, strict=True)) or [()] * len(top)
    recurs = [cell in column for cell, column in zip(top, columns, strict=True)]
    if len(top) > 2 and top[0] in ("0", "1") and not all(recurs):
        # pandas titles unnamed columns so.
        first = int(top[0])
        if top == [str(first + position) for position in range(len(top))]:
            return True
    others = [cells for cells in below if cells != top]  # Joined files repeat their header.
    over_numbers = [
        cell
        for cell, column in zip(top, zip(*others, strict=True), strict=False)
        if any(map(_is_number, column)) and not any(map(_is_word, column))
    ]
    if any(map(_is_word, over_numbers)):
        return True
    return not (
        any(map(_is_number, over_numbers)) or "?" in over_numbers or 2 * sum(recurs) > len(top)
    )
