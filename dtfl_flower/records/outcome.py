"""Reads what a finished run watched and how it ended, whichever version wrote its summary."""

from collections.abc import Mapping
from typing import Any

from dtfl_flower.config.metrics import ACCURACY, Metric, metric_named


def metric_of(summary: Mapping[str, Any]) -> Metric:
    name = summary.get("metric") or ACCURACY.name
    return metric_named(str(name), bool(summary.get("lower_is_better")))


def final_metric(summary: Mapping[str, Any]) -> float | None:
    value: float | None = summary.get("final_metric", summary.get("final_accuracy"))
    return value


def target_of(settings: Mapping[str, Any]) -> float | None:
    target = settings.get("target")
    return target if isinstance(target, int | float) else settings.get("target-accuracy") or None
