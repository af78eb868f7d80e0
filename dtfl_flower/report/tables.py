"""Spells the main table for people, and writes it as CSV, Markdown and LaTeX."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from dtfl_flower.config.metrics import ACCURACY, Metric, metric_named
from dtfl_flower.records.devices import SPREAD_KEYS
from dtfl_flower.records.tables import table_bytes

EMPTY = "\N{EN DASH}"
TIMES = "\N{MULTIPLICATION SIGN}"
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # Else options of the `\\` before.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    EMPTY: "--",
    TIMES: r"$\times$",
    "²": "$^2$",
}
SPREAD_TITLES = ("Median device", "Worst tenth", "Fine-tuned median", "Fine-tuned worst tenth")
Column = tuple[str, str, Callable[[Any], str]]
"""A heading, the key without which a cell is empty, and how to spell a row's cell."""


@dataclass(frozen=True)
class TextTable:
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)
    """These align left; the rest hold numbers."""


def printable(text: str) -> str:
    """Spell out line breaks and control characters, which would break a row or an SVG."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number_text(value: float) -> str:
    """Keep three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"


def time_text(time_s: float) -> str:
    return "missed" if math.isinf(time_s) else number_text(time_s)


def speed_up_text(row: Any) -> str:
    return f"{'> ' if row.speed_up_is_lower_bound else ''}{row.speed_up:.2f}{TIMES}"


def _range_text(row: Any) -> str:
    ends = dict.fromkeys(map(time_text, (row.time_to_target_min_s, row.time_to_target_max_s)))
    return " to ".join(ends)


def _metric(row: Any) -> Metric:
    return metric_named(row.metric, row.lower_is_better)


def watched_metrics(comparison: pd.DataFrame) -> list[Metric]:
    return list(dict.fromkeys(map(_metric, comparison.itertuples())))


def heading(metric: Metric) -> str:
    return printable(metric.title + metric.unit)


def _final_column(metric: Metric) -> Column:
    key = f"final_{metric.name}"
    return heading(metric), key, lambda row: metric.number(row[key])


def readable(comparison: pd.DataFrame) -> TextTable:
    """Round the numbers, and leave out the columns that say nothing."""
    repeats, baselines = comparison["runs"].max() > 1, set(comparison["baseline"]) - {""}
    watched = watched_metrics(comparison)
    unit = watched[0].unit if len(watched) == 1 else ""

    def named(row: Any, number: str) -> str:
        """A column that holds several metrics says which."""
        own = _metric(row)
        return (
            number if len(watched) == 1 else printable(f"{own.label} {number}{'%' * own.percent}")
        )

    def spread_column(title: str, key: str) -> Column:
        return title + unit, key, lambda r: named(r, _metric(r).number(r[key]))

    columns: list[Column | None] = [
        ("Series", "series", lambda r: printable(r.series)),
        ("Runs", "runs", lambda r: str(r.runs)) if repeats else None,
        (f"Target{unit}", "target", lambda r: named(r, f"{_metric(r).scale * r.target:g}")),
        ("Reached", "reached", lambda r: f"{r.reached:.0f}/{r.runs}"),
        ("Time to target (s)", "time_to_target_s", lambda r: time_text(r.time_to_target_s)),
        ("Range (s)", "time_to_target_s", _range_text) if repeats else None,
        ("Speed-up", "speed_up", speed_up_text),
        ("Against", "speed_up", lambda r: printable(r.baseline)) if len(baselines) > 1 else None,
        *map(_final_column, dict.fromkeys([*watched, ACCURACY])),
        *(spread_column(title, key) for title, key in zip(SPREAD_TITLES, SPREAD_KEYS, strict=True)),
        (
            "Worst class (%)",
            "worst_class_accuracy",
            lambda r: f"{100 * r.worst_class_accuracy:.1f}",
        ),
        ("Rounds", "rounds", lambda r: f"{r.rounds:,.1f}".removesuffix(".0")),
        ("Run time (s)", "clock_s", lambda r: number_text(r.clock_s)),
        ("Lost (%)", "lost_share", lambda r: f"{100 * r.lost_share:.1f}"),
        ("Energy (kJ)", "energy_j", lambda r: number_text(r.energy_j / 1e3)),
        ("Up (MB)", "bytes_up", lambda r: number_text(r.bytes_up / 1e6)),
        ("Down (MB)", "bytes_down", lambda r: number_text(r.bytes_down / 1e6)),
        ("Fairness", "fairness", lambda r: f"{r.fairness:.2f}"),
    ]
    # Real fleets record no bytes, and a zero would pass for a measurement.
    known = comparison.replace({"bytes_up": {0: math.nan}, "bytes_down": {0: math.nan}})
    shown = [column for column in columns if column and known[column[1]].notna().any()]
    header = [title for title, _, _ in shown]
    rows = [
        [EMPTY if pd.isna(row[key]) else spell(row) for _, key, spell in shown]
        for _, row in known.iterrows()
    ]
    names = tuple(i for i, title in enumerate(header) if title in ("Series", "Against"))
    return TextTable(header, rows, names)


def as_csv(comparison: pd.DataFrame) -> str:
    return table_bytes([list(comparison.columns), *comparison.itertuples(index=False)]).decode()


def as_markdown(table: TextTable) -> str:
    def line(cells: list[str]) -> str:
        escaped = (re.sub(r"[\\`*_\[\]<>|&~$!#@:]", r"\\\g<0>", cell) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = "|".join(":--" if i in table.text_columns else "--:" for i in range(len(table.header)))
    return f"{line(table.header)}|{rule}|\n{''.join(map(line, table.rows))}"


def as_latex(table: TextTable) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"

    alignment = "".join("l" if i in table.text_columns else "r" for i in range(len(table.header)))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
