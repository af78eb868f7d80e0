"""How the final model's metric is spread over the devices."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from dtfl_flower.report import optional_tables
from dtfl_flower.report.charts.canvas import Chart, looks, panels, scale_metric
from dtfl_flower.report.measures import LARGEST_DRAWN
from dtfl_flower.report.series import Series

FEW_DEVICES = 30
STYLES = {"metric": "-", "fine_tuned_metric": "--"}


def devices_chart(series: Sequence[Series]) -> Chart | None:
    found = optional_tables.tables_by_series(series, optional_tables.devices)
    if not found:
        return None
    look, metrics = looks(series), list(dict.fromkeys(each.metric for each in found))
    legend = [(Line2D([], [], color=look[each]["color"]), each.label) for each in found]
    figure, grid = panels(1, 2.0, rows=len(metrics), left_in=1.6, right_in=1.4, legend=legend)
    for axes, metric in zip(grid, metrics, strict=True):
        shown = []
        for each, column in product((each for each in found if each.metric == metric), STYLES):
            values = np.sort(pd.concat(found[each])[column].dropna().to_numpy(float))
            shares = 100 * np.arange(1, len(values) + 1) / max(1, len(values))
            drawn = np.abs(values) < LARGEST_DRAWN
            shown.append(x := metric.scale * values[drawn])
            style = STYLES[column] + "." * (len(x) < FEW_DEVICES)
            axes.step(x, shares[drawn], style, where="post", color=look[each]["color"])
        scale_metric(axes, "x", metric, np.concatenate(shown))
        axes.set(ylabel="Devices at or below it (%)", ylim=(0, 103))
        axes.grid()
    caption = "The final model on each device's held-out examples, pooled over a series' runs."
    if any(table.fine_tuned_metric.notna().any() for own in found.values() for table in own):
        caption += " A dashed line is after fine-tuning on the device."
    if any(run.summary.get("device_examples") == "dealt" for each in found for run in each.runs):
        caption += " Where the test set names no clients, it was dealt out by each device's labels."
    return Chart("On each device", caption, figure)
