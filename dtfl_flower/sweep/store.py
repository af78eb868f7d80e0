"""A sweep's folder: its lock, its cells, and the scratch folders of cells under way."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from dtfl_flower.config.schema import Values
from dtfl_flower.records.folder import Run
from dtfl_flower.records.own_files import OwnFiles
from dtfl_flower.records.receipt import CELLS, RECEIPT, SWEEP_STATE, Receipt, read_receipt
from dtfl_flower.records.weights import WEIGHTS
from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.cells import Cell, changed_from_defaults, spelt_out
from dtfl_flower.sweep.stopping import read_verdict
from twins.base.errors import InputError

OUTPUTS = (CELLS, "results.csv", "tuning.txt", "report", "rounds.csv")


class CellStore:
    """A cell is moved into `cells/` whole, so a killed sweep leaves nothing half-written there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._running = folder / SWEEP_STATE / "running"
        self.files = OwnFiles(folder, Path(SWEEP_STATE, "written.txt"))

    def folder_of(self, cell: Cell) -> Path:
        """A cell keeps the folder in which it finished, if its files or keys have been renamed."""
        own = self.folder / CELLS / cell.name
        if own.exists():
            return own
        rule = cell.rule.digest if cell.rule else ""
        return self._finished_before.get(_identity(spelt_out(cell.values), cell.digests, rule), own)

    @cached_property
    def _receipts(self) -> dict[Path, Receipt]:
        folders = sorted(self.folder.glob(f"{CELLS}/*"))
        return {folder: receipt for folder in folders if (receipt := read_receipt(folder))}

    @cached_property
    def _finished_before(self) -> dict[str, Path]:
        return {
            _identity(receipt.config, receipt.digests, read_verdict(folder).rule): folder
            for folder, receipt in self._receipts.items()
            if (folder / "summary.json").exists()
        }

    def is_finished(self, cell: Cell) -> bool:
        """Refuse a folder that is in the cell's way, or that only looks like the cell."""
        folder = self.folder_of(cell)
        if not folder.exists():
            return False
        receipt = read_receipt(folder)
        if not (folder / "summary.json").exists():
            if receipt is None:
                raise InputError(f"{folder} was not made by this sweep; move it away")
            return False
        now = spelt_out(cell.values)
        for key, then in (receipt.config if receipt else {}).items():
            if now.get(key, then) != then and key not in _named_by_contents(cell.digests):
                raise InputError(
                    f"{folder} ran with {key} = {then!r}, but the default is now {now[key]!r}; "
                    "use a new --out"
                )
        return bool(Run(folder).summary)

    def changed_inputs(self, cells: list[Cell]) -> list[str]:
        """Return the files and callables that differ from what earlier cells used."""
        now = {cell.values[key]: digest for cell in cells for key, digest in cell.digests.items()}
        before = {
            (receipt.config[key], digest)
            for receipt in (self._receipts.values() if now else ())
            for key, digest in receipt.digests.items()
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
        shutil.rmtree(run / "checkpoint", ignore_errors=True)  # A cell is never resumed.
        Receipt(spelt_out(cell.values), cell.digests, cell.phase).write(run)
        if read_verdict(run).stopped:
            (run / WEIGHTS).unlink(missing_ok=True)
        if failed:
            (run / "summary.json").unlink(missing_ok=True)
        if attempt.log.exists() and attempt.log.stat().st_size:
            shutil.copy(attempt.log, run)
        if (folder / RECEIPT).exists():
            _copy_additions(folder, run, attempt.log.name)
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
    if taken and not (folder / SWEEP_STATE).is_dir():
        raise InputError(f"{folder} holds {taken[0]}, which no sweep made; choose another --out")
    (folder / SWEEP_STATE).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / SWEEP_STATE / "lock")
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


def _copy_additions(earlier: Path, run: Path, log: str) -> None:
    """Keep what a user has put into the folder of a cell that runs again."""
    ours = {log, "checkpoint", *(path.name for path in run.iterdir())}
    shutil.copytree(
        earlier,
        run,
        symlinks=True,
        ignore=lambda folder, _: ours if Path(folder) == earlier else (),
        dirs_exist_ok=True,
    )


def _named_by_contents(digests: dict[str, str]) -> set[str]:
    """A strategy's name labels its results. The names of files and other code do not count."""
    return digests.keys() - {"strategy"}


def _identity(config: Values, digests: dict[str, str], rule: str) -> str:
    names = _named_by_contents(digests)
    changed = {k: v for k, v in changed_from_defaults(config).items() if k not in names}
    return json.dumps([changed, digests, rule], sort_keys=True)
