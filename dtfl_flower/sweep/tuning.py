"""Picks a strategy's best setting from its runs on the tuning seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from dtfl_flower.config.schema import FIELDS
from dtfl_flower.records.outcome import final_metric, metric_of
from dtfl_flower.sweep.cells import Entrant, Setting, describe

Summary = Mapping[str, Any]
"""A run's summary.json; empty if the cell failed."""


def rank(summaries: Sequence[Summary], metric: str) -> tuple[float, ...]:
    """Lower is better. A failed cell counts as a miss, with the worst possible final value."""
    finals = list(map(_badness, summaries))
    if metric == "final_accuracy":
        return -fmean(each.get(metric) or 0.0 for each in summaries), *_pooled(finals)
    if metric == "final_metric":
        return _pooled(finals)
    times_s = [time_s for each in summaries if (time_s := each.get(metric)) is not None]
    return len(summaries) - len(times_s), fmean(times_s or [0.0]), *_pooled(finals)


def _badness(summary: Summary) -> float:
    return metric_of(summary).badness(final_metric(summary))


def _pooled(finals: Sequence[float]) -> tuple[float, float]:
    """Fewer failed or diverged cells come first, and then the mean of the others."""
    sound = [each for each in finals if each < math.inf]
    return len(finals) - len(sound), fmean(sound or [0.0])


def choose(
    entrant: Entrant, summaries: Mapping[str, Summary], metric: str
) -> tuple[Setting | None, list[str]]:
    """Return the best setting, the first among equals, and what to tell the user of it."""
    results = {each: [summaries[cell.name] for cell in each.tune] for each in entrant.settings}
    ran = [setting for setting in results if any(results[setting])]
    if not ran:
        return None, [f"{entrant.label}: every tuning cell failed, so it is not reported."]
    best = min(ran, key=lambda setting: rank(results[setting], metric))
    lines = [f"{entrant.label}: best is {describe('', best.own)}."]
    watched = metric_of(next(filter(None, results[best]))).label
    if metric == "time_to_target_s" and all(each.get(metric) is None for each in results[best]):
        lines.append(f"  No setting reached the target, so {watched} decided.")
    if metric == "final_accuracy" and all(each.get(metric) is None for each in results[best]):
        lines.append(f"  This task has no accuracy, so {watched} decided.")
    if failed := sum(not summary for each in results.values() for summary in each):
        lines.append(f"  {failed} of its tuning cells failed, and counted as worst.")
    return best, [*lines, *_edges(entrant, best)]


def _edges(entrant: Entrant, best: Setting) -> Iterator[str]:
    for key, tried in entrant.axes.items():
        value = best.own[key]
        if len(tried) < 2 or any(isinstance(each, str | bool) for each in tried):
            continue
        limits = [getattr(rule, end, None) for rule in FIELDS[key].metadata for end in ("ge", "le")]
        if value in (min(tried), max(tried)):
            side = "lower" if value == min(tried) else "higher"
            advice = "and of what the key allows" if value in limits else f"so try {side} values"
            yield f"  {key}={value} is on the edge of its grid, {advice}."
