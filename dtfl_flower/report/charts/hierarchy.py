"""Figures of runs with edge servers: the map, energy against the budget, and latency."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from dtfl_flower.report.charts import canvas
from dtfl_flower.report.charts.canvas import COLOURS, Chart, looks
from dtfl_flower.report.charts.curves import BY_ROUND, draw_by_round
from dtfl_flower.report.optional_tables import edges, hierarchy, tables_by_series
from dtfl_flower.report.series import Series
from dtfl_flower.report.tables import number_text, printable

MOST_MAPS = 12
MOST_MARKED_DEVICES = 100
LONGEST_EDGE_NAME = 12


def usual_places(table: pd.DataFrame) -> pd.DataFrame:
    """Return each device's median position, commonest edge, and share of rounds attached."""
    by_device = table.assign(attached=table["edge"].notna()).groupby("device")
    places = by_device.agg({"x_m": "median", "y_m": "median", "attached": "mean"})
    commonest = table.value_counts(["device", "edge"]).reset_index().drop_duplicates("device")
    return places.join(commonest.set_index("device")["edge"]).dropna(subset=["x_m", "y_m"])


def budget_shares(table: pd.DataFrame) -> pd.Series:
    """Return each device's energy over its budget, in the rounds for which both are known."""
    known = table[table["energy_j"].notna() & (table["budget_j"] > 0)]
    totals = known.groupby("device")[["energy_j", "budget_j"]].sum()
    return totals["energy_j"] / totals["budget_j"]


def map_chart(series: Sequence[Series]) -> Chart | None:
    maps = [
        (each.label, usual_places(table), servers)
        for each in series
        if (servers := edges(each.runs[0])) is not None
        and (table := hierarchy(each.runs[0])) is not None
    ]
    if not maps:
        return None
    dot = Line2D([], [], color="#555555", marker="o", linestyle="")
    ring = Line2D([], [], color="#555555", marker="o", linestyle="", markerfacecolor="white")
    server = Line2D([], [], color="#555555", marker="^", linestyle="", markersize=8)
    legend = [(server, "edge"), (dot, "attached in most rounds"), (ring, "in half or fewer")]
    titles = [label for label, _, _ in maps[:MOST_MAPS]]
    figure, panels = canvas.facets(titles, "x (m)", "y (m)", legend, square=True)
    for axes, (_, devices, servers) in zip(panels, maps, strict=False):
        _draw_map(axes, devices, servers)
    caption = [
        "Each device is at its median position, joined to the edge that it used most. A ring "
        "without a line never attached."
    ]
    if any(len(each.runs) > 1 for each in series):
        caption.append("Each series shows its lowest seed.")
    if len(maps) > MOST_MAPS:
        caption.append(f"Only the first {MOST_MAPS} of {len(maps)} series are shown.")
    return Chart("Devices and edges", " ".join(caption), figure)


def _draw_map(axes: Axes, devices: pd.DataFrame, servers: pd.DataFrame) -> None:
    def dots(own: pd.DataFrame, colour: str) -> None:
        faces = [colour if share > 0.5 else "white" for share in own["attached"]]
        axes.scatter(own["x_m"], own["y_m"], 12, faces, edgecolors=colour, lw=0.8, zorder=2)

    dots(devices[~devices["edge"].isin(servers["edge"].dropna())], "#999999")
    for (name, *place), colour in zip(
        servers[["edge", "x_m", "y_m"]].to_numpy(), itertools.cycle(COLOURS)
    ):
        own = devices[devices["edge"] == name]
        links = [(place, end) for end in own[["x_m", "y_m"]].to_numpy()]
        axes.add_collection(LineCollection(links, color=colour, linewidth=0.6, alpha=0.5, zorder=1))
        dots(own, colour)
        axes.plot(*place, "^", color=colour, markersize=9, markeredgecolor="black", zorder=3)
        label = printable(str(name))[:LONGEST_EDGE_NAME]
        axes.annotate(label, (place[0], place[1]), (5, 4), textcoords="offset points")
    axes.set_aspect("equal", adjustable="datalim")


def energy_chart(series: Sequence[Series]) -> Chart | None:
    pooled = {
        each: 100 * np.sort(np.concatenate([budget_shares(table) for table in tables]))
        for each, tables in tables_by_series(series, hierarchy).items()
    }
    percents, look = {each: p for each, p in pooled.items() if len(p)}, looks(series)
    if not percents:
        return None
    legend = [(Line2D([], [], **look[each]), each.label) for each in percents]
    figure, (axes,) = canvas.panels(1, 2.2, left_in=0.7, legend=legend)
    for each, percent in percents.items():
        ranks = 100 * (np.arange(len(percent)) + 0.5) / len(percent)
        step = 1 + (len(percent) - 1) // MOST_MARKED_DEVICES
        axes.plot(ranks, percent, markersize=3, markevery=step, linewidth=0.8, **look[each])
    axes.axhline(100, color="black", linewidth=0.8, linestyle="--", zorder=3)
    axes.set(xlabel="Devices, from the lowest to the highest (%)", xlim=(0, 100))
    axes.set(ylabel="Mean energy (% of the budget)", ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.grid()
    caption = (
        "Each device's mean energy over the rounds in which it was polled, attached or not, with "
        "a series' runs pooled. The dashed line is the budget."
    )
    return Chart("Energy against the budget", caption, figure)


def latency_chart(series: Sequence[Series]) -> Chart | None:
    curves = {
        each: [table.groupby("round")["latency_s"].first() for table in tables]
        for each, tables in tables_by_series(series, hierarchy).items()
        if any(table["latency_s"].notna().any() for table in tables)
    }
    if not curves:
        return None
    look, all_s = looks(series), {each: pd.concat(runs) for each, runs in curves.items()}
    legend = [
        (Line2D([], [], **look[each]), f"{each.label} (mean {number_text(all_s[each].mean())} s)")
        for each in curves
    ]
    figure, (axes,) = canvas.panels(1, 2.2, left_in=0.7, legend=legend)
    for each, runs in curves.items():
        draw_by_round(axes, runs, look[each])
    least_s, most_s = pd.concat(all_s.values()).agg(["min", "max"])
    if least_s > 0 and most_s / least_s > canvas.LOG_RATIO:
        axes.set(yscale="log", ylabel="Latency (s, log scale)")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set(ylabel="Latency (s)", ylim=(0, 1.05 * most_s or 1))
    axes.set_xlabel("Round")
    caption = f"The length of each cloud round. {BY_ROUND}"
    return Chart("Latency per round", caption, figure)
