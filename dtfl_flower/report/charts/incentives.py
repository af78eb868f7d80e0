"""Figures of runs with payments: who earns what, reputations, honesty, and the game."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from dtfl_flower.report.charts import canvas
from dtfl_flower.report.charts.canvas import COLOURS, Chart, looks
from dtfl_flower.report.charts.curves import BY_ROUND, draw_by_round
from dtfl_flower.report.charts.phase_portrait import portrait
from dtfl_flower.report.charts.rows import labelled_rows
from dtfl_flower.report.optional_tables import (
    FLAGGED,
    UNFLAGGED,
    payments,
    tables_by_series,
)
from dtfl_flower.report.payoffs import BUDGETS_OF_VALUE, estimate
from dtfl_flower.report.series import Series
from dtfl_flower.report.tables import number_text
from simulation.conduct import BEHAVIOURS
from strategies.incentives.game import Fate

MOST_PANELS = 12
GROUP_LOOKS: dict[str, dict[str, Any]] = {
    group: {"color": colour, "marker": marker}
    for group, colour, marker in zip(
        (*BEHAVIOURS, UNFLAGGED, FLAGGED), COLOURS, "os^DvPX", strict=True
    )
}


def _label(series: Series) -> str:
    """Name the scheme even where it is not what tells the series apart."""
    scheme = f"incentive.scheme={series.settings['incentive.scheme']}"
    return series.label if scheme in series.label else f"{series.label}, {scheme}"


def _groups(tables: Iterable[pd.DataFrame]) -> list[str]:
    seen = {group for table in tables for group in table["group"].unique()}
    return [group for group in GROUP_LOOKS if group in seen]


def _cut_note(count: int) -> list[str]:
    cut = count > MOST_PANELS
    return [f"Only the first {MOST_PANELS} of {count} series are shown."] if cut else []


def payments_chart(series: Sequence[Series]) -> Chart | None:
    pooled = {each: pd.concat(t) for each, t in tables_by_series(series, payments).items()}
    if not any(table["payment"].any() for table in pooled.values()):
        return None
    groups = _groups(pooled.values())
    legend = [(Patch(color=GROUP_LOOKS[group]["color"]), group) for group in groups]
    figure, (axes,) = labelled_rows(
        list(map(_label, pooled)), 1, legend=legend, row_in=0.12 + 0.14 * len(groups)
    )
    height = 0.8 / len(groups)
    for row, table in enumerate(pooled.values()):
        means = table.groupby("group")["payment"].mean()
        for place, group in enumerate(groups):
            if group in means:
                y, colour = row - 0.4 + (place + 0.5) * height, GROUP_LOOKS[group]["color"]
                bar = axes.barh(y, means[group], 0.9 * height, color=colour)
                axes.bar_label(bar, [number_text(means[group])], padding=2)
    axes.set(xlabel="Mean payment per update", xlim=(0, 1.05 * axes.get_xlim()[1]))
    caption = (
        "Delivered updates, paid or not, by their owner's behaviour in that round, pooled over a "
        "series' runs. Where behaviour is unknown, by whether the audit flagged them."
    )
    return Chart("Payments by behaviour", caption, figure)


def reputation_chart(series: Sequence[Series]) -> Chart | None:
    rated = [
        (each, tables)
        for each, tables in tables_by_series(series, payments).items()
        if any(table["reputation"].nunique() > 1 for table in tables)
    ]
    if not rated:
        return None
    shown = dict(rated[:MOST_PANELS])
    groups = _groups(table for tables in shown.values() for table in tables)
    legend = [(Line2D([], [], **GROUP_LOOKS[group]), group) for group in groups]
    figure, panels = canvas.facets(list(map(_label, shown)), "Round", "Mean reputation", legend)
    for axes, tables in zip(panels, shown.values(), strict=True):
        for group in groups:
            runs = [t[t["group"] == group].groupby("round")["reputation"].mean() for t in tables]
            draw_by_round(axes, runs, GROUP_LOOKS[group])
    limits = [limit for axes in panels for limit in axes.get_ylim()]
    for axes in panels:
        axes.set_ylim(min(0, *limits), max(limits))
    caption = ["Devices that delivered an update, by their behaviour in that round.", BY_ROUND]
    return Chart("Reputation", " ".join(caption + _cut_note(len(rated))), figure)


def honest_share(table: pd.DataFrame) -> pd.Series:
    """Return the share by round. The absent keep their behaviour, so selection moves nothing."""
    known = table[table["behaviour"].notna()].astype({"honest": float})
    by_device = known.groupby(["round", "device"])["honest"].last().unstack()
    return by_device.ffill().bfill().mean(axis=1)


def honesty_chart(series: Sequence[Series]) -> Chart | None:
    curves = {
        each: runs
        for each, tables in tables_by_series(series, payments).items()
        if (runs := [100 * share for share in map(honest_share, tables) if len(share)])
    }
    if not any(np.ptp(run) for runs in curves.values() for run in runs):
        return None
    look = looks(series)
    legend = [(Line2D([], [], **look[each]), _label(each)) for each in curves]
    figure, (axes,) = canvas.panels(1, 2.0, legend=legend)
    for each, runs in curves.items():
        draw_by_round(axes, runs, look[each])
    axes.set(xlabel="Round", ylabel="Honest devices (%)", ylim=(-3, 103))
    caption = (
        "Of the devices that ever delivered an update. One that is absent from a round keeps its "
        f"last behaviour. {BY_ROUND}"
    )
    return Chart("The honest share", caption, figure)


def game_chart(series: Sequence[Series]) -> Chart | None:
    games, doubted = [], []
    for each in tables_by_series(series, payments):
        found = estimate([run for run in each.runs if payments(run) is not None])
        if game := found.game:
            basin = game.basins().get(Fate.HONEST_USED, 0)
            state = f"stable, basin {basin:.0%}" if game.honesty_is_stable else "not stable"
            games.append((f"{_label(each)}: honesty {state}{'*' * found.profits_are_alike}", game))
            doubted.append(found.profits_are_alike)
    if not games:
        return None
    remarks = [
        "Payoffs are means over a series' updates, and assume that a round's updates are worth "
        f"{BUDGETS_OF_VALUE} budgets. The command dtfl game prints them, and takes other values."
    ]
    if any(doubted[:MOST_PANELS]):
        remarks.append("* Honest and dishonest profits differ by no more than chance would give.")
    return portrait(games[:MOST_PANELS], remarks + _cut_note(len(games)))
