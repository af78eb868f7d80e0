"""A sweep's folder: its lock, its cells, and the scratch folders of cells under way."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dtfl_flower.records.folder import Run
from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.cells import Cell, spelt_out
from twins.errors import InputError

STATE = ".sweep"
RECEIPT = "cell.json"
"""Marks a folder as made by a sweep, and says from what."""
OUTPUTS = ("cells", "results.csv", "tuning.txt", "report", "rounds.csv")


class CellStore:
    """A cell is moved into `cells/` whole, so a killed sweep leaves nothing half-written there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._running = folder / STATE / "running"

    def folder_of(self, cell: Cell) -> Path:
        return self.folder / "cells" / cell.name

    def is_finished(self, cell: Cell) -> bool:
        """Refuse a folder that is in the cell's way, or that only looks like the cell."""
        folder = self.folder_of(cell)
        if not folder.exists():
            return False
        receipt = _read_receipt(folder)
        if not (folder / "summary.json").exists():
            if receipt is None:
                raise InputError(f"{folder} was not made by this sweep; move it away")
            return False
        now = spelt_out(cell.values)
        for key, then in (receipt["config"] if receipt else {}).items():
            if now.get(key, then) != then:
                raise InputError(
                    f"{folder} ran with {key} = {then!r}, but the default is now {now[key]!r}; "
                    "use a new --out"
                )
        return bool(Run(folder).summary)

    def changed_inputs(self, cells: list[Cell]) -> list[str]:
        """Return the paths whose contents differ from what earlier cells read."""
        now = {cell.values[key]: digest for cell in cells for key, digest in cell.digests.items()}
        receipts = map(_read_receipt, self.folder.glob("cells/*") if now else ())
        before = {
            (receipt["config"][key], digest)
            for receipt in filter(None, receipts)
            for key, digest in receipt["digests"].items()
        }
        return sorted(
            {path for path, _ in before if path in now and (path, now[path]) not in before}
        )

    @contextmanager
    def attempt(self) -> Iterator[Attempt]:
        attempt = Attempt(Path(tempfile.mkdtemp(dir=self._running)))
        try:
            yield attempt
        finally:
            attempt.discard()

    def keep(self, cell: Cell, attempt: Attempt, failed: bool) -> None:
        """Move what the attempt left into the cell's folder, in place of an earlier failure."""
        run, folder = attempt.run_folder, self.folder_of(cell)
        run.mkdir(exist_ok=True)
        receipt = {"config": spelt_out(cell.values), "digests": cell.digests}
        (run / RECEIPT).write_text(json.dumps(receipt, indent=2) + "\n", encoding="utf-8")
        if failed:
            (run / "summary.json").unlink(missing_ok=True)
        if attempt.log.exists() and attempt.log.stat().st_size:
            shutil.copy(attempt.log, run)
        if (folder / RECEIPT).exists():
            folder.rename(attempt.folder / "earlier")
        folder.parent.mkdir(exist_ok=True)
        run.rename(folder)

    def clear_attempts(self) -> None:
        self._running.mkdir(exist_ok=True)
        for folder in self._running.iterdir():
            Attempt(folder).discard()


@contextmanager
def open_store(folder: Path) -> Iterator[CellStore]:
    """Hold `folder` against other sweeps. The system frees the lock when its process dies."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    taken = [name for name in OUTPUTS if (folder / name).exists()]
    if taken and not (folder / STATE).is_dir():
        raise InputError(f"{folder} holds {taken[0]}, which no sweep made; choose another --out")
    (folder / STATE).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / STATE / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another sweep is running in {folder}") from None
    try:
        store = CellStore(folder.resolve())
        store.clear_attempts()
        yield store
    finally:
        lock.release()


def _read_receipt(folder: Path) -> dict[str, Any] | None:
    try:
        receipt = json.loads((folder / RECEIPT).read_bytes())
        return {"config": dict(receipt["config"]), "digests": dict(receipt["digests"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None
