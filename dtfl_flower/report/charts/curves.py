"""Figures with a line for each series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from dtfl_flower.config.metrics import ACCURACY
from dtfl_flower.report.charts.canvas import (
    Chart,
    clock_name,
    looks,
    panels,
    scale_metric,
    scale_x,
)
from dtfl_flower.report.measures import Band, calibration, metric_band
from dtfl_flower.report.series import Series

FEW_INVITATIONS = 10
BY_ROUND = "Over several seeds, a line is the median and its band the range."


def accuracy_chart(series: Sequence[Series]) -> Chart | None:
    return _curves([each for each in series if each.metric == ACCURACY], looks(series))


def metric_chart(series: Sequence[Series]) -> Chart | None:
    return _curves([each for each in series if each.metric != ACCURACY], looks(series))


def _curves(series: Sequence[Series], look: dict[Series, dict[str, Any]]) -> Chart | None:
    """Draw a row for each metric that is watched: against time, and against rounds."""
    by_time, by_round = (
        {each: band for each in series if (band := metric_band(each.runs, against))}
        for against in ("clock_s", "round")
    )
    if not by_time:
        return None
    metrics = list(dict.fromkeys(each.metric for each in by_time))
    legend = [(Line2D([], [], **look[each]), each.label) for each in by_time]
    height_in, rows = 2.2 if len(series) < 8 else 3.0, len(metrics)
    labels_in = 0.6 if all(metric.percent for metric in metrics) else 0.8
    figure, grid = panels(
        2, height_in, rows=rows, left_in=labels_in, gap_in=labels_in + 0.05, legend=legend
    )
    opacity = 0.18 if len(series) < 8 else 0.07
    for metric, left, right in zip(metrics, grid[::2], grid[1::2], strict=True):
        own = [each for each in by_time if each.metric == metric]
        for axes, bands in ((left, by_time), (right, by_round)):
            for each in own:
                _draw_band(axes, bands[each], metric.scale, look[each], opacity)
            for target in {each.target for each in own if each.target is not None}:
                level = metric.scale * target
                axes.axhline(level, color="#777777", linewidth=0.7, linestyle="--", zorder=1)
            ends = [end for each in own for end in (bands[each].low, bands[each].high)]
            scale_metric(axes, "y", metric, np.concatenate(ends))
            axes.grid()
        times_s = np.concatenate([by_time[each].x for each in own])
        is_log = scale_x(left, times_s.min(), times_s.max())
        left.set_xlabel(f"{clock_name(own)} (s{', log scale' if is_log else ''})")
        scale_x(right, 0, 1, whole=True)
        right.set_xlabel("Round")
    caption = ["Each evaluation holds until the next."]
    if any(len(each.runs) > 1 for each in series):
        caption.append("Lines are medians over seeds, and bands span the lowest to the highest.")
    if any(band.first_end < band.x[-1] for band in by_time.values()):
        caption.append("A line turns dotted once a seed has stopped and is held at its last value.")
    if any(np.isinf([band.low, band.high]).any() for band in by_time.values()):
        caption.append("A line or band breaks off where a model has diverged.")
    if any(each.target is not None for each in series):
        caption.append("A dashed line marks the target.")
    if lower := [metric.label for metric in metrics if metric.lower_is_better]:
        caption.append(f"Lower is better for {' and '.join(lower)}.")
    return Chart(", ".join(metric.title for metric in metrics), " ".join(caption), figure)


def _draw_band(axes: Axes, band: Band, scale: int, look: dict[str, Any], opacity: float) -> None:
    colour, measured, held = look["color"], band.x <= band.first_end, band.x >= band.first_end
    if np.any(band.low < band.high):
        low, high = scale * band.low, scale * band.high
        axes.fill_between(band.x, low, high, step="post", color=colour, alpha=opacity, linewidth=0)
    x, y = band.x[measured], scale * band.median[measured]
    marked = sorted({round(share * (len(x) - 1)) for share in (0.1, 0.4, 1)}) if len(x) else []
    axes.plot(x, y, drawstyle="steps-post", markevery=marked, **look)
    if band.first_end < band.x[-1]:
        marker = None if len(x) else look["marker"]
        x, y = band.x[held], scale * band.median[held]
        axes.plot(x, y, drawstyle="steps-post", linestyle=":", color=colour, marker=marker)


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
