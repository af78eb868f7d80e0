"""The running totals that a run's summary is made from."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any, ClassVar

from dtfl_flower.config.metrics import Goal
from dtfl_flower.records.coverage import Coverage
from dtfl_flower.records.outcome import evaluated, metric_column
from dtfl_flower.records.rows import FORMAT_VERSION, ClientRow, RoundRow

if TYPE_CHECKING:
    import pandas as pd

TARGET_WINDOW = 3
PACKAGES = ("dtfl-flower", "flwr", "flwr-datasets", "numpy", "torch")


def jain_index(counts: Sequence[int], population: int) -> float | None:
    """Return 1 if all devices took part equally, down to 1 / population if only one did."""
    squares = sum(count**2 for count in counts)
    return sum(counts) ** 2 / (population * squares) if squares else None


def finite(value: float | None) -> float | None:
    """JSON has neither NaN nor infinity."""
    return value if value is not None and math.isfinite(value) else None


def evaluations_in(rounds: "pd.DataFrame") -> Iterator[tuple[float, float]]:
    """Yield the watched metric and the clock for each round that was evaluated."""
    rounds = evaluated(rounds)
    return zip(rounds[metric_column(rounds)], rounds.clock_s, strict=True)


@dataclass
class Totals:
    target: float | None = None
    """That which `time_to_target_s` was judged by."""
    rounds: int = 0
    clock_s: float = 0.0
    wall_s: float = 0.0
    energy_j: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    outcomes: dict[str, int] = field(default_factory=dict)
    updates_by_device: dict[str, int] = field(default_factory=dict)
    recent: list[float | None] = field(default_factory=list)
    """The last values of the watched metric."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """All those of the last evaluation."""
    worst_class_accuracy: float | None = None
    time_to_target_s: float | None = None
    model_width: float = 1.0
    in_flight: dict[str, float] = field(default_factory=dict)
    """The cost so far of work that was unfinished when the run ended. It is in no round's row."""
    coverage: Coverage = field(default_factory=Coverage)

    STATE = tuple(__annotations__)
    RENAMED: ClassVar = {"target_accuracy": "target", "recent_accuracies": "recent"}
    goal: Goal = field(default_factory=Goal)

    def add(self, row: RoundRow, clients: list[ClientRow], metrics: Mapping[str, float]) -> None:
        self.rounds, self.clock_s, self.wall_s = row.round, row.clock_s, row.wall_s
        self.in_flight = {}
        if row.completed:
            self.model_width = row.model_width
        if row.energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + row.energy_j
        self.bytes_up += row.bytes_up
        self.bytes_down += row.bytes_down
        for client in clients:
            self.outcomes[client.outcome] = self.outcomes.get(client.outcome, 0) + 1
            if client.outcome == "completed":
                updates = self.updates_by_device
                updates[client.device] = updates.get(client.device, 0) + 1
        if row.metric is not None:
            self.worst_class_accuracy = row.worst_class_accuracy
            self.metrics = {name: finite(value) for name, value in metrics.items()}
            self._judge(row.metric, row.clock_s)

    def reaches_target(self, metrics: Mapping[str, float]) -> bool:
        """Say whether the target would be reached with this as the next evaluation."""
        return self._reaches(metrics[self.goal.metric.name])

    def _reaches(self, value: float) -> bool:
        recent = [each for each in [*self.recent, value][-TARGET_WINDOW:] if each is not None]
        mean = float(f"{sum(recent) / TARGET_WINDOW:.12g}")
        return len(recent) == TARGET_WINDOW and self.goal.is_met_by(mean)

    def _judge(self, value: float, clock_s: float) -> None:
        if self.time_to_target_s is None and self._reaches(value):
            self.time_to_target_s = clock_s
        self.recent = [*self.recent, finite(value)][-TARGET_WINDOW:]

    def correct(self, scores: Mapping[str, Any]) -> None:
        """Put a fuller evaluation in the place of the last one."""
        self.metrics = {name: finite(value) for name, value in scores["metrics"].items()}
        self.recent[-1:] = [self.metrics[self.goal.metric.name]]
        self.worst_class_accuracy = scores.get("worst_class_accuracy")

    def retarget(self, goal: Goal, evaluations: Iterable[tuple[float, float]]) -> None:
        """Judge the (value, clock) pairs so far against another target."""
        self.goal, self.target, self.time_to_target_s = goal, goal.target, None
        last, self.recent = self.recent[-1:], []
        for value, clock_s in evaluations:
            self._judge(value, clock_s)
        self.recent[-1:] = last or self.recent[-1:]  # It may have been corrected since its row.

    def summary(self, population: int) -> dict[str, Any]:
        invited = sum(self.outcomes.values())
        metric, last = self.goal.metric, self.recent[-1] if self.recent else None
        metrics = self.metrics or ({metric.name: last} if self.recent else {})
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "rounds": self.rounds,
            "metric": metric.name,
            "lower_is_better": metric.lower_is_better,
            "final_metric": last,
            "final_metrics": metrics,
            "final_accuracy": metrics.get("accuracy"),
            "worst_class_accuracy": self.worst_class_accuracy,
            "time_to_target_s": self.time_to_target_s,
            "lost_share": 1 - self.outcomes.get("completed", 0) / invited if invited else 0.0,
            "energy_j": self.energy_j,
            "fairness": jain_index(list(self.updates_by_device.values()), population),
            "model_width": self.model_width,
            "clock_s": self.clock_s,
            "wall_s": self.wall_s,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "outcomes": dict(sorted(self.outcomes.items())),
            **self.coverage.summary(),
            "versions": dict(_versions()),
        }
        if any(self.in_flight.values()):
            summary |= {key: (summary[key] or 0) + cost for key, cost in self.in_flight.items()}
            summary["in_flight"] = self.in_flight
        return summary


def _versions() -> Iterator[tuple[str, str]]:
    for package in PACKAGES:
        try:
            yield package, version(package)
        except PackageNotFoundError:  # Under `flwr run` the app itself need not be installed.
            continue
