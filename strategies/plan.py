"""What a planner decides for a round, and what it is told afterwards."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord

from strategies.channel import FleetView
from strategies.contract import Report
from strategies.layout import Cost
from twins.state import Bools, Floats, Ints


@dataclass(frozen=True)
class Candidates:
    """The polled devices, invited or not."""

    devices: Ints
    sensors: Floats
    """The newest readings, [device, sensor]."""
    probability: Floats
    """Of the plan sent, or else of the lightest plan."""
    eligible: Bools


@dataclass(frozen=True)
class RoundPlan:
    """Arrays have one entry per invited device. Where one is None, devices use their defaults."""

    devices: Ints
    deadline_s: float
    widths: Floats | None = None
    steps: Ints | None = None
    shares: Floats | None = None
    stop_in_time: bool = False
    leads_s: Floats | None = None
    uploads_s: Floats | None = None
    """The time expected outside computing and uploading, and for uploading. A real device cannot
    measure these, and needs them to stop in time."""
    quorum: int | None = None
    """Close the round once this many devices have replied."""
    equal_weights: bool = False
    """Average the updates equally rather than by their numbers of examples."""
    own_classes_only: bool = False
    """Devices train, and are averaged into, only the outputs of the classes that they hold."""
    probability: Floats | None = None
    explored: Bools | None = None
    candidates: Candidates | None = None
    skip_reason: str = ""

    @classmethod
    def skip(
        cls, reason: str, deadline_s: float, candidates: Candidates | None = None
    ) -> "RoundPlan":
        return cls(np.zeros(0, np.int64), deadline_s, candidates=candidates, skip_reason=reason)


@dataclass(frozen=True)
class Finished:
    """A sound reply, without its arrays."""

    elapsed_s: float
    num_examples: int
    report: Report


@dataclass
class RoundState:
    """The round in progress. The loop reads its deadline and closing rule from it."""

    plan: RoundPlan
    started_s: float
    costs: dict[int, Cost] = field(default_factory=dict)
    """Of each device's sub-model; a device without an entry has the whole model."""
    arrivals_s: dict[int, float] = field(default_factory=dict)
    finished: dict[int, Finished] = field(default_factory=dict)
    rejected: dict[int, str] = field(default_factory=dict)
    waited_s: float = 0.0
    sent_s: dict[int, float] = field(default_factory=dict)
    """For devices that were not invited at `started_s`, when they were."""


class Planner(ABC):
    """Chooses who trains what. A selector needs only `plan`."""

    prunes = False
    """Set this if plans give widths; they are then cut by the `pruning` settings."""

    @abstractmethod
    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan: ...

    def see_model(self, arrays: ArrayRecord) -> None:
        """Take note of the global model, just before `plan`."""
        return

    def learn(self, server_round: int, state: RoundState) -> None:
        """Take note of how the round went."""
        return
