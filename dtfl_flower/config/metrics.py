"""What is measured, and when a run has done well enough."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from twins.base.errors import InputError
from twins.settings import Settings

AUTO, OFF = "auto", "off"


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    """As it stands within a sentence."""
    lower_is_better: bool = False
    least: float = -math.inf
    most: float = math.inf
    percent: bool = False
    """It is a share, which is shown as a percentage."""

    @property
    def title(self) -> str:
        return self.label[0].upper() + self.label[1:] if self.name in METRICS else self.label

    @property
    def unit(self) -> str:
        """As it follows a heading or an axis label."""
        return " (%)" * self.percent

    @property
    def scale(self) -> int:
        return 100 if self.percent else 1

    @property
    def worst(self) -> float:
        """What a model that has diverged counts as."""
        return math.inf if self.lower_is_better else -math.inf

    def number(self, value: float) -> str:
        """Spell a value without its unit."""
        if math.isinf(value):
            return "diverged"
        if self.percent:
            return f"{100 * value:.1f}"
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"

    def text(self, value: float | None) -> str:
        if value is None or not math.isfinite(value):
            return "not finite"
        return self.number(value) + "%" * self.percent

    def badness(self, value: float | None) -> float:
        """Order values from best to worst. That of a model that has diverged is the worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.lower_is_better else -value

    def target_text(self, target: float) -> str:
        return f"{self.scale * target:g}{'%' * self.percent}"

    def why_no_target(self, target: float) -> str | None:
        if self.lower_is_better and target <= self.least:
            return f"a target for {self.name} must be above {self.least:g}"
        if not self.lower_is_better and not self.least < target <= self.most:
            above = f"above {self.least:g} and " * math.isfinite(self.least)
            return f"a target for {self.name} must be {above}at most {self.most:g}"
        return None


ACCURACY = Metric("accuracy", "accuracy", least=0, most=1, percent=True)
METRICS = {
    metric.name: metric
    for metric in (
        ACCURACY,
        replace(ACCURACY, name="balanced-accuracy", label="balanced accuracy"),
        Metric("macro-f1", "macro F1", least=0, most=1),
        Metric("auroc", "AUROC", least=0, most=1),
        Metric("loss", "loss", lower_is_better=True, least=0),
        Metric("rmse", "RMSE", lower_is_better=True, least=0),
        Metric("mae", "MAE", lower_is_better=True, least=0),
        Metric("r2", "R²", most=1),
        Metric("perplexity", "perplexity", lower_is_better=True, least=1),
    )
}


def metric_named(name: str, lower_is_better: bool) -> Metric:
    """A name that is not built in is that of a user's metric."""
    known = METRICS.get(name)
    fits = known and known.lower_is_better == lower_is_better
    return known if known and fits else Metric(name, name, lower_is_better)


@dataclass(frozen=True)
class Goal:
    """The metric that a run watches, and the value at which it stops."""

    metric: Metric = ACCURACY
    target: float | None = None

    def is_met_by(self, value: float) -> bool:
        badness = self.metric.badness
        return self.target is not None and badness(value) <= badness(self.target)


class MetricSettings(Settings):
    metric: str = Field(AUTO, min_length=1)
    """The [metric](metrics.md) that stopping, tuning and reports go by. `auto` is `accuracy` for
    classification, `rmse` for regression and `perplexity` for next-token prediction."""
    target: float | str = OFF
    """Stop once the mean of `metric` over the last three evaluations is at least as good as
    this."""
    target_accuracy: float = Field(0.0, ge=0, le=1)
    """Short for `metric = "accuracy"` with this `target`; 0 is off."""
    evaluate_devices: bool = False
    """When the run ends, also score the model on each device's own held-out examples."""
    fine_tune_steps: int = Field(0, ge=0, le=100_000)
    """Score it there again after so many local steps, on a copy. Implies `evaluate-devices`."""

    @field_validator("target", mode="before")
    @classmethod
    def _number_or_off(cls, value: Any) -> float | str:
        """No number can stand for off, as R² may be 0 or less. `--set` gives this key as text."""
        if value == OFF:
            return OFF
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and math.isfinite(number := float(value)):
                return number
        raise ValueError(f'it should be a finite number or "{OFF}"')

    @field_validator("target_accuracy")
    @classmethod
    def _sole_target(cls, value: float, info: ValidationInfo) -> float:
        metric, target = info.data.get("metric", AUTO), info.data.get("target", OFF)
        if value and metric not in (AUTO, ACCURACY.name):
            raise ValueError(f"metric is {metric}, so set this to 0 and use target")
        if value and target not in (OFF, value):
            raise ValueError(f"target is {target} too, so set this to 0, or that to {OFF}")
        return value

    @property
    def target_value(self) -> float | None:
        return (self.target_accuracy or None) if isinstance(self.target, str) else self.target

    def goal(self, offered: dict[str, Metric]) -> Goal:
        """Choose among a task's metrics, of which the first is its default."""
        key, name = "metric", next(iter(offered)) if self.metric == AUTO else self.metric
        if self.target_accuracy:
            key, name = "target-accuracy", ACCURACY.name
        if name not in offered:
            advice = "Set metric and target instead; it has" if key != "metric" else "It has"
            raise InputError(f"{key}: this task has no {name!r}. {advice} {', '.join(offered)}")
        target = self.target_value
        if target is not None and (why := offered[name].why_no_target(target)):
            raise InputError(f'target = {target:g}: {why}, or "{OFF}"')
        return Goal(offered[name], target)
