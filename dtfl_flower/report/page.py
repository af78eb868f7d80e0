"""Writes the report: one offline page, and the figures and tables for a paper."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2
import pandas as pd

from dtfl_flower.records.folder import Run
from dtfl_flower.records.own_files import RUN_LEDGER, OwnFiles
from dtfl_flower.report import details, tables
from dtfl_flower.report.charts import curves as curve_charts
from dtfl_flower.report.charts import hierarchy as hierarchy_charts
from dtfl_flower.report.charts import incentives as incentive_charts
from dtfl_flower.report.charts import rows as row_charts
from dtfl_flower.report.charts.canvas import Chart, paper_style
from dtfl_flower.report.charts.devices import devices_chart
from dtfl_flower.report.charts.timeline import timeline_chart
from dtfl_flower.report.checks import check_tables
from dtfl_flower.report.comparison import compare, comparison_table
from dtfl_flower.report.discovery import Found, find_runs, search, short_names
from dtfl_flower.report.series import Series, group_runs
from dtfl_flower.report.template import PAGE
from twins.base.errors import InputError
from twins.base.storage import replacing

__all__ = ["comparison_table", "find_runs", "write_report", "write_run_report"]

PAGE_NAME = "report.html"
FIGURE_FORMATS = ("pdf", "png")
CHARTS = {
    "accuracy": curve_charts.accuracy_chart,
    "metric": curve_charts.metric_chart,
    "devices": devices_chart,
    "time-to-target": row_charts.target_chart,
    "lost-updates": row_charts.losses_chart,
    "costs": row_charts.costs_chart,
    "fairness": row_charts.equity_chart,
    "timeline": timeline_chart,
    "allocation": row_charts.allocation_chart,
    "calibration": curve_charts.calibration_chart,
    "edges": hierarchy_charts.map_chart,
    "energy-budget": hierarchy_charts.energy_chart,
    "latency": hierarchy_charts.latency_chart,
    "payments": incentive_charts.payments_chart,
    "reputation": incentive_charts.reputation_chart,
    "honest-share": incentive_charts.honesty_chart,
    "game": incentive_charts.game_chart,
}
"""By file name. Each returns None if the runs give it nothing to show."""


def write_run_report(run: Run) -> None:
    """Write report.html, and nothing else, into a finished run's folder."""
    series = _checked_series([run])
    with paper_style():
        page = _page(Found([run]), series, compare(series), _charts(series))
    if (run.folder / RUN_LEDGER).exists():
        OwnFiles(run.folder).write(PAGE_NAME, _encoded(page))
    else:
        _write(run.folder / PAGE_NAME, page)


def write_report(folders: Sequence[Path], out: Path) -> Path:
    """Compare the runs in or under `folders`, write into the folder `out`, and return the page."""
    out, found = Path(out), search(folders)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder")
    series = _checked_series(found.runs)
    comparison = compare(series)
    with paper_style():
        charts = _charts(series)
        for name in CHARTS:
            for file_format in FIGURE_FORMATS:
                path = out / "figures" / f"{name}.{file_format}"
                if name in charts:
                    _write(path, charts[name].encoded(file_format))
                elif path.is_file():  # An earlier report's figure would pass for this one's.
                    path.unlink()
        page = _page(found, series, comparison, charts)
    readable = tables.readable(comparison)
    _write(out / "comparison.csv", tables.as_csv(comparison))
    _write(out / "comparison.md", tables.as_markdown(readable))
    _write(out / "comparison.tex", tables.as_latex(readable))
    _write(out / PAGE_NAME, page)
    return out / PAGE_NAME


def _checked_series(runs: Sequence[Run]) -> list[Series]:
    series = group_runs(runs)
    for run in runs:
        check_tables(run)
    return series


def _charts(series: Sequence[Series]) -> dict[str, Chart]:
    return {name: chart for name, draw in CHARTS.items() if (chart := draw(series))}


def _page(
    found: Found, series: Sequence[Series], comparison: pd.DataFrame, charts: dict[str, Chart]
) -> str:
    names = short_names([*(run.folder for run in found.runs), *found.left_out])
    notes, more_notes = details.notes_table(series, names)
    if len(found.runs) == 1:
        title = f"{series[0].label}: {found.runs[0].folder.resolve().name}"
    else:
        title = f"{len(found.runs)} runs in {len(series)} series"
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.from_string(PAGE).render(
        title=title,
        main_table=tables.readable(comparison),
        remarks=details.remarks(series, comparison),
        tuning_runs=found.tuning_runs,
        left_out=[(names[folder], reason) for folder, reason in found.left_out.items()],
        charts=[
            (name, chart, base64.b64encode(chart.encoded("svg")).decode())
            for name, chart in charts.items()
        ],
        notes=notes,
        more_notes=more_notes,
        shared_settings=details.shared_settings(series),
        runs=details.runs_table(series, names),
    )


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # A folder's name need not be valid Unicode.


def _write(path: Path, content: str | bytes) -> None:
    data = _encoded(content) if isinstance(content, str) else content
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(data)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from error
