"""Sees a sweep through: tuning, the reported cells, the table and the report."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from dtfl_flower.config.migration import OLD_CLOCK
from dtfl_flower.config.schema import DEFAULTS, make_config
from dtfl_flower.console import plain_console
from dtfl_flower.records.folder import Run
from dtfl_flower.records.receipt import has_old_clock
from dtfl_flower.sweep.cells import Cell, Entrant, plan
from dtfl_flower.sweep.spec import Sweep, SweepSource, read_sweep
from dtfl_flower.sweep.store import CellStore, open_store
from dtfl_flower.sweep.tuning import choose
from twins.base.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def run_sweep(
    source: SweepSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    quiet: bool = False,
    report: bool = True,
) -> "pd.DataFrame":
    """Run the unfinished cells of a sweep file, or of a mapping of the same shape.

    Return a row per cell, as in results.csv. A failed cell is a row whose `status` is `failed`;
    bad input raises InputError before any cell runs.
    """
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise InputError(f"workers = {workers!r}: it should be a whole number, 1 or more")
    sweep = read_sweep(source, overrides)
    console = plain_console(quiet=quiet)
    out_dir = make_config({"out-dir": sweep.shared.get("out-dir", DEFAULTS["out-dir"])}).out_dir
    folder = Path(out_dir, sweep.name) if out is None else Path(out)
    if has_old_clock(folder):
        console.print(f"{folder} keeps the clock of 0.1.0: latency-s = 0 and link-sensor = true.")
        sweep = replace(sweep, shared=OLD_CLOCK | sweep.shared)
    entrants = plan(sweep)
    samples = [setting.report[0] for entrant in entrants for setting in entrant.settings]
    engines = {cell.values["engine"] for cell in samples}
    if ray_address and "flower" in engines:
        raise InputError('engine: "flower" starts its own Ray, so it cannot go with ray-address')
    if "ray" in engines:
        if ray_address or (workers or 1) > 1:
            raise InputError(
                'engine: "ray" gives each cell the whole cluster; leave out workers and ray-address'
            )
        workers = 1
    from dtfl_flower.sweep.closing import print_outcome, write_sweep_report
    from dtfl_flower.sweep.results import as_csv, tabulate

    with open_store(folder) as store:
        for path in store.changed_inputs(samples):
            console.print(f"{path} has changed, so the cells that use it run again.")
        cells, errors, notes = _run_phases(sweep, entrants, store, console, workers, ray_address)
        table = tabulate(cells, sweep.swept_keys, store, errors)
        table.attrs |= {"folder": str(store.folder), "tuning": notes}
        store.files.write("results.csv", as_csv(table))
        if notes:
            store.files.write("tuning.txt", "\n".join([*notes, ""]).encode())
        else:
            store.files.remove("tuning.txt")
        print_outcome(table, store.folder, console)
        if report:
            write_sweep_report(table, store.folder, console)
    return table


def _run_phases(
    sweep: Sweep,
    entrants: list[Entrant],
    store: CellStore,
    console: Console,
    workers: int | None,
    ray_address: str | None,
) -> tuple[list[Cell], dict[str, str], list[str]]:
    """Return the table's cells, their errors by name, and what tuning found."""
    from dtfl_flower.sweep.progress import SweepProgress
    from dtfl_flower.sweep.schedule import open_pool, run_cells

    settings = [(entrant, setting) for entrant in entrants for setting in entrant.settings]
    possible = [cell for _, setting in settings for cell in (*setting.tune, *setting.report)]
    errors = {cell.name: "" for cell in possible if store.is_finished(cell)}

    def pending(cells: Iterable[Cell]) -> list[Cell]:
        return [cell for cell in _distinct(cells) if cell.name not in errors]

    tune = _distinct(cell for _, setting in settings for cell in setting.tune)
    certain = [cell for entrant, each in settings if not entrant.is_tuned for cell in each.report]
    first = pending([*tune, *certain])
    # Until tuning ends, the setting that has got furthest stands in for the best.
    later = sum(
        min(len(pending(setting.report)) for setting in entrant.settings)
        for entrant in entrants
        if entrant.is_tuned
    )
    with ExitStack() as stack:
        pool = stack.enter_context(closing(open_pool(possible, workers, ray_address)))
        console.print(
            f"Sweeping into {store.folder}: {len(first) + later:,} of {sweep.count_cells():,} "
            f"cells to run, {pool.size} at a time."
        )
        progress = stack.enter_context(SweepProgress(console, len(first) + later, pool.size))
        errors |= run_cells(first, pool, store, progress)
        reported, notes = _reported_cells(sweep, entrants, store, errors)
        progress.expect(len(pending(reported)))
        errors |= run_cells(pending(reported), pool, store, progress)
    return [*tune, *reported], errors, notes


def _reported_cells(
    sweep: Sweep, entrants: list[Entrant], store: CellStore, errors: Mapping[str, str]
) -> tuple[list[Cell], list[str]]:
    cells: list[Cell] = []
    notes: list[str] = []
    for entrant in entrants:
        chosen = entrant.settings
        if sweep.tuning and entrant.is_tuned:
            summaries = {
                cell.name: {} if errors[cell.name] else Run(store.folder_of(cell)).summary
                for setting in entrant.settings
                for cell in setting.tune
            }
            best, lines = choose(entrant, summaries, sweep.tuning.metric)
            chosen = [best] if best else []
            notes += lines
        cells += [cell for setting in chosen for cell in setting.report]
    return _distinct(cells), notes


def _distinct(cells: Iterable[Cell]) -> list[Cell]:
    """Two spellings of a value, such as 10 and 10.0, make one cell."""
    return list({cell.name: cell for cell in cells}.values())
