"""The page's small print: how to read the table, the rounds' notes, the settings and the runs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dtfl_flower.report.comparison import BASELINE
from dtfl_flower.report.series import BOUND, Series, is_default, setting_text, short_setting
from dtfl_flower.report.tables import TextTable
from dtfl_flower.report.tasks import task

MOST_NOTES = 40
MOST_LISTED_ROUNDS = 8
LONGEST_NOTE = 400


def remarks(series: Sequence[Series], comparison: pd.DataFrame) -> Iterator[str]:
    """Yield what a reader must know before quoting the main table."""
    if len({each.clock for each in series}) > 1:
        yield "Times are wall time on real fleets, and simulated time on the others."
    else:
        yield f"Times are {series[0].clock} time."
    if comparison["runs"].max() > 1:
        yield "Values are medians over seeds; a missed target counts as an infinite time."
    if any(np.isinf(each.finals(each.metric)).any() for each in series):
        yield "A run whose model has diverged counts as the worst."
    baselines = set(comparison["baseline"]) - {""}
    if len(baselines) == 1:
        yield f"Speed-ups are against {baselines.pop()}."
    elif baselines:
        yield f"Speed-ups are against {BASELINE}, or else the slowest series to reach the target."
    if comparison["speed_up_is_lower_bound"].any():
        yield "A speed-up with > is a lower bound: its baseline stopped short of the target."
    tasks = [task(each) for each in series]
    keys = dict.fromkeys(key for each in tasks for key in each)
    if differing := [key for key in keys if len({each.get(key) for each in tasks}) > 1]:
        yield (
            f"The series differ in {', '.join(differing)}. Only those that agree on these get "
            "speed-ups against each other."
        )
    if any(each.strategy == BOUND for each in series):
        yield f"The {BOUND} knows the fleet's future: it is a bound, and cannot be deployed."
    for each in series:
        if len(set(each.seeds)) < len(each.runs):
            yield f"Some runs of {each.label} share a seed, so they are not independent."
        if each.repeats:
            yield f"Runs of {each.label} that share a seed and their results count once."


def notes_table(series: Sequence[Series], names: Mapping[Path, str]) -> tuple[TextTable, int]:
    """Return each run's distinct notes, and how many more there are."""
    rows: list[tuple[int, list[str]]] = []
    for run in (run for each in series for run in each.runs):
        rounds_by_note: dict[str, list[int]] = {}
        for number, note in zip(run.rounds["round"], run.rounds["note"], strict=True):
            if isinstance(note, str) and note:
                rounds_by_note.setdefault(note, []).append(int(number))
        for rank, (note, rounds) in enumerate(rounds_by_note.items()):
            listed = ", ".join(map(str, rounds[:MOST_LISTED_ROUNDS]))
            if len(rounds) > MOST_LISTED_ROUNDS:
                listed += f" and {len(rounds) - MOST_LISTED_ROUNDS:,} more"
            text = note if len(note) <= LONGEST_NOTE else f"{note[:LONGEST_NOTE]}…"
            rows.append((rank, [names[run.folder], listed, text]))
    # Every run's first notes come before any run's later ones, so that none crowds out the rest.
    kept = sorted(sorted(range(len(rows)), key=lambda index: rows[index][0])[:MOST_NOTES])
    table = TextTable(["Run", "Rounds", "Note"], [rows[index][1] for index in kept], (0, 1, 2))
    return table, len(rows) - len(kept)


def shared_settings(series: Sequence[Series]) -> list[str]:
    """Return the settings that differ from the defaults, and on which all the series agree."""
    return [text for key, text in _changed(series[0], series) if _is_shared(key, series)]


def runs_table(series: Sequence[Series], names: Mapping[Path, str]) -> TextTable:
    rows = [
        [
            each.label,
            ", ".join(text for key, text in _changed(each, series) if not _is_shared(key, series)),
            ", ".join(
                f"{names[r.folder]} ({s})" for r, s in zip(each.runs, each.seeds, strict=True)
            ),
        ]
        for each in series
    ]
    header = ["Series", "Its own settings", "Folders (seed)"]
    kept = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return TextTable([header[c] for c in kept], [[row[c] for c in kept] for row in rows], (0, 1, 2))


def _changed(own: Series, series: Sequence[Series]) -> list[tuple[str, str]]:
    among = [each.settings for each in series]
    return [
        (key, f"{key}={short_setting(key, own.settings, among)}")
        for key in own.settings
        if key != "strategy" and not is_default(key, own.settings)
    ]


def _is_shared(key: str, series: Sequence[Series]) -> bool:
    return len({setting_text(each.settings.get(key)) for each in series}) == 1
