"""The figures' shared look, layout and file formats.

Margins are worked out here in inches, since matplotlib's layout engines draw every figure again.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from dtfl_flower.config.metrics import Metric
from dtfl_flower.report.series import BOUND, Series
from dtfl_flower.report.tables import printable
from twins.base.arrays import Floats

WIDTH_IN = 7.0
FONT_PT = 8
LINE_IN = 1.2 * FONT_PT / 72
LOG_RATIO = 30
LEAST_R2 = -1
# Okabe and Ito's colours. Seven colours against six markers give 42 different looks.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
MARKERS = "os^DvP"
OUTCOME_COLOURS = {
    "completed": "#B5D4E9",
    "late": "#D55E00",
    "offline": "#000000",
    "battery": "#F0E442",
    "memory": "#CC79A7",
    "error": "#0072B2",
    "rejected": "#009E73",
    "discarded": "#888888",
}
_STYLE: dict[Any, Any] = {
    "font.size": FONT_PT,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "dtfl",
    "axes.titlesize": FONT_PT,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
}
_UNDATED: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: Figure

    def encoded(self, file_format: str) -> bytes:
        buffer, dpi = io.BytesIO(), 200 if file_format == "svg" else 300
        self.figure.savefig(buffer, format=file_format, dpi=dpi, metadata=_UNDATED[file_format])
        return buffer.getvalue()


@contextmanager
def paper_style() -> Iterator[None]:
    """Draw and save inside this. It sets the user's matplotlibrc aside, which may turn TeX on."""
    defaults: dict[Any, Any] = {k: v for k, v in mpl.rcParamsDefault.items() if k != "backend"}
    with mpl.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def looks(series: Sequence[Series]) -> dict[Series, dict[str, Any]]:
    """Give each series the colour and marker that it keeps in every figure."""
    look = {
        each: {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}
        for index, each in enumerate(series)
    }
    if bounds := [each for each in series if each.strategy == BOUND]:
        look[bounds[0]] = {"color": "#000000", "marker": "x"}
    return look


def wrapped(text: str, width: int = 44) -> str:
    return textwrap.fill(printable(text), width, break_on_hyphens=False)


def width_in(texts: Sequence[str]) -> float:
    font, lines = FontProperties(size=FONT_PT), [n for text in texts for n in text.splitlines()]
    widths_pt = (text_to_path.get_text_width_height_descent(n, font, False)[0] for n in lines)
    return max(widths_pt, default=0) / 72


def most_lines(texts: Sequence[str]) -> int:
    return max((text.count("\n") + 1 for text in texts), default=1)


def panels(
    columns: int,
    height_in: float,
    *,
    rows: int = 1,
    left_in: float = 0.6,
    right_in: float = 0.2,
    gap_in: float = 0.65,
    top_in: float = 0.12,
    legend: Sequence[tuple[Artist, str]] = (),
) -> tuple[Figure, list[Axes]]:
    """Return a page-wide figure of equal panels, `height_in` high each, above any legend."""
    labels = [wrapped(label, 48) for _, label in legend]
    legend_columns = max(1, min(len(labels), int((WIDTH_IN - 0.1) / (width_in(labels) + 0.55))))
    entry_lines = [label.count("\n") + 1.35 for label in labels]
    tallest_lines = max(column.sum() for column in np.array_split(entry_lines, legend_columns))
    legend_in = tallest_lines * LINE_IN + (0.1 if labels else 0)
    row_in = top_in + height_in + 0.47
    total_in = rows * row_in + legend_in
    panel_in = (WIDTH_IN - left_in - right_in - (columns - 1) * gap_in) / columns
    figure = Figure(figsize=(WIDTH_IN, total_in))
    axes = [
        figure.add_axes(
            (
                (left_in + column * (panel_in + gap_in)) / WIDTH_IN,
                1 - (row * row_in + top_in + height_in) / total_in,
                panel_in / WIDTH_IN,
                height_in / total_in,
            )
        )
        for row in range(rows)
        for column in range(columns)
    ]
    if legend:
        drawn = figure.legend(
            [handle for handle, _ in legend],
            ["series"] * len(labels),
            loc="upper center",
            bbox_to_anchor=(0.5, legend_in / total_in),
            borderaxespad=0,
            columnspacing=1.5,
            ncols=legend_columns,
        )
        # Set afterwards, as some versions of matplotlib drop labels that start with "_".
        for text, label in zip(drawn.get_texts(), labels, strict=True):
            text.set_text(label)
    return figure, axes


def facets(
    titles: Sequence[str],
    x_label: str,
    y_label: str,
    legend: Sequence[tuple[Artist, str]],
    *,
    square: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Return a titled panel for each of `titles`, up to three abreast."""
    columns = 2 if len(titles) == 4 else min(3, len(titles))
    margin_in = 1.3 if square and columns == 1 else 0.0
    panel_in = (WIDTH_IN - 0.8 - 2 * margin_in - 0.5 * (columns - 1)) / columns
    titles = [wrapped(title, int(16 * panel_in)) for title in titles]
    figure, axes = panels(
        columns,
        panel_in if square else min(panel_in, 2.0),
        rows=math.ceil(len(titles) / columns),
        left_in=0.6 + margin_in,
        right_in=0.2 + margin_in,
        gap_in=0.5,
        top_in=0.15 + most_lines(titles) * LINE_IN,
        legend=legend,
    )
    for index, (each, title) in enumerate(zip(axes, titles, strict=False)):
        each.set(title=title, xlabel=x_label, ylabel="" if index % columns else y_label)
    for spare in axes[len(titles) :]:
        spare.remove()
    return figure, axes[: len(titles)]


def scale_x(axes: Axes, least: float, most: float, *, whole: bool = False) -> bool:
    """Use a log axis if the range calls for one, and say whether it did."""
    is_log = least > 0 and most / least > LOG_RATIO
    if is_log:
        axes.set_xscale("log")
        steps = (1, 3) if most / least < 500 else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=steps, numticks=7))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    return is_log


def scale_metric(axes: Axes, along: Literal["x", "y"], metric: Metric, values: Floats) -> None:
    """Label an axis, and keep an untrained or diverging model from flattening the rest."""
    values, axis = values[np.isfinite(values)], axes.xaxis if along == "x" else axes.yaxis
    least, most = (values.min(), values.max()) if len(values) else (0, 0)
    is_log = metric.lower_is_better and 0 < LOG_RATIO * least < most
    if is_log:
        axes.set(**{f"{along}scale": "log"})
        axis.set_minor_locator(NullLocator())
    elif metric.name == "r2" and least < LEAST_R2 < most:
        axes.set(**{f"{along}lim": (LEAST_R2, 1)})
    tiny = 0 if is_log else 1e-9 * max(abs(least), abs(most))  # A tick at 0 may be rounded.
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{0 if abs(value) < tiny else value:,.6g}")
    )
    axis.set_label_text(
        printable(f"Test {metric.label}{metric.unit}{', log scale' * bool(is_log)}")
    )


def clock_name(series: Sequence[Series]) -> str:
    return " or ".join(sorted({each.clock for each in series})).capitalize() + " time"
