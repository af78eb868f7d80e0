"""The final model's metric on each device, and its spread over them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtfl_flower.config.metrics import Metric
from dtfl_flower.records.rows import DeviceRow
from dtfl_flower.records.totals import finite

DEVICES = "devices.csv"
SPREAD = ("median", "worst_tenth")
SPREAD_KEYS = tuple(f"{prefix}_{key}" for prefix in ("device", "fine_tuned") for key in SPREAD)


class DeviceScore(NamedTuple):
    device: int
    examples: int
    metrics: Mapping[str, float]
    fine_tuned: Mapping[str, float] | None = None


class DeviceScores(NamedTuple):
    scores: Sequence[DeviceScore]
    are_own: bool
    """Otherwise the test set was dealt out among the devices."""


def device_row(name: str, score: DeviceScore, metric: Metric) -> DeviceRow:
    def pair(metrics: Mapping[str, float]) -> tuple[float, float]:
        if math.isfinite(metrics["loss"]):
            return metrics[metric.name], metrics["loss"]
        return metric.worst, math.inf

    tuned = pair(score.fine_tuned) if score.fine_tuned else ()
    return DeviceRow(name, score.examples, *pair(score.metrics), *tuned)


def device_summary(rows: Sequence[DeviceRow], are_own: bool, metric: Metric) -> dict[str, Any]:
    values = _defined(row.metric for row in rows)
    summary = {"devices_evaluated": len(values), "device_examples": "own" if are_own else "dealt"}
    tuned = _defined(row.fine_tuned_metric for row in rows)
    return summary | _spread("device", values, metric) | _spread("fine_tuned", tuned, metric)


def _defined(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and not math.isnan(value)]


def _spread(prefix: str, values: list[float], metric: Metric) -> dict[str, float | None]:
    """Every device counts alike. The worst tenth is the mean over those devices."""
    if not values:
        return {}
    worst = sorted(values, key=metric.badness)[-math.ceil(len(values) / 10) :]
    figures = float(np.median(values)), sum(worst) / len(worst)
    return {f"{prefix}_{key}": finite(each) for key, each in zip(SPREAD, figures, strict=True)}
