"""What a planner decides for a round, and what it is told afterwards."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from strategies.channel import FleetView
from strategies.contract import Report
from twins.state import Bools, Floats, Ints

NOBODY_ONLINE = "no device is online"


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
    quorum: int | None = None
    """Close the round once this many devices have replied."""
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
    pruning_ratios: Floats
    arrivals_s: dict[int, float] = field(default_factory=dict)
    finished: dict[int, Finished] = field(default_factory=dict)
    rejected: dict[int, str] = field(default_factory=dict)


class Planner(Protocol):
    """Chooses who trains what. A selector needs only `plan`."""

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan: ...

    def learn(self, server_round: int, state: RoundState) -> None:
        """Take note of how the round went."""
        return
