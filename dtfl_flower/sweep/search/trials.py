"""What a search's trials came to: the best, the rule for the next, and a score for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dtfl_flower.records.outcome import metric_of
from dtfl_flower.sweep.cells import Setting
from dtfl_flower.sweep.stopping import DIVERGED, Curve, Rule, slowdown
from dtfl_flower.sweep.tuning import Summary, rank

TIME = "time_to_target_s"
LEAST_SLOWDOWN, MISSED_SLOWDOWN, MOST_SLOWDOWN = 1.01, 2.0, 20.0


@dataclass(frozen=True)
class Result:
    """A trial on one seed."""

    summary: Summary = field(default_factory=dict)
    curve: Curve = field(default_factory=list)
    stopped: str = ""

    @property
    def time_s(self) -> float | None:
        return self.summary.get(TIME)

    def estimated_s(self, best: "Result") -> float:
        if self.time_s is not None:
            return self.time_s
        if not self.summary or self.stopped == DIVERGED:
            return math.inf
        clock_s, best_s = self.summary["clock_s"], best.summary[TIME]
        # A run that used up its rounds was not near, however quickly it did so.
        least = LEAST_SLOWDOWN if self.stopped else MISSED_SLOWDOWN
        return float(max(clock_s, best_s * max(least, slowdown(self.curve, clock_s, best.curve))))


@dataclass(frozen=True)
class Trial:
    setting: Setting
    results: list[Result] = field(default_factory=list)
    """By seed, as far as it went."""

    @property
    def summaries(self) -> list[Summary]:
        """A seed that was stopped or never run counts as failed."""
        ran = [{} if each.stopped else each.summary for each in self.results]
        return ran + [{}] * (len(self.setting.tune) - len(ran))

    @property
    def total_s(self) -> float:
        return sum(math.inf if each.time_s is None else each.time_s for each in self.results)


def pacemaker(trials: Sequence[Trial], metric: str) -> Trial | None:
    """Return the best trial, if time decides and it reached the target on every seed."""
    best = min(trials, key=lambda trial: trial.total_s, default=None)
    return best if metric == TIME and best and 0 < best.total_s < math.inf else None


def rule_for(trial: Trial, best: Trial | None) -> Rule:
    """For the trial's next seed, which may take what the earlier ones left of the best's total."""
    if best is None:
        return Rule()
    same = best.results[len(trial.results)]
    lower_is_better = metric_of(same.summary).lower_is_better
    return Rule(best.total_s - trial.total_s, same.summary[TIME], same.curve, lower_is_better)


def scores(trials: Sequence[Trial], metric: str) -> list[float]:
    """Lower is better: the logarithm of each trial's slowdown, or else its place from 0 to 1."""
    if best := pacemaker(trials, metric):
        return [math.log(min(_slowdown(trial, best), MOST_SLOWDOWN)) for trial in trials]
    ranks = [rank(trial.summaries, metric) for trial in trials]
    return [sum(other < own for other in ranks) / len(ranks) for own in ranks]


def _slowdown(trial: Trial, best: Trial) -> float:
    pairs = list(zip(trial.results, best.results, strict=False))
    estimated_s = sum(own.estimated_s(theirs) for own, theirs in pairs)
    ratio = estimated_s / sum(theirs.summary[TIME] for _, theirs in pairs)
    return 1.0 if trial is best else float(max(ratio, LEAST_SLOWDOWN))
