"""Picks a strategy's best setting from its runs on the tuning seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from dtfl_flower.config.schema import FIELDS
from dtfl_flower.records.outcome import final_metric, metric_of
from dtfl_flower.sweep.cells import Entrant, Setting, describe
from dtfl_flower.sweep.ranges import Range
from dtfl_flower.sweep.spec import varied

Summary = Mapping[str, Any]
"""A run's summary.json; empty if the cell failed."""
Results = dict[Setting, Sequence[Summary]]
"""By tuning seed."""
EDGE = 0.05
"""The share of a range, at either end, that counts as its edge."""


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


def choose(entrant: Entrant, results: Results, metric: str) -> tuple[Setting | None, list[str]]:
    """Return the best setting, the first among equals, and what to tell the user of it."""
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
    return best, [*lines, *_edges(entrant, best)]


def _edges(entrant: Entrant, best: Setting) -> Iterator[str]:
    for key, axis in varied(entrant.axes).items():
        value, is_range = best.own[key], isinstance(axis, Range)
        if key in best.idle or not (edge := _edge(axis, value)):
            continue
        limits = [getattr(rule, end, None) for rule in FIELDS[key].metadata for end in ("ge", "le")]
        side, end = edge
        advice = "and of what the key allows" if end in limits else f"so try {side} values"
        yield f"  {key}={value} is on the edge of its {'range' if is_range else 'grid'}, {advice}."


def _edge(axis: list[Any] | Range, value: Any) -> tuple[str, float] | None:
    """Return the side on which `value` lies, and the last value on that side."""
    if isinstance(axis, Range):
        if value == axis.at(1) or axis.share(value) >= 1 - EDGE:
            return "higher", axis.high
        return ("lower", axis.low) if axis.share(value) <= EDGE else None
    if any(isinstance(each, str | bool) for each in axis):
        return None
    return {min(axis): ("lower", value), max(axis): ("higher", value)}.get(value)
