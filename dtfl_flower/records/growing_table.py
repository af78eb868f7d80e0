"""A run's table, which grows each round and is cut back to the checkpoint on resuming."""

import csv
import io
import os
import shutil
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from dtfl_flower.records.own_files import place_to_keep
from dtfl_flower.records.tables import append_bytes, table_bytes
from twins.base.errors import InputError
from twins.base.storage import replacing, writing

LINE_END = b"\r\n"


class GrowingTable:
    """Each row also goes to a copy in `checkpoint/`. That tells the run's rows from a user's
    edits, and restores the table once the edited one is out of the way."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self._copy = path, path.parent / "checkpoint" / f"{path.stem}.rows"
        self._columns = columns
        self._places: list[int] | None = None
        self.size = self.checksum = 0

    def covered(self, size: int, checksum: int | None) -> bytes:
        """Return the `size` bytes that a checkpoint covers, or refuse. This changes nothing.

        The runs of 0.1.0 have neither a `checksum` nor a copy, so only their form can be checked.
        """

        def covers(content: bytes) -> bool:
            if len(content) < size or not size:
                return not size
            if checksum is None:
                return content[:size].endswith(LINE_END) and self._is_well_formed(content[:size])
            return zlib.crc32(content[:size]) == checksum

        shown, copy = _read(self.path), _read(self._copy)
        copy = copy if covers(copy) else b""
        if not self.path.exists() and covers(copy):
            return copy[:size]
        # A power cut can leave rows that the copy lacks.
        goes_on = shown.startswith(copy) and self._is_well_formed(shown)
        if covers(shown) and (len(shown) == size or copy.startswith(shown) or goes_on):
            return shown[:size]
        raise edited_table(self.path, restorable=covers(copy))

    def open(self, covered: bytes) -> None:
        """Begin the table, or drop the rows that came after those `covered`."""
        shown = _read(self.path)
        with writing(self.path):
            if len(shown) > len(covered):
                if not _read(self._copy).startswith(shown):
                    shutil.copy(self.path, place_to_keep(self.path))
                os.truncate(self.path, len(covered))
        for path in (self._copy, self.path):
            if _read(path) != covered:
                with replacing(path) as scratch:
                    scratch.write_bytes(covered)
        self.size, self.checksum = len(covered), zlib.crc32(covered)
        if not covered:
            self._copy.parent.mkdir(exist_ok=True)
            self.append([self._columns])
        elif (header := _rows(covered.partition(LINE_END)[0])[0]) != list(self._columns):
            # A table that an earlier version began keeps its columns.
            self._places = [self._columns.index(name) for name in header]

    def append(self, rows: Iterable[Sequence[object]]) -> None:
        if self._places:
            rows = [[row[place] for place in self._places] for row in rows]
        if content := table_bytes(rows):
            # The copy comes first, so that it is never the shorter one after a kill.
            append_bytes(self._copy, content)
            append_bytes(self.path, content)
            self.size, self.checksum = self.size + len(content), zlib.crc32(content, self.checksum)

    def _is_well_formed(self, content: bytes) -> bool:
        """Could a run have written this? A kill may have cut its last line short."""
        try:
            header, *rows = _rows(content.rpartition(LINE_END)[0])
        except (ValueError, csv.Error):
            return False
        numbered = header[:1] == ["round"]
        return set(header) <= set(self._columns) and all(
            len(row) == len(header) and (row[0].isdigit() or not numbered) for row in rows
        )


def edited_table(path: Path, restorable: bool = True) -> InputError:
    way_out = (
        "Rename it and resume, and the run writes its own again"
        if restorable
        else "Put the original back to resume"
    )
    return InputError(f"{path} is not as the run left it, so nothing was changed. {way_out}")


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _rows(content: bytes) -> list[list[str]]:
    return list(csv.reader(io.StringIO(content.decode(), newline="")))
