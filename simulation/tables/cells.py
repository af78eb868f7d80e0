"""Reads a CSV file's text within limits, and splits it into cells with Arrow's parser."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from twins.base.arrays import Ints
from twins.base.errors import InputError

MAX_ROWS = 20_000_000
MAX_BYTES = 2_000_000_000
MAX_CELLS = 400_000_000
MAX_LINE = 1_000_000
"""In characters."""
MAX_EXPANSION = 200
"""Of a gzip file, once it has given `EXPANSION_AFTER_BYTES`. Real tables stay far below."""
EXPANSION_AFTER_BYTES = 50_000_000


def read_text(path: Path) -> bytearray:
    """Return UTF-8 with plain line ends. A gzip file is unpacked only as far as the limits."""
    too_large = f"{path}: holds more than {MAX_BYTES / 1e9:g} GB of text; keep fewer rows"
    if path.stat().st_size > MAX_BYTES:
        raise InputError(too_large)
    text, lines = bytearray(), 0
    with (
        path.open("rb") as raw,
        io.TextIOWrapper(
            gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw, "utf-8-sig"
        ) as file,
    ):
        while block := file.read(MAX_LINE):
            if "\0" in block:
                raise InputError(f"{path}: holds binary data; save it as CSV in UTF-8")
            if len(block) == MAX_LINE and "\n" not in block:
                raise InputError(f"{path}: has a line of more than {MAX_LINE:,} characters")
            text += block.encode()
            lines += block.count("\n")
            if lines > MAX_ROWS + 1:
                raise InputError(f"{path}: has more than {MAX_ROWS:,} rows; keep fewer")
            if len(text) > MAX_BYTES:
                raise InputError(too_large)
            if len(text) > EXPANSION_AFTER_BYTES and len(text) > MAX_EXPANSION * raw.tell():
                raise InputError(
                    f"{path}: expands over {MAX_EXPANSION}-fold; if it is sound, unpack it first"
                )
    return text if text.endswith(b"\n") else text + b"\n"


def split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def split_cells(
    path: Path, text: bytearray, start: int, header_row: int, delimiter: str, named: int
) -> tuple[list[pa.ChunkedArray], Ints]:
    """Return the `named` columns from the header at byte `start` down, and each row's number."""
    # Rows may end in spare delimiters. The first one below the header shows how many to expect.
    below = text[start : start + MAX_LINE].decode(errors="ignore").split("\n", 2)[1:2]
    width = max([named, *(len(split_line(line, delimiter)) for line in below)])
    if width * text.count(b"\n") > MAX_CELLS:
        raise InputError(f"{path}: has more than {MAX_CELLS:,} cells; keep fewer columns")
    skipped: list[int] = []
    mended: dict[int, list[str]] = {}
    faults: list[tuple[int, int]] = []

    def mend(row: pyarrow.csv.InvalidRow) -> str:
        """Keep a row of another width if it differs only by empty cells at its end."""
        cells = split_line(row.text[: csv.field_size_limit()], delimiter)
        if "".join(cells).strip():
            if len(cells) < named or "".join(cells[named:]).strip():
                faults.append((row.number - 1, len(cells)))
                return "error"
            mended[row.number - 1] = cells
        skipped.append(row.number - 1)
        return "skip"

    def ragged(index: int, count: int) -> InputError:
        return InputError(
            f"{path}, row {header_row + index}: has {count} values, but the header names "
            f"{named}; look for a line cut short, a note, or an unquoted {delimiter!r}"
        )

    names = [str(position) for position in range(width)]
    try:
        columns = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text).slice(start)),
            # Arrow knows the number of a row only when it reads on one thread.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 21),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=mend,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
            ),
        ).columns
    except pa.ArrowInvalid as error:
        if faults:
            raise ragged(*faults[0]) from None
        raise InputError(f"{path}: not a readable CSV file; look for an unclosed quote") from error
    indices = np.delete(np.arange(len(columns[0]) + len(skipped)), skipped)
    # Arrow lets a quote that is never closed swallow the rest of the file.
    if len(indices) and columns[-1][-1].as_py().endswith("\n") and not text.endswith(b'"\n'):
        raise InputError(f"{path}, row {header_row + indices[-1]}: has an unclosed quote")
    for spare in columns[named:]:
        if len(filled := indices[np.asarray(spare.to_pandas().str.strip() != "")]):
            raise ragged(filled[0], width)
    columns = columns[:named]
    if mended:
        indices = np.append(indices, list(mended))
        order = indices.argsort()
        for position, column in enumerate(columns):
            extra = pa.array([cells[position] for cells in mended.values()], column.type)
            columns[position] = pa.chunked_array([*column.chunks, extra]).take(order)
        indices = indices[order]
    return columns, header_row + indices
