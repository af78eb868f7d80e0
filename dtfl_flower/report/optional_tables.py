"""Reads and checks the tables that only some runs have: payments, the hierarchy and devices."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dtfl_flower.records.devices import DEVICES
from dtfl_flower.records.folder import Run
from dtfl_flower.report.series import Series
from simulation.conduct import BEHAVIOURS
from twins.base.errors import InputError

UNFLAGGED, FLAGGED = "not flagged", "flagged"


def payments(run: Run) -> pd.DataFrame | None:
    """Add `group`, the behaviour or else the audit's verdict, and `honest`, which follows it."""
    path, marks = run.folder / "payments.csv", ("flagged", "accepted")
    table = _read(
        run,
        "payments",
        numbers=("round", "payment", *marks),
        optional=("quality", "audited_cost", "reputation", "true_cost"),
        texts=("device", "behaviour"),
    )
    if table is None:
        return None
    for column in marks:
        _require(path, table[column], table[column].isin((0, 1)), "0 or 1")
    for column in ("payment", "audited_cost", "true_cost"):
        _require(path, table[column], ~(table[column] < 0), "0 or more")
    behaviour = table["behaviour"]
    is_known = behaviour.isin(BEHAVIOURS)
    _require(path, behaviour, is_known | behaviour.isna(), f"one of {', '.join(BEHAVIOURS)}")
    group = behaviour.astype(object).where(is_known, np.where(table["flagged"], FLAGGED, UNFLAGGED))
    return table.assign(group=group, honest=group.isin(("honest", UNFLAGGED)))


def hierarchy(run: Run) -> pd.DataFrame | None:
    optional = ("energy_j", "budget_j", "latency_s", "x_m", "y_m")
    return _read(run, "hierarchy", ("round",), optional, ("device", "edge"))


def edges(run: Run) -> pd.DataFrame | None:
    return _read(run, "edges", ("x_m", "y_m"), (), ("edge",))


def devices(run: Run) -> pd.DataFrame | None:
    """Its values may be infinite, where a model has diverged."""
    figures = ("metric", "fine_tuned_metric")
    table = _read(run, "devices", (), (), ("device", *figures))
    if table is None:
        return None
    for column in figures:
        values = pd.to_numeric(table[column], errors="coerce")
        is_valid = values.notna() | table[column].isna()
        _require(run.folder / DEVICES, table[column], is_valid, "a number")
    return table


def tables_by_series(
    series: Sequence[Series], read: Callable[[Run], pd.DataFrame | None]
) -> dict[Series, list[pd.DataFrame]]:
    """Return the tables of each series that has any."""
    found = {each: [t for t in map(read, each.runs) if t is not None] for each in series}
    return {each: tables for each, tables in found.items() if tables}


def _read(
    run: Run, name: str, numbers: Sequence[str], optional: Sequence[str], texts: Sequence[str]
) -> pd.DataFrame | None:
    """Return None if the table is absent or has no rows. Optional numbers may be empty."""
    path = run.folder / f"{name}.csv"
    if not path.exists():
        return None
    table: pd.DataFrame = getattr(run, name).copy()
    if missing := [column for column in (*numbers, *optional, *texts) if column not in table]:
        raise InputError(f"{path}: has no column {', '.join(missing)}")
    if not isinstance(table.index, pd.RangeIndex):  # pandas has shifted every column.
        raise InputError(f"{path}: row 1 has more cells than the header")
    for column in (*numbers, *optional):
        values = pd.to_numeric(table[column], errors="coerce").astype(float)
        is_valid = (values.abs() < np.inf) | (table[column].isna() & (column in optional))
        _require(path, table[column], is_valid, "a finite number")
        table[column] = values
    if "edge" in texts:  # Empty cells make pandas read edge 1 as 1.0.
        table["edge"] = table["edge"].map(lambda e: str(e).removesuffix(".0"), na_action="ignore")
    return None if table.empty else table


def _require(path: Path, column: pd.Series, is_valid: pd.Series, what: str) -> None:
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        cell = "empty" if pd.isna(column.iloc[row]) else repr(str(column.iloc[row])[:40])
        raise InputError(f"{path}: row {row + 1}: {column.name} is {cell}, but must be {what}")
