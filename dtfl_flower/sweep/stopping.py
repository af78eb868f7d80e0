"""Gives up on a trial that will not beat the best one, and estimates how near it was."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from dtfl_flower.records.folder import Run
from dtfl_flower.records.outcome import metric_of
from dtfl_flower.records.rows import RoundRow
from dtfl_flower.records.totals import TARGET_WINDOW, evaluations_in

VERDICT, FORMAT_VERSION = "trial.json", 1
GRACE = 1 / 3
"""The share of the best time before which no trial is hopeless."""
HOPELESS_SLOWDOWN = 2.0
DIVERGED = "diverged"

Curve = list[tuple[float, float]]
"""The clock and the metric's badness, each time that a run did better than before."""


@dataclass(frozen=True)
class Rule:
    """By default it stops only a model that has diverged."""

    limit_s: float = math.inf
    best_s: float = math.inf
    curve: Curve = field(default_factory=list)
    lower_is_better: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:12]


class Verdict(NamedTuple):
    rule: str = ""
    """Its digest."""
    stopped: str = ""
    """Why, if it was."""


class Referee:
    """Follows one run."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._least, self.reason = rule, math.inf, ""

    def gives_up(self, row: RoundRow) -> bool:
        if row.loss == math.inf:
            self.reason = DIVERGED
        elif row.clock_s >= self._rule.limit_s:
            self.reason = "slower than the best"
        elif row.metric is not None and self._is_hopeless(row.clock_s, row.metric):
            self.reason = "far behind the best"
        return bool(self.reason)

    def _is_hopeless(self, clock_s: float, value: float) -> bool:
        """The trial's luckiest evaluation stands against the best's smoothed ones."""
        rule = self._rule
        self._least = min(self._least, value if rule.lower_is_better else -value)
        return clock_s >= GRACE * rule.best_s and any(
            badness < self._least and HOPELESS_SLOWDOWN * then_s <= clock_s
            for then_s, badness in rule.curve
        )

    def write_verdict(self, folder: Path) -> None:
        verdict = Verdict(self._rule.digest, self.reason)._asdict()
        text = json.dumps({"format_version": FORMAT_VERSION, **verdict}, indent=2)
        (folder / VERDICT).write_text(f"{text}\n", encoding="utf-8")


def read_verdict(folder: Path) -> Verdict:
    """A cell that ran under no rule has an empty one."""
    try:
        saved = json.loads((folder / VERDICT).read_bytes())
        return Verdict(saved["rule"], saved["stopped"])
    except (OSError, ValueError, KeyError, TypeError):
        return Verdict()


def curve_of(run: Run) -> Curve:
    """Smooth the evaluations as the target does."""
    metric, so_far = metric_of(run.summary), []
    curve: Curve = []
    for value, clock_s in evaluations_in(run.rounds):
        so_far.append(metric.badness(value))
        if (level := fmean(so_far[-TARGET_WINDOW:])) < (curve[-1][1] if curve else math.inf):
            curve.append((clock_s, level))
    return curve


def slowdown(curve: Curve, clock_s: float, best: Curve) -> float:
    """Return how many times sooner `best` got as far as `curve` did by `clock_s`."""
    if not curve or not best:
        return math.inf
    times_s, levels = np.array(best[::-1]).T
    then_s = float(np.interp(curve[-1][1], levels, times_s))
    return clock_s / then_s if then_s else math.inf
