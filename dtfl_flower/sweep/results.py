"""The table of a sweep: one row per cell."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from dtfl_flower.records.folder import Run
from dtfl_flower.records.tables import table_bytes
from dtfl_flower.sweep.cells import Cell
from dtfl_flower.sweep.store import CellStore

LEADING_COLUMNS = ("folder", "phase", "status", "error", "strategy", "seed")
MAIN_METRICS = ("rounds", "final_accuracy", "time_to_target_s")
"""Present even when every cell failed."""


def tabulate(
    cells: Iterable[Cell], swept_keys: list[str], store: CellStore, errors: Mapping[str, str]
) -> pd.DataFrame:
    """Return the rows in the sweep's order, whichever cell ended first."""
    rows, metrics = [], dict.fromkeys(MAIN_METRICS)
    for cell in cells:
        folder, error = store.folder_of(cell), errors[cell.name]
        scalars = {} if error else _scalars(Run(folder).summary)
        metrics |= dict.fromkeys(scalars)
        rows.append(
            {
                "folder": folder.relative_to(store.folder).as_posix(),
                "phase": cell.phase,
                "status": "failed" if error else "finished",
                "error": error,
                **{
                    key: cell.swept.get(key, cell.values[key])
                    for key in ("strategy", "seed", *swept_keys)
                },
                **scalars,
            }
        )
    table = pd.DataFrame(rows, columns=[*LEADING_COLUMNS, *swept_keys, *metrics])
    return table.assign(**{metric: pd.to_numeric(table[metric]) for metric in metrics})


def as_csv(table: pd.DataFrame) -> bytes:
    return table_bytes([list(table.columns), *table.itertuples(index=False, name=None)])


def _scalars(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in summary.items()
        if isinstance(value, int | float | None) and key not in ("format_version", "seed")
    }
