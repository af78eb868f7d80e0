"""The running totals that a run's summary is made from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from dtfl_flower.records.coverage import Coverage
from dtfl_flower.records.rows import FORMAT_VERSION, ClientRow, RoundRow

TARGET_WINDOW = 3
PACKAGES = ("dtfl-flower", "flwr", "flwr-datasets", "numpy", "torch")


def jain_index(counts: Sequence[int], population: int) -> float | None:
    """Return 1 if all devices took part equally, down to 1 / population if only one did."""
    squares = sum(count**2 for count in counts)
    return sum(counts) ** 2 / (population * squares) if squares else None


@dataclass
class Totals:
    target_accuracy: float
    rounds: int = 0
    clock_s: float = 0.0
    wall_s: float = 0.0
    energy_j: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    outcomes: dict[str, int] = field(default_factory=dict)
    updates_by_device: dict[str, int] = field(default_factory=dict)
    recent_accuracies: list[float] = field(default_factory=list)
    worst_class_accuracy: float | None = None
    time_to_target_s: float | None = None
    model_width: float = 1.0
    in_flight: dict[str, float] = field(default_factory=dict)
    """The cost so far of work that was unfinished when the run ended. It is in no round's row."""
    coverage: Coverage = field(default_factory=Coverage)

    STATE = tuple(__annotations__)

    def add(self, row: RoundRow, clients: list[ClientRow]) -> None:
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
        if row.accuracy is not None:
            self.worst_class_accuracy = row.worst_class_accuracy
            self.add_accuracy(row.accuracy, row.clock_s)

    def reaches_target(self, accuracy: float) -> bool:
        """Say whether the target would be reached with this as the next evaluation."""
        recent = [*self.recent_accuracies, accuracy][-TARGET_WINDOW:]
        mean = round(sum(recent) / TARGET_WINDOW, 12)
        return 0 < self.target_accuracy <= mean and len(recent) == TARGET_WINDOW

    def add_accuracy(self, accuracy: float, clock_s: float) -> None:
        if self.time_to_target_s is None and self.reaches_target(accuracy):
            self.time_to_target_s = clock_s
        self.recent_accuracies = [*self.recent_accuracies, accuracy][-TARGET_WINDOW:]

    def correct(self, scores: Mapping[str, Any]) -> None:
        """Put a fuller evaluation in the place of the last one."""
        self.recent_accuracies[-1:] = [scores["accuracy"]]
        self.worst_class_accuracy = scores.get("worst_class_accuracy")

    def retarget(self, target_accuracy: float, evaluations: Iterable[tuple[float, float]]) -> None:
        """Judge the (accuracy, clock) pairs so far against another target."""
        self.target_accuracy, self.time_to_target_s = target_accuracy, None
        self.recent_accuracies = []
        for accuracy, clock_s in evaluations:
            self.add_accuracy(accuracy, clock_s)

    def summary(self, population: int) -> dict[str, Any]:
        invited = sum(self.outcomes.values())
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "rounds": self.rounds,
            "final_accuracy": self.recent_accuracies[-1] if self.recent_accuracies else None,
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
