"""Turns the loop's events into a run's files."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import tomli_w
from flwr.app import ArrayRecord
from safetensors.numpy import save

from dtfl_flower.config import Config
from dtfl_flower.records.rows import FORMAT_VERSION, CandidateRow, ClientRow, RoundRow
from dtfl_flower.records.tables import append_rows
from simulation.fleet_grid import FleetGrid, Settlement
from strategies.channel import Channel
from strategies.loop import RoundEnded
from strategies.wire import from_record
from twins.storage import replacing

TARGET_WINDOW = 3
PACKAGES = ("dtfl-flower", "flwr", "flwr-datasets", "numpy", "torch", "torch-pruning")
TABLES = {"rounds.csv": RoundRow, "clients.csv": ClientRow, "candidates.csv": CandidateRow}


def jain_index(counts: Sequence[int], population: int) -> float | None:
    """Return 1 if all devices took part equally, down to 1 / population if only one did."""
    squares = sum(count**2 for count in counts)
    return sum(counts) ** 2 / (population * squares) if squares else None


@dataclass
class Totals:
    """What the summary is made from."""

    rounds: int = 0
    clock_s: float = 0.0
    wall_s: float = 0.0
    energy_j: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    updates_by_device: Counter[str] = field(default_factory=Counter)
    recent_accuracies: list[float] = field(default_factory=list)
    worst_class_accuracy: float | None = None
    time_to_target_s: float | None = None

    def add(self, row: RoundRow, clients: list[ClientRow], target_accuracy: float) -> None:
        self.rounds, self.clock_s, self.wall_s = row.round, row.clock_s, row.wall_s
        if row.energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + row.energy_j
        self.bytes_up += row.bytes_up
        self.bytes_down += row.bytes_down
        self.outcomes.update(client.outcome for client in clients)
        self.updates_by_device.update(c.device for c in clients if c.outcome == "completed")
        if row.accuracy is not None:
            self.worst_class_accuracy = row.worst_class_accuracy
            recent = self.recent_accuracies = [*self.recent_accuracies, row.accuracy][
                -TARGET_WINDOW:
            ]
            mean = round(sum(recent) / TARGET_WINDOW, 12)
            if target_accuracy and len(recent) == TARGET_WINDOW and mean >= target_accuracy:
                self.time_to_target_s = row.clock_s

    def summary(self, population: int) -> dict[str, Any]:
        invited = self.outcomes.total()
        return {
            "format_version": FORMAT_VERSION,
            "rounds": self.rounds,
            "final_accuracy": self.recent_accuracies[-1] if self.recent_accuracies else None,
            "worst_class_accuracy": self.worst_class_accuracy,
            "time_to_target_s": self.time_to_target_s,
            "lost_share": 1 - self.outcomes["completed"] / invited if invited else 0.0,
            "energy_j": self.energy_j,
            "fairness": jain_index(list(self.updates_by_device.values()), population),
            "clock_s": self.clock_s,
            "wall_s": self.wall_s,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "outcomes": dict(sorted(self.outcomes.items())),
            "versions": dict(_versions()),
        }


def _versions() -> Iterator[tuple[str, str]]:
    for package in PACKAGES:
        try:
            yield package, version(package)
        except PackageNotFoundError:  # Under `flwr run` the app itself need not be installed.
            continue


class Recorder:
    """Appends rows as rounds end. In simulation it adds what only the fleet knows."""

    def __init__(self, folder: Path, config: Config, channel: Channel) -> None:
        self.folder, self._config, self._channel = folder, config, channel
        self.totals = Totals()
        self._started_s = time.perf_counter()
        (folder / "config.toml").write_text(tomli_w.dumps(config.model_dump()), encoding="utf-8")
        for name, row in TABLES.items():
            append_rows(folder / name, [row._fields])  # type: ignore[attr-defined]

    def record(self, event: RoundEnded) -> RoundRow:
        truths = self._channel.take_settlements() if isinstance(self._channel, FleetGrid) else []
        clients = list(self._client_rows(event, {truth.device: truth for truth in truths}))
        work = truths or clients  # The fleet also knows of work besides training, such as polls.
        energies_j = [each.energy_j for each in work if each.energy_j is not None]
        scores: dict[str, Any] = dict(event.evaluation or {})
        row = RoundRow(
            round=event.server_round,
            clock_s=event.clock_s,
            wall_s=time.perf_counter() - self._started_s,
            selected=len(clients),
            completed=sum(client.outcome == "completed" for client in clients),
            accuracy=scores.get("accuracy"),
            loss=scores.get("loss"),
            bytes_up=sum(each.bytes_up for each in work),
            energy_j=math.fsum(energies_j) if energies_j or not clients else None,
            bytes_down=sum(each.bytes_down for each in work),
            worst_class_accuracy=scores.get("worst_class_accuracy"),
            deadline_s=event.state.plan.deadline_s,
            note=" ".join(event.notes),
        )
        append_rows(self.folder / "candidates.csv", self._candidate_rows(event))
        append_rows(self.folder / "clients.csv", clients)
        append_rows(self.folder / "rounds.csv", [row])
        self.totals.add(row, clients, self._config.target_accuracy)
        return row

    def finish(self, arrays: ArrayRecord) -> None:
        """Write the model, and then the summary, which marks the run as finished."""
        with replacing(self.folder / "model.safetensors") as scratch:
            scratch.write_bytes(save({name: a.copy() for name, a in from_record(arrays).items()}))
        population = self._config.num_clients or len(self.totals.updates_by_device)
        with replacing(self.folder / "summary.json") as scratch:
            scratch.write_text(json.dumps(self.totals.summary(population), indent=2) + "\n")

    def _client_rows(self, event: RoundEnded, truths: dict[int, Settlement]) -> Iterator[ClientRow]:
        state, plan = event.state, event.state.plan
        for index, device in enumerate(plan.devices.tolist()):
            reply = state.finished.get(device)
            row = ClientRow(
                round=event.server_round,
                device=self._channel.name(device),
                probability=None if plan.probability is None else float(plan.probability[index]),
                pruning_ratio=float(state.pruning_ratios[index]),
                bandwidth_share=None if plan.shares is None else float(plan.shares[index]),
                local_steps=reply.report.local_steps if reply else None,
                outcome=event.outcomes[device],
                duration_s=state.arrivals_s.get(device),
                energy_j=reply.report.energy_j if reply else None,
                started_s=state.sent_s.get(device, state.started_s),
                bytes_up=0,
                bytes_down=0,
                explored=int(plan.explored is not None and plan.explored[index]),
            )
            if truth := truths.get(device):
                row = row._replace(
                    bandwidth_share=truth.bandwidth_share,
                    local_steps=truth.local_steps,
                    outcome=truth.failure or row.outcome,
                    duration_s=truth.duration_s,
                    energy_j=truth.energy_j,
                    bytes_up=truth.bytes_up,
                    bytes_down=truth.bytes_down,
                )
            yield row

    def _candidate_rows(self, event: RoundEnded) -> Iterator[Sequence[object]]:
        polled, invited = event.state.plan.candidates, set(event.state.plan.devices.tolist())
        if polled is None:
            return
        columns = (
            polled.devices,
            polled.probability.round(6),
            polled.eligible,
            polled.sensors.round(4),
        )
        for device, probability, eligible, sensors in zip(
            *(c.tolist() for c in columns), strict=True
        ):
            name, flags = self._channel.name(device), (int(eligible), int(device in invited))
            yield event.server_round, name, probability, *flags, *sensors
