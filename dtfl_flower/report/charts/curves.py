"""Figures with a line for each series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from dtfl_flower.report.charts.canvas import Chart, clock_name, looks, panels, scale_x
from dtfl_flower.report.measures import Band, accuracy_band, calibration
from dtfl_flower.report.series import Series

FEW_INVITATIONS = 10
BY_ROUND = "Over several seeds, a line is the median and its band the range."


def accuracy_chart(series: Sequence[Series]) -> Chart | None:
    look = looks(series)
    by_time, by_round = (
        {each: band for each in series if (band := accuracy_band(each.runs, against))}
        for against in ("clock_s", "round")
    )
    if not by_time:
        return None
    legend = [(Line2D([], [], **look[each]), each.label) for each in by_time]
    figure, (left, right) = panels(2, 2.2 if len(series) < 8 else 3.0, legend=legend)
    targets = {each.target_accuracy for each in series} - {0}
    opacity = 0.18 if len(series) < 8 else 0.07
    for axes, bands in ((left, by_time), (right, by_round)):
        for each, band in bands.items():
            _draw_band(axes, band, look[each], opacity)
        for target in targets:
            axes.axhline(100 * target, color="#777777", linewidth=0.7, linestyle="--", zorder=1)
        axes.set_ylabel("Test accuracy (%)")
        axes.grid()
    first_s, last_s = min(b.x[0] for b in by_time.values()), max(b.x[-1] for b in by_time.values())
    is_log = scale_x(left, first_s, last_s)
    left.set_xlabel(f"{clock_name(series)} (s{', log scale' if is_log else ''})")
    scale_x(right, 0, 1, whole=True)
    right.set_xlabel("Round")
    caption = ["Each evaluation holds until the next."]
    if any(len(each.runs) > 1 for each in series):
        caption.append("Lines are medians over seeds, and bands span the lowest to the highest.")
    if any(band.first_end < band.x[-1] for band in by_time.values()):
        caption.append("A line turns dotted once a seed has stopped and is held at its last value.")
    if targets:
        caption.append("A dashed line marks the target.")
    return Chart("Accuracy", " ".join(caption), figure)


def _draw_band(axes: Axes, band: Band, look: dict[str, Any], opacity: float) -> None:
    colour, measured, held = look["color"], band.x <= band.first_end, band.x >= band.first_end
    if np.any(band.low < band.high):
        low, high = 100 * band.low, 100 * band.high
        axes.fill_between(band.x, low, high, step="post", color=colour, alpha=opacity, linewidth=0)
    x, percent = band.x[measured], 100 * band.median[measured]
    marked = sorted({round(share * (len(x) - 1)) for share in (0.1, 0.4, 1)}) if len(x) else []
    axes.plot(x, percent, drawstyle="steps-post", markevery=marked, **look)
    if band.first_end < band.x[-1]:
        marker = None if len(x) else look["marker"]
        x, percent = band.x[held], 100 * band.median[held]
        axes.plot(x, percent, drawstyle="steps-post", linestyle=":", color=colour, marker=marker)


def draw_by_round(axes: Axes, runs: Sequence[pd.Series], look: dict[str, Any]) -> None:
    """Draw the median and range of some runs' values, each indexed by round."""
    table = pd.concat(runs, axis=1).sort_index().dropna(how="all")
    rounds, low, high = table.index.to_numpy(float), table.min(axis=1), table.max(axis=1)
    if (low < high).any():
        axes.fill_between(rounds, low, high, color=look["color"], alpha=0.15, linewidth=0)
    axes.plot(rounds, table.median(axis=1), markevery=max(1, len(table) // 5), **look)
    scale_x(axes, 0, 1, whole=True)
    axes.grid(True)


def calibration_chart(series: Sequence[Series]) -> Chart | None:
    look = looks(series)
    curves = {each: curve for each in series if (curve := calibration(each.runs))}
    if not curves:
        return None
    legend = [
        (Line2D([], [], **look[each]), f"{each.label} (gap {100 * curve.error:.1f} points)")
        for each, curve in curves.items()
    ]
    figure, (axes,) = panels(1, 2.4, left_in=2.1, right_in=1.9, legend=legend)
    axes.plot([0, 100], [0, 100], color="#777777", linewidth=0.7, linestyle="--")
    for each, curve in curves.items():
        x, y, few = 100 * curve.predicted, 100 * curve.observed, curve.counts < FEW_INVITATIONS
        axes.plot(x[~few], y[~few], **look[each])
        axes.plot(x[few], y[few], linestyle="", markerfacecolor="none", **look[each])
    axes.set(xlabel="Predicted chance of finishing (%)", ylabel="Finished (%)")
    axes.set(xlim=(-3, 103), ylim=(-3, 103))
    axes.grid()
    caption = (
        "Invited devices in ten bins of predicted probability; a calibrated predictor lies on the "
        f"diagonal. Hollow marks hold fewer than {FEW_INVITATIONS} invitations. The gap is the "
        "mean distance from the diagonal, by invitation. Devices that were not invited have no "
        "outcome, and rejected or discarded updates are left out."
    )
    return Chart("The predictor's calibration", caption, figure)
