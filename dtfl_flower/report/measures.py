"""The numbers behind the figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dtfl_flower.records.folder import Run
from dtfl_flower.records.outcome import evaluated, metric_column, metric_of
from dtfl_flower.records.rows import OUTCOMES
from predictor.bins import calibration_bins
from twins.base.arrays import Floats

MOST_GRID_POINTS = 600
LARGEST_DRAWN = 1e30
MOST_DEVICES = 60
MOST_ROUNDS = 200


@dataclass(frozen=True)
class Band:
    x: Floats
    low: Floats
    median: Floats
    high: Floats
    first_end: float
    """Past this, some run has stopped and stands at its last value."""


def metric_band(runs: Sequence[Run], against: str) -> Band | None:
    """Step-interpolate the runs on one grid, which starts once all of them have a value.
    Where a model has diverged, its value is infinitely bad."""
    curves = [_curve(run, against) for run in runs]
    curves = [curve for curve in curves if curve.size]
    if not curves:
        return None
    start, first_end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.concatenate([x[x >= start] for x, _ in curves]))
    if len(grid) > MOST_GRID_POINTS:
        # Geometric spacing keeps the early points, which a log axis spreads out.
        half = MOST_GRID_POINTS // 2
        picks = np.r_[np.geomspace(1, len(grid), half), np.linspace(1, len(grid), half)]
        grid = np.union1d(grid[picks.round().astype(int) - 1], max(start, first_end))
    values = np.array([y[np.searchsorted(x, grid, side="right") - 1] for x, y in curves])
    return Band(grid, values.min(0), np.median(values, 0), values.max(0), float(first_end))


def _curve(run: Run, against: str) -> Floats:
    rounds = evaluated(run.rounds)
    values = rounds[metric_column(rounds)].to_numpy(float)
    values = np.where(np.abs(values) < LARGEST_DRAWN, values, metric_of(run.summary).worst)
    return np.array([rounds[against].to_numpy(float), values])


def pooled(runs: Sequence[Run], column: str) -> Floats:
    """Return a column of clients.csv over all the runs, without its empty cells."""
    return np.concatenate([run.clients[column].dropna().to_numpy(float) for run in runs])


def outcome_shares(runs: Sequence[Run]) -> dict[str, float]:
    counts = pd.concat([run.clients["outcome"] for run in runs]).value_counts()
    return {each: float(counts.get(each, 0) / max(1, counts.sum())) for each in OUTCOMES}


@dataclass(frozen=True)
class Calibration:
    predicted: Floats
    observed: Floats
    counts: Floats

    @property
    def error(self) -> float:
        return float(np.average(np.abs(self.predicted - self.observed), weights=self.counts))


def calibration(runs: Sequence[Run]) -> Calibration | None:
    """Bin invitations by predicted probability. Updates that the server turned down say nothing
    of the prediction, and are left out."""
    rows = pd.concat([run.clients[["probability", "outcome"]] for run in runs]).dropna()
    rows = rows[~rows["outcome"].isin(("rejected", "discarded"))]
    if rows.empty:
        return None
    probability = rows["probability"].to_numpy(float)
    finished = (rows["outcome"] == "completed").to_numpy(float)
    bins = calibration_bins(probability)
    counts = np.bincount(bins).astype(float)
    used = counts > 0
    predicted, observed = (
        np.bincount(bins, v)[used] / counts[used] for v in (probability, finished)
    )
    return Calibration(predicted, observed, counts[used])


@dataclass(frozen=True)
class Timeline:
    devices: list[str]
    first_round: int
    outcomes: Floats
    """[device, round]: an index into OUTCOMES, or NaN where the device was not invited."""
    invited_devices: int
    """How many were invited in the rounds shown."""
    is_cut_short: bool
    has_repeats: bool
    """Whether some device was invited more than once in a round."""


def timeline(run: Run) -> Timeline | None:
    """Lay out the first rounds, for an even sample of the devices invited in them."""
    if run.clients.empty:
        return None
    first, end = int(run.clients["round"].min()), int(run.summary["rounds"])
    last = max(first, min(end, first + MOST_ROUNDS - 1))
    rows = run.clients[run.clients["round"] <= last]
    # By length first, so that device 10 follows device 9.
    invited = sorted(rows["device"].unique(), key=lambda name: (len(name), name))
    picks = np.linspace(0, len(invited) - 1, min(len(invited), MOST_DEVICES)).round().astype(int)
    devices = [invited[pick] for pick in picks]
    rows = rows[rows["device"].isin(devices)]
    outcomes = np.full((len(devices), last - first + 1), np.nan)
    cells = pd.Index(devices).get_indexer(pd.Index(rows["device"])), rows["round"].to_numpy(int)
    # Edge rounds invite a device several times a round. "completed" is 0, so any loss shows.
    codes = [OUTCOMES.index(each) for each in rows["outcome"]]
    np.fmax.at(outcomes, (cells[0], cells[1] - first), codes)
    repeats = bool(rows.duplicated(["round", "device"]).any())
    return Timeline(devices, first, outcomes, len(invited), last < end, repeats)
