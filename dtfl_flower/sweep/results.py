"""The table of a sweep: one row per cell."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from dtfl_flower.records.folder import Run
from dtfl_flower.records.outcome import final_metric, final_metrics, metric_of
from dtfl_flower.records.tables import table_bytes
from dtfl_flower.sweep.cells import Cell
from dtfl_flower.sweep.stopping import read_verdict
from dtfl_flower.sweep.store import CellStore

LEADING_COLUMNS = ("folder", "phase", "status", "error", "strategy", "seed")
MAIN_METRICS = ("rounds", "final_metric", "final_accuracy", "time_to_target_s")
"""Present even when every cell failed."""
NOT_RESULTS = ("format_version", "seed", "lower_is_better")


def tabulate(
    cells: Sequence[Cell], swept_keys: list[str], store: CellStore, errors: Mapping[str, str]
) -> pd.DataFrame:
    """Return the rows in the sweep's order, whichever cell ended first."""
    rows, metrics = [], dict.fromkeys(MAIN_METRICS)
    for cell in cells:
        folder, error = store.folder_of(cell), errors[cell.name]
        summary = {} if error else Run(folder).summary
        stopped = read_verdict(folder).stopped if cell.rule else ""
        scalars = _scalars(summary)
        metrics |= dict.fromkeys(scalars)
        rows.append(
            {
                "folder": folder.relative_to(store.folder).as_posix(),
                "phase": cell.phase,
                "status": "failed" if error else "stopped" if stopped else "finished",
                "error": error,
                "trial": cell.trial,
                **{
                    key: cell.swept.get(key, cell.values[key])
                    for key in ("strategy", "seed", *swept_keys)
                },
                **({"metric": metric_of(summary).name} if summary else {}),
                **scalars,
            }
        )
    trial = ["trial"] * any(cell.trial for cell in cells)
    columns = [*LEADING_COLUMNS, *trial, *swept_keys, "metric", *metrics]
    table = pd.DataFrame(rows, columns=list(dict.fromkeys(columns)))
    return table.assign(**{metric: pd.to_numeric(table[metric]) for metric in metrics})


def as_csv(table: pd.DataFrame) -> bytes:
    return table_bytes([list(table.columns), *table.itertuples(index=False, name=None)])


def _scalars(summary: Mapping[str, Any]) -> dict[str, Any]:
    finals = {f"final_{name}": value for name, value in final_metrics(summary).items()}
    return {
        key: value
        for key, value in {**summary, **finals, "final_metric": final_metric(summary)}.items()
        if isinstance(value, int | float | None) and key not in NOT_RESULTS
    }
