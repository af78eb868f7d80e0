"""What a planner decides for a round, and what it is told afterwards."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import ArrayRecord, Message

from strategies.channels.channel import FleetView
from strategies.protocol.contract import Report
from strategies.submodels.layout import Cost
from twins.base.arrays import Bools, Floats, Ints
from twins.base.errors import InputError

if TYPE_CHECKING:
    from predictor.evidence import Evidence


@dataclass(frozen=True)
class Horizon:
    """How far a run goes, unless it reaches a target first."""

    rounds: float = math.inf
    until_s: float = math.inf


@dataclass(frozen=True)
class Candidates:
    """The polled devices, invited or not."""

    devices: Ints
    sensors: Floats
    """The newest readings, [device, sensor]."""
    probability: Floats
    """Of the plan sent, or else of the lightest plan."""
    eligible: Bools
    evidence: "Evidence | None" = None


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
    frequencies_ghz: Floats | None = None
    edge: int | None = None
    broadcast_mbps: float | None = None
    full_batch: bool = False
    scouts: Ints | None = None
    """Devices that are not invited, but asked to score the model. They may answer rounds later."""
    patience_s: Floats | None = None
    """Where it is beyond the deadline, how long the round waits for a device that stays online."""
    fixed_weights: Floats | None = None
    """Where it is not 0, the share of the mean that a device's update makes up."""
    model_width: float = 1.0
    """The share of the model that is awake. No device gets more, and scouts score that part."""

    def __post_init__(self) -> None:
        """Take lists too, and refuse a plan that would make wrong records. Users write planners."""
        devices = np.asarray(self.devices)
        whole = devices.ndim == 1 and (devices.dtype.kind in "iu" or not len(devices))
        if not whole or len(np.unique(devices)) < len(devices):
            raise InputError("strategy: a plan's devices must be distinct, from fleet.available()")
        object.__setattr__(self, "devices", devices.astype(np.int64))
        if not 0 < self.deadline_s < np.inf:
            raise InputError(
                f"strategy: a plan's deadline_s is {self.deadline_s}, not a positive number"
            )
        if self.quorum is not None and self.quorum < 1:
            raise InputError(f"strategy: a plan's quorum is {self.quorum}, not a positive number")
        for name, most in (("widths", 1), ("steps", 2**31), ("shares", 1 + 1e-9)):
            if (given := getattr(self, name)) is not None:
                values = np.asarray(given)
                if values.shape != devices.shape or not ((values > 0) & (values <= most)).all():
                    raise InputError(
                        f"strategy: a plan's {name} need one value for each device, "
                        f"above 0 and at most {most:.0f}"
                    )
                object.__setattr__(self, name, values)
        if self.shares is not None and self.shares.sum() > 1 + 1e-9:
            raise InputError(f"strategy: a plan's shares sum to {self.shares.sum():.4g}, above 1")

    @property
    def waits_s(self) -> dict[int, float]:
        """How long the round may wait for each device."""
        patience_s = np.zeros(len(self.devices)) if self.patience_s is None else self.patience_s
        waits_s = np.maximum(patience_s, self.deadline_s)
        return dict(zip(self.devices.tolist(), waits_s.tolist(), strict=True))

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


@dataclass(frozen=True)
class Tiers:
    """A round of the hierarchy, with an entry for each polled device."""

    devices: Ints
    edges: Ints
    frequency_ghz: Floats
    importance: Floats
    budget_j: float
    spent_j: Floats
    queue_j: Floats
    """Once the round has ended, what the queue was charged and where it then stood."""


@dataclass(frozen=True)
class Payment:
    device: int
    quality: float
    reported_cost: float
    audited_cost: float
    reputation: float
    payment: float
    flagged: bool
    accepted: bool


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
    errors: dict[int, str] = field(default_factory=dict)
    waited_s: float = 0.0
    sent_s: dict[int, float] = field(default_factory=dict)
    """For devices that were not invited at `started_s`, when they were."""
    exchanges: "list[RoundState] | None" = None
    """For a round of several exchanges, each of them."""
    tiers: Tiers | None = None
    scouting: list[Message] = field(default_factory=list)
    scored: set[int] = field(default_factory=set)
    """The messages to this round's scouts, and whose scores came, whenever they were asked."""
    screened_out: set[int] = field(default_factory=set)
    """Devices that finished, but whose updates were too poor to use."""
    expelled: set[int] = field(default_factory=set)
    payments: list[Payment] = field(default_factory=list)

    @property
    def outcomes(self) -> dict[int, str]:
        """What the server can tell of each invited device. A silent failure looks late."""
        quorum_met = self.plan.quorum is not None and len(self.arrivals_s) >= self.plan.quorum
        return {
            **dict.fromkeys(self.plan.devices.tolist(), "discarded" if quorum_met else "late"),
            **dict.fromkeys(self.errors, "error"),
            **dict.fromkeys(self.rejected, "rejected"),
            **dict.fromkeys(self.finished, "completed"),
            **dict.fromkeys(self.screened_out, "discarded"),
        }

    def timed(self, devices: Ints) -> Bools:
        """Say who finished or ran out of time. An error or a bad reply tells nothing of speed."""
        return ~np.isin(devices, [*self.errors, *self.rejected])


class Planner(ABC):
    """Chooses who trains what. A selector needs only `plan`."""

    prunes = False
    """Set this if plans give widths; they are then cut by the `pruning` settings."""

    @abstractmethod
    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan: ...

    def see_horizon(self, horizon: Horizon) -> None:
        """Take note of how long the run is, before its first round and on resuming."""
        return

    def see_model(self, arrays: ArrayRecord) -> None:
        """Take note of the global model, just before `plan`."""
        return

    def starting_model(self, arrays: ArrayRecord) -> ArrayRecord:
        """Return the model that the round just planned starts from."""
        return arrays

    def learn(self, server_round: int, state: RoundState) -> None:
        """Take note of how the round went."""
        return
