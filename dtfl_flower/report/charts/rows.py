"""Figures with a row for each series, which stay legible however many there are."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from dtfl_flower.config.metrics import ACCURACY, Metric
from dtfl_flower.report.charts import canvas
from dtfl_flower.report.charts.canvas import OUTCOME_COLOURS, Chart, looks
from dtfl_flower.report.comparison import compare, times_to_target_s
from dtfl_flower.report.measures import outcome_shares, pooled
from dtfl_flower.report.series import Series
from dtfl_flower.report.tables import printable, speed_up_text, time_text

Measure = tuple[str, str, float]
"""A summary's key, its axis label, and the factor to that label's unit."""

COSTS: tuple[Measure, ...] = (
    ("energy_j", "Energy (kJ)", 1e-3),
    ("bytes_up", "Upload (MB)", 1e-6),
    ("bytes_down", "Download (MB)", 1e-6),
)
EQUITY: tuple[Measure, ...] = (
    ("fairness", "Fairness (Jain's index)", 1),
    ("worst_class_accuracy", "Worst-class accuracy (%)", 100),
)
_MEDIANS = "Bars are medians over seeds, and dots are single runs."


def _rows(
    series: Sequence[Series],
    columns: int,
    right_in: float = 0.25,
    legend: Sequence[tuple[Artist, str]] = (),
) -> tuple[Figure, list[Axes]]:
    return labelled_rows([each.label for each in series], columns, right_in, legend)


def labelled_rows(
    labels: Sequence[str],
    columns: int,
    right_in: float = 0.25,
    legend: Sequence[tuple[Artist, str]] = (),
    row_in: float = 0.21,
) -> tuple[Figure, list[Axes]]:
    labels = [canvas.wrapped(label, 38) for label in labels]
    height_in = 0.1 + len(labels) * max(row_in, canvas.most_lines(labels) * canvas.LINE_IN)
    left_in = min(3.5, canvas.width_in(labels) + 0.2)
    figure, panels = canvas.panels(
        columns, height_in, left_in=left_in, right_in=right_in, gap_in=0.3, legend=legend
    )
    for axes in panels:
        axes.set(ylim=(len(labels) - 0.4, -0.6), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(7 - columns, steps=[1, 2, 5, 10]))
        axes.grid(axis="x")
    panels[0].set_yticks(range(len(labels)), labels)
    return figure, panels


def target_chart(series: Sequence[Series]) -> Chart | None:
    look, aiming = looks(series), [each for each in series if each.target is not None]
    if sum(len(each.runs) for each in aiming) < 2:
        return None
    several_targets = len({(each.metric, each.target) for each in aiming}) > 1
    verdicts = [
        _verdict(row, each.metric if several_targets else None)
        for each, row in zip(aiming, compare(aiming).itertuples(), strict=True)
    ]
    figure, (axes,) = _rows(aiming, 1, right_in=canvas.width_in(verdicts) + 0.2)
    axes.grid(axis="y")
    drawn_s: list[float] = []
    for row, (each, verdict) in enumerate(zip(aiming, verdicts, strict=True)):
        times_s, colour = times_to_target_s(each), look[each]["color"]
        reached_s = times_s[np.isfinite(times_s)]
        stopped_s = each.measured("clock_s")[np.isinf(times_s)]
        axes.plot(reached_s, [row] * len(reached_s), "-o", color=colour, markersize=3)
        axes.plot(stopped_s, [row] * len(stopped_s), ">", color=colour, markerfacecolor="none")
        if math.isfinite(median_s := np.median(times_s)):
            axes.plot(median_s, row, "|", color="black", markersize=10, markeredgewidth=1.3)
        axes.text(1.02, row, verdict, transform=axes.get_yaxis_transform(), va="center")
        drawn_s += [*reached_s, *stopped_s]
    is_log = canvas.scale_x(axes, min(drawn_s), max(drawn_s))
    if not is_log:
        axes.set_xlim(0, 1.05 * max(drawn_s) or 1)
    axes.set_xlabel(f"{canvas.clock_name(aiming)} to target (s{', log scale' if is_log else ''})")
    caption = (
        "Dots are runs that reached the target, and the black stroke is the median of all runs. A "
        "hollow arrow marks where a run stopped without reaching it. On the right: the median, "
        "any speed-up, and how many runs reached the target."
    )
    return Chart("Time to target", caption, figure)


def _verdict(row: Any, named: Metric | None) -> str:
    """The target is spelt out if its metric is `named`."""
    parts = [time_text(row.time_to_target_s) + (" s" if row.time_to_target_s < math.inf else "")]
    if not math.isnan(row.speed_up):
        parts.append(speed_up_text(row))
    label = f" {printable(named.label)}" if named and named != ACCURACY else ""
    target = f"{label} {named.target_text(row.target)}" if named else ""
    return ", ".join([*parts, f"{row.reached:.0f}/{row.runs} reached{target}"])


def losses_chart(series: Sequence[Series]) -> Chart | None:
    shares = [outcome_shares(each.runs) for each in series]
    causes = [c for c in OUTCOME_COLOURS if c != "completed" and any(s[c] for s in shares)]
    if not causes:
        return None
    legend = [(Patch(color=OUTCOME_COLOURS[cause]), cause) for cause in causes]
    figure, (axes,) = _rows(series, 1, legend=legend)
    lost = np.zeros(len(series))
    for cause in causes:
        percent = np.array([100 * each[cause] for each in shares])
        axes.barh(range(len(series)), percent, 0.7, left=lost, color=OUTCOME_COLOURS[cause])
        lost = lost + percent
    for row, total in enumerate(lost):
        axes.text(total + 0.01 * lost.max(), row, f"{total:.1f}", va="center")
    axes.set(xlim=(0, 1.1 * lost.max()), xlabel="Lost updates (% of invitations)")
    caption = "Invitations whose update was never aggregated, pooled over a series' runs."
    return Chart("Lost updates by cause", caption, figure)


def costs_chart(series: Sequence[Series]) -> Chart | None:
    caption = f"Totals over the fleet until each run stopped, at the target or not. {_MEDIANS}"
    figure = _medians(series, COSTS)
    return Chart("Energy and bytes", caption, figure) if figure else None


def equity_chart(series: Sequence[Series]) -> Chart | None:
    title, caption = "Fairness", "Fairness is 1 when every device contributed equally many updates."
    if any(len(each.measured("worst_class_accuracy")) for each in series):
        title += " and the worst class"
        caption += " Worst-class accuracy is the final model's."
    figure = _medians(series, EQUITY)
    return Chart(title, f"{caption} {_MEDIANS}", figure) if figure else None


def _medians(series: Sequence[Series], measures: Sequence[Measure]) -> Figure | None:
    measures = [m for m in measures if any(each.measured(m[0]).any() for each in series)]
    if not measures or sum(len(each.runs) for each in series) < 2:
        return None
    look, (figure, panels) = looks(series), _rows(series, len(measures))
    for axes, (key, label, factor) in zip(panels, measures, strict=True):
        for row, each in enumerate(series):
            values = factor * each.measured(key)
            if len(values):
                axes.barh(row, np.median(values), 0.7, color=look[each]["color"], alpha=0.7)
            if len(values) > 1:
                axes.plot(values, [row] * len(values), "o", color="black", markersize=2)
        axes.set(xlabel=label, xlim=(0, None))
    return figure


def allocation_chart(series: Sequence[Series]) -> Chart | None:
    labels = {
        "pruning_ratio": "Pruning ratio (% removed)",
        "bandwidth_share": "Bandwidth share (% of the band)",
    }
    percents = {column: [100 * pooled(each.runs, column) for each in series] for column in labels}
    columns = [column for column in labels if any(v.any() for v in percents[column])]
    if not columns:
        return None
    look, (figure, panels) = looks(series), _rows(series, len(columns))
    for axes, column in zip(panels, columns, strict=True):
        for row, (each, values) in enumerate(zip(series, percents[column], strict=True)):
            if len(values):
                low, lower, median, upper, high = np.percentile(values, (5, 25, 50, 75, 95))
                colour = look[each]["color"]
                axes.plot([low, high], [row, row], color=colour, linewidth=1)
                axes.plot([lower, upper], [row, row], color=colour, lw=7, solid_capstyle="butt")
                axes.plot(median, row, "|", color="black", markersize=10, markeredgewidth=1.3)
        most = max(1, axes.get_xlim()[1])
        axes.set(xlabel=labels[column], xlim=(-0.03 * most, most))
    caption = (
        "Over all invitations: the median (black stroke), the middle half (box) and the 5th to "
        "95th percentile (line)."
    )
    return Chart("Pruning ratios and bandwidth shares", caption, figure)
