"""Tunes a baseline by climbing: it moves one key one rung at a time, until no move helps.

So the best setting has a worse one on both sides of it for every key, unless the ladder ends there.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import dtfl_flower as dtfl
from dtfl_flower.config.metrics import Goal
from dtfl_flower.records.outcome import metric_of, target_of
from dtfl_flower.records.totals import Totals, evaluations_in

Values = dict[str, Any]

LADDERS: dict[str, list[Any]] = {
    "deadline-s": [round(0.25 * 1.5**rung, 2) for rung in range(20)],
    "cohort-size": [2, 3, 5, 10, 20, 40, 80, 160],
    "local-epochs": [1, 2, 4, 8, 16],
    "over-selection.factor": [1.0, 1.3, 2.0, 3.0, 5.0, 8.0],
    "oort.percentile": [2.0, 5.0, 10.0, 30.0, 60.0],
    "fedcs.fraction": [0.1, 0.2, 0.4, 0.7, 1.0],
    "fedcs.time-share": [0.5, 0.65, 0.8, 1.0],
    "heterofl.rates": [1, 2, 3, 5],
    "fedbuff.buffer": [1, 2, 3, 5, 10, 20, 40],
}


@dataclass(frozen=True)
class Runs:
    """Runs of one scenario, kept in folders named after their settings so that none is repeated."""

    scenario: Path
    shared: Values
    folder: Path
    hopeless_gap: float = 1.0
    """Where runs are dear, the accuracy by which a setting may trail the best one halfway."""

    def run(self, values: Values, seed: int, until_s: float = 0.0) -> dtfl.Run:
        """Run to the target, or else to `until_s`. A run that was cut short earlier goes on."""
        torch.set_num_threads(1)
        values = {**self.shared, **values, "seed": seed}
        digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]
        out = self.folder / f"{values['strategy']}-seed{seed}-{digest}"
        if (out / "summary.json").exists():
            run = dtfl.Run(out)
            was_cut = 0 < run.config["max-clock-s"] <= run.summary["clock_s"]
            if (
                not was_cut
                or run.summary["time_to_target_s"]
                or 0 < until_s <= run.summary["clock_s"]
            ):
                return run
        values |= {"max-clock-s": float(until_s)}
        return dtfl.run(self.scenario, values, out=out, resume=True, quiet=True, report=False)


def time_to_target_s(run: dtfl.Run, target: float = 0.0) -> float:
    """Judge the run against its own target, or else against this one."""
    totals = Totals()
    goal = Goal(metric_of(run.summary), target or target_of(run.config))
    totals.retarget(goal, evaluations_in(run.rounds))
    return totals.time_to_target_s or math.inf


def accuracy_at(run: dtfl.Run, clock_s: float) -> float:
    evaluated = run.rounds[run.rounds.clock_s <= clock_s].accuracy.dropna()
    return evaluated.tail(6).mean() if len(evaluated) else 0.0


def climb(runs: Runs, start: Values, seed: int, horizon_s: float) -> tuple[Values, int]:
    """Return the best setting, and how many were tried.

    A run ends once it is later than the best so far, or if it trails that one halfway. While none
    has reached the target by `horizon_s`, their accuracy at that time decides.
    """

    def score(values: Values, until_s: float) -> tuple[float, float]:
        time_s = time_to_target_s(run := runs.run(values, seed, until_s))
        return time_s if time_s <= until_s else math.inf, -accuracy_at(run, until_s)

    def trails(values: Values, clock_s: float) -> bool:
        ahead, behind = (accuracy_at(runs.run(v, seed, clock_s), clock_s) for v in (best, values))
        return ahead - behind > runs.hopeless_gap

    best, best_score, tried = start, score(start, horizon_s), [start]
    while waiting := [values for values in _neighbours(best) if values not in tried]:
        tried.append(rival := waiting[0])
        until_s = min(best_score[0], horizon_s)
        if runs.hopeless_gap < 1 and trails(rival, until_s / 2):
            continue
        if (found := score(rival, until_s)) < best_score:
            best, best_score = rival, found
    return best, len(tried)


def ends_of_ladders(values: Values) -> list[str]:
    return [k for k, rungs in LADDERS.items() if values.get(k) in (rungs[0], rungs[-1])]


def moved(values: Values, key: str, by: int) -> Values:
    """Move a key along its ladder, as far as that goes."""
    rungs = LADDERS[key]
    return {**values, key: rungs[min(max(rungs.index(values[key]) + by, 0), len(rungs) - 1)]}


def _neighbours(values: Values) -> list[Values]:
    return [moved(values, key, by) for key in values if key in LADDERS for by in (1, -1)]
