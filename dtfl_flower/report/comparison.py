"""The main table: each series' medians over seeds, and its speed-up to the target."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dtfl_flower.config.metrics import ACCURACY, Metric
from dtfl_flower.records.devices import SPREAD_KEYS
from dtfl_flower.records.folder import Run
from dtfl_flower.report.series import BOUND, Series, group_runs
from dtfl_flower.report.tasks import task
from twins.base.arrays import Floats
from twins.base.errors import InputError

BASELINE = "fedavg"
MEDIANS = (
    "worst_class_accuracy",
    "rounds",
    "clock_s",
    "lost_share",
    "energy_j",
    "bytes_up",
    "bytes_down",
    "fairness",
)


def comparison_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Return a row for each series. A missed target counts as an infinite time."""
    if not runs:
        raise InputError("there are no runs to compare")
    return compare(group_runs(runs))


def compare(series: Sequence[Series]) -> pd.DataFrame:
    tasks = [task(each) for each in series]
    metrics = dict.fromkeys([ACCURACY, *(each.metric for each in series)])
    return pd.DataFrame(
        _row(each, [other for other, its in zip(series, tasks, strict=True) if its == own], metrics)
        for each, own in zip(series, tasks, strict=True)
    )


def times_to_target_s(series: Series) -> Floats:
    times_s = [run.summary["time_to_target_s"] for run in series.runs]
    return np.array([math.inf if time_s is None else time_s for time_s in times_s], float)


def _median_time_s(series: Series) -> float:
    return float(np.median(times_to_target_s(series)))


def _least_median_time_s(series: Series) -> float:
    """Return the median had every miss reached the target just as it stopped."""
    times_s = times_to_target_s(series)
    return float(np.median(np.where(np.isinf(times_s), series.measured("clock_s"), times_s)))


def _baseline(peers: Sequence[Series]) -> Series | None:
    if len(peers) < 2:
        return None
    if fedavgs := [each for each in peers if each.strategy == BASELINE]:
        # The fastest, so that a badly tuned baseline cannot flatter the rest.
        return min(fedavgs, key=lambda each: (_median_time_s(each), _least_median_time_s(each)))
    reached = [p for p in peers if math.isfinite(_median_time_s(p)) and p.strategy != BOUND]
    return max(reached, key=_median_time_s, default=None)


def _row(series: Series, peers: Sequence[Series], metrics: Iterable[Metric]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "series": series.label,
        "strategy": series.strategy,
        "runs": len(series.runs),
        "clock": series.clock,
        "metric": series.metric.name,
        "lower_is_better": series.metric.lower_is_better,
        "target": math.nan,
        "target_accuracy": math.nan,
        "reached": math.nan,
        "time_to_target_s": math.nan,
        "time_to_target_min_s": math.nan,
        "time_to_target_max_s": math.nan,
        "speed_up": math.nan,
        "speed_up_is_lower_bound": False,
        "baseline": "",
    }
    if series.target is not None:
        times_s, median_s = times_to_target_s(series), _median_time_s(series)
        row |= {
            "target": series.target,
            "target_accuracy": series.target if series.metric == ACCURACY else math.nan,
            "reached": int(np.isfinite(times_s).sum()),
            "time_to_target_s": median_s,
            "time_to_target_min_s": times_s.min(),
            "time_to_target_max_s": times_s.max(),
        }
        if baseline := _baseline(peers):
            row["baseline"] = baseline.label
            if 0 < median_s < math.inf:
                missed = math.isinf(_median_time_s(baseline))
                baseline_s = (_least_median_time_s if missed else _median_time_s)(baseline)
                row |= {"speed_up": baseline_s / median_s, "speed_up_is_lower_bound": missed}
    figures = {
        "final_metric": series.finals(series.metric),
        **{f"final_{metric.name}": series.finals(metric) for metric in metrics},
        **{key: series.measured(key) for key in MEDIANS},
        **{key: series.on_devices(key) for key in SPREAD_KEYS},
    }
    return row | {k: float(np.median(v)) if len(v) else math.nan for k, v in figures.items()}
