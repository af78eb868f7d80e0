"""What became of each device's invitation, round by round."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from dtfl_flower.records.rows import OUTCOMES
from dtfl_flower.report.charts import canvas
from dtfl_flower.report.charts.canvas import OUTCOME_COLOURS, Chart
from dtfl_flower.report.measures import MOST_DEVICES, MOST_ROUNDS, Timeline, timeline
from dtfl_flower.report.series import Series
from dtfl_flower.report.tables import printable

MOST_PANELS = 24
MOST_DEVICE_NAMES = 15
LONGEST_DEVICE_NAME = 24


def timeline_chart(series: Sequence[Series]) -> Chart | None:
    shown = {each: grid for each in series[:MOST_PANELS] if (grid := timeline(each.runs[0]))}
    if not shown:
        return None
    seen = np.unique(np.concatenate([grid.outcomes.ravel() for grid in shown.values()]))
    legend = [(Patch(color=OUTCOME_COLOURS[o]), o) for i, o in enumerate(OUTCOMES) if i in seen]
    if len(shown) == 1:
        (grid,) = shown.values()
        step = math.ceil(len(grid.devices) / MOST_DEVICE_NAMES)
        names = [_short(name) for name in grid.devices[::step]]
        left_in = canvas.width_in(names) + 0.45
        figure, panels = canvas.panels(1, 0.3 + 0.16 * len(names), left_in=left_in, legend=legend)
        panels[0].set_yticks(range(0, len(grid.devices), step), names)
        columns = 1
    else:
        columns = 2 if len(shown) in (2, 4) else 3
        titles = [canvas.wrapped(each.label, 96 // columns) for each in shown]
        figure, panels = canvas.panels(
            columns,
            3.6 / columns,
            rows=math.ceil(len(shown) / columns),
            left_in=0.3,
            gap_in=0.25,
            top_in=0.12 + canvas.most_lines(titles) * canvas.LINE_IN,
            legend=legend,
        )
        for axes, title in zip(panels, titles, strict=False):
            axes.set(title=title, yticks=[])
    for axes, grid in zip(panels, shown.values(), strict=False):
        _draw(axes, grid)
    for axes in panels[::columns]:
        axes.set_ylabel("Device")
    for axes in panels[len(shown) :]:
        axes.remove()
    return Chart("Devices by round", _caption(series, list(shown.values())), figure)


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= LONGEST_DEVICE_NAME else f"{name[: LONGEST_DEVICE_NAME - 1]}…"


def _draw(axes: Axes, grid: Timeline) -> None:
    devices, rounds = grid.outcomes.shape
    axes.imshow(
        grid.outcomes,
        cmap=ListedColormap([OUTCOME_COLOURS[outcome] for outcome in OUTCOMES]),
        vmin=-0.5,
        vmax=len(OUTCOMES) - 0.5,
        aspect="auto",
        interpolation="nearest",
        extent=(grid.first_round - 0.5, grid.first_round + rounds - 0.5, devices - 0.5, -0.5),
    )
    canvas.scale_x(axes, 0, 1, whole=True)
    axes.set_xlabel("Round")


def _caption(series: Sequence[Series], grids: Sequence[Timeline]) -> str:
    sentences = ["A row is a device that was invited at least once; white means not invited."]
    if any(len(each.runs) > 1 for each in series):
        sentences.append("Each series shows its lowest seed.")
    if any(grid.has_repeats for grid in grids):
        sentences.append("A device invited several times in a round shows a loss if it had any.")
    if any(grid.is_cut_short for grid in grids):
        sentences.append(f"Only the first {MOST_ROUNDS} rounds are shown.")
    if (most := max(grid.invited_devices for grid in grids)) > MOST_DEVICES:
        count = f"{most:,}" if len(grids) == 1 else f"up to {most:,}"
        sentences.append(f"Only an even sample of {MOST_DEVICES} of {count} devices is shown.")
    if len(series) > MOST_PANELS:
        sentences.append(f"Only the first {MOST_PANELS} of {len(series)} series are shown.")
    return " ".join(sentences)
