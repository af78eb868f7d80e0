"""Hands cells to a pool, and files what comes back."""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Protocol

from joblib import cpu_count

from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.cells import Cell
from dtfl_flower.sweep.inputs import input_digests
from dtfl_flower.sweep.pools.local import LocalPool
from dtfl_flower.sweep.progress import SweepProgress
from dtfl_flower.sweep.store import CellStore
from twins.base.errors import InputError
from twins.base.storage import writing

CORES_PER_FLOWER_CELL = 4
"""A SuperLink, a ServerApp and Ray's own processes run beside the clients."""
LONGEST_ERROR = 500


class Pool(Protocol):
    size: int

    def run(self, cell: Cell, attempt: Attempt) -> str:
        """Wait for the cell and return its error, or "". Called from `size` threads."""

    def close(self) -> None:
        """Stop what is running. Closing twice is harmless."""


def open_pool(cells: list[Cell], workers: int | None, ray_address: str | None) -> Pool:
    if ray_address:
        from dtfl_flower.sweep.pools.ray import RayPool

        return RayPool(ray_address, workers, cells)
    cores = cpu_count()  # Heeds affinity and a container's quota.
    uses_flower = any(cell.values["engine"] == "flower" for cell in cells)
    default = max(1, cores // CORES_PER_FLOWER_CELL) if uses_flower else cores
    size = min(workers or default, cores)
    return LocalPool(size, cores // size)


def run_cells(
    cells: list[Cell], pool: Pool, store: CellStore, progress: SweepProgress
) -> dict[str, str]:
    """Return each cell's error, or "", by name."""
    stopping, errors = False, {}

    def see_through(cell: Cell) -> tuple[Cell, str, float]:
        started_s = time.monotonic()
        with store.attempt() as attempt:
            error = pool.run(cell, attempt) or _changed_input(cell)
            if not stopping:
                with writing(store.folder_of(cell)):
                    store.keep(cell, attempt, failed=bool(error))
        return cell, _one_line(error), time.monotonic() - started_s

    # A worker keeps one data set, so the cells that share one go together.
    cells = sorted(
        cells, key=lambda c: [c.values[k] for k in ("dataset", "data-dir", "standardise")]
    )
    with ThreadPoolExecutor(pool.size) as threads:
        try:
            for future in as_completed([threads.submit(see_through, cell) for cell in cells]):
                cell, error, took_s = future.result()
                errors[cell.name] = error
                progress.show(cell.label, error, took_s)
        except BaseException:
            stopping = True
            threads.shutdown(wait=False, cancel_futures=True)
            pool.close()
            raise
    return errors


def _changed_input(cell: Cell) -> str:
    with suppress(OSError, InputError):
        if input_digests(cell.values) == cell.digests:
            return ""
    return f"{' or '.join(cell.digests)}: the file changed while the sweep ran"


def _one_line(error: str) -> str:
    return " ".join(error.split()).encode(errors="backslashreplace").decode()[:LONGEST_ERROR]
