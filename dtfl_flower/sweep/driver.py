"""Sees a sweep through: tuning, the reported cells, the table and the report."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtfl_flower.config.schema import DEFAULTS, make_config
from dtfl_flower.console import plain_console
from dtfl_flower.records.receipt import kept_defaults
from dtfl_flower.sweep.agenda import Agenda
from dtfl_flower.sweep.cells import Cell, Entrant, describe, plan
from dtfl_flower.sweep.course import Course
from dtfl_flower.sweep.spec import Sweep, SweepSource, read_sweep
from dtfl_flower.sweep.store import CellStore, open_store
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
    if kept := kept_defaults(folder):
        console.print(describe(f"{folder} keeps the defaults of the version that began it:", kept))
        sweep = replace(sweep, shared=kept | sweep.shared)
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
    from dtfl_flower.sweep.progress import SweepProgress
    from dtfl_flower.sweep.results import as_csv, tabulate
    from dtfl_flower.sweep.schedule import open_pool, run_cells

    with open_store(folder) as store:
        for path in store.changed_inputs(samples):
            console.print(f"{path} has changed, so the cells that use it run again.")
        errors: dict[str, str] = {}
        courses = [_course(sweep, entrant, store, errors) for entrant in entrants]
        agenda = Agenda(courses, store, errors)
        with closing(open_pool(samples, workers, ray_address)) as pool:
            console.print(
                f"Sweeping into {store.folder}: {agenda.left:,} of {sweep.count_cells():,} "
                f"cells to run, {pool.size} at a time."
            )
            with SweepProgress(console, agenda.left, pool.size) as progress:
                run_cells(agenda, pool, store, progress)
        cells = _distinct(cell for course in courses for cell in course.tune)
        cells += _distinct(cell for course in courses for cell in course.reported)
        notes = [line for course in courses for line in course.notes]
        table = tabulate(cells, sweep.swept_keys, store, errors)
        table.attrs |= {
            "folder": str(store.folder),
            "tuning": notes,
            "best": [course.best for course in courses if course.best],
            "unreported": [course.entrant.label for course in courses if not course.reported],
        }
        store.files.write("results.csv", as_csv(table))
        if notes:
            store.files.write("tuning.txt", "\n".join([*notes, ""]).encode())
        else:
            store.files.remove("tuning.txt")
        print_outcome(table, store.folder, console)
        if report:
            write_sweep_report(table, store.folder, console)
    return table


def _course(sweep: Sweep, entrant: Entrant, store: CellStore, errors: Mapping[str, str]) -> Course:
    if sweep.is_searched(entrant.strategy):
        from dtfl_flower.sweep.search.course import SearchCourse

        return SearchCourse(sweep, entrant, store, errors)
    return Course(sweep, entrant, store, errors)


def _distinct(cells: Iterable[Cell]) -> list[Cell]:
    """Two spellings of a value, such as 10 and 10.0, make one cell."""
    return list({cell.name: cell for cell in cells}.values())
