"""Reads what a finished run watched and how it ended, whichever version wrote its summary."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dtfl_flower.config.metrics import ACCURACY, Metric, metric_named

if TYPE_CHECKING:
    import pandas as pd


def metric_column(rounds: "pd.DataFrame") -> str:
    """A table that an earlier version began has only accuracy."""
    return "metric" if "metric" in rounds else "accuracy"


def evaluated(rounds: "pd.DataFrame") -> "pd.DataFrame":
    """A diverged model may have no value of its metric, but it has an infinite loss."""
    diverged = rounds.get("loss", 0) == math.inf
    return rounds.loc[rounds[metric_column(rounds)].notna() | diverged]


def metric_of(summary: Mapping[str, Any]) -> Metric:
    name = summary.get("metric") or ACCURACY.name
    return metric_named(str(name), bool(summary.get("lower_is_better")))


def final_metric(summary: Mapping[str, Any]) -> float | None:
    value: float | None = summary.get("final_metric", summary.get("final_accuracy"))
    return value


def final_metrics(summary: Mapping[str, Any]) -> Mapping[str, float | None]:
    """None stands for a value that was not finite. A run that was never evaluated has none."""
    if "final_metrics" in summary:
        return dict(summary["final_metrics"])
    return {} if (value := final_metric(summary)) is None else {ACCURACY.name: value}


def target_of(settings: Mapping[str, Any]) -> float | None:
    target = settings.get("target")
    return target if isinstance(target, int | float) else settings.get("target-accuracy") or None
