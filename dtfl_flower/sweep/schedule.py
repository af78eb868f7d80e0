"""Hands cells to a pool, and files what comes back."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Protocol

from joblib import cpu_count

from dtfl_flower.sweep.agenda import Agenda
from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.cells import Cell
from dtfl_flower.sweep.inputs import input_digests
from dtfl_flower.sweep.pools.local import LocalPool
from dtfl_flower.sweep.progress import SweepProgress
from dtfl_flower.sweep.stopping import read_verdict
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


def run_cells(agenda: Agenda, pool: Pool, store: CellStore, progress: SweepProgress) -> None:
    stopping, running = False, set[Future[tuple[Cell, str, float]]]()

    def see_through(cell: Cell) -> tuple[Cell, str, float]:
        started_s = time.monotonic()
        with store.attempt() as attempt:
            error = cell.refusal or pool.run(cell, attempt) or _changed_input(cell)
            if not stopping:
                with writing(store.folder_of(cell)):
                    store.keep(cell, attempt, failed=bool(error))
        return cell, _one_line(error), time.monotonic() - started_s

    with ThreadPoolExecutor(pool.size) as threads:
        try:
            while True:
                while len(running) < pool.size and (ready := agenda.take()):
                    running.add(threads.submit(see_through, ready))
                if not running:
                    return
                ended, running = wait(running, return_when=FIRST_COMPLETED)
                for cell, error, took_s in (future.result() for future in ended):
                    agenda.end(cell, error)
                    stopped = read_verdict(store.folder_of(cell)).stopped
                    progress.show(cell.label, error, stopped, took_s, agenda.left)
        except BaseException:
            stopping = True
            threads.shutdown(wait=False, cancel_futures=True)
            pool.close()
            raise


def _changed_input(cell: Cell) -> str:
    with suppress(OSError, InputError):
        if input_digests(cell.values) == cell.digests:
            return ""
    return f"{' or '.join(cell.digests)}: the file changed while the sweep ran"


def _one_line(error: str) -> str:
    return " ".join(error.split()).encode(errors="backslashreplace").decode()[:LONGEST_ERROR]
