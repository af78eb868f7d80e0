"""What a sweep says and writes once its cells have ended."""

from pathlib import Path

import pandas as pd
from rich.console import Console

from dtfl_flower.records.folder import Run
from dtfl_flower.report.comparison import comparison_table
from dtfl_flower.report.tables import heading, printable, readable, watched_metrics

SHOWN_COLUMNS = ("Series", "Reached", "Time to target (s)", "Speed-up", "Lost (%)")
MOST_FAILURES_SHOWN = 10


def print_outcome(table: pd.DataFrame, folder: Path, console: Console) -> None:
    lines = list(table.attrs["tuning"])
    if (reported := _reported(table)) and not console.quiet:
        lines += ["", "Medians over seeds:", *_comparison([Run(folder / n) for n in reported]), ""]
    failed = table[table["status"] == "failed"]
    if len(failed):
        lines.append(f"{len(failed)} of {len(table)} cells failed; the next start retries them:")
        lines += [f"  {r.folder}: {r.error}" for r in failed[:MOST_FAILURES_SHOWN].itertuples()]
    for line in [*lines, f"Results: {folder / 'results.csv'}"]:
        console.print(printable(line))


def write_sweep_report(table: pd.DataFrame, folder: Path, console: Console) -> None:
    from dtfl_flower.report.page import write_report

    if _reported(table):
        console.print(f"Report: {write_report([folder], folder / 'report')}")


def has_failed(table: pd.DataFrame) -> bool:
    """A search expects some of its trials to fail, and has failed only if all of them did."""
    failed = table["status"] == "failed"
    if "trial" in table:
        failed &= table["trial"].isna()
    return bool(failed.any() or table.attrs["unreported"])


def _reported(table: pd.DataFrame) -> list[str]:
    return list(table["folder"][(table["phase"] == "report") & (table["status"] == "finished")])


def _comparison(runs: list[Run]) -> list[str]:
    text = readable(comparison := comparison_table(runs))
    titles = {*SHOWN_COLUMNS, *map(heading, watched_metrics(comparison))}
    shown = [index for index, title in enumerate(text.header) if title in titles]
    rows = [text.header, *text.rows]
    widths = {index: max(len(row[index]) for row in rows) for index in shown}
    return [
        "  ".join(row[i].rjust(widths[i]) if i else row[i].ljust(widths[i]) for i in shown)
        for row in rows
    ]
