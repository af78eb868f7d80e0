"""What a planner decides for a round, and what it is told afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from strategies.channels.channel import FleetView
from strategies.channels.orders import Orders, Reply
from strategies.submodels.layout import Cost
from twins.base.arrays import Arrays, Bools, Floats, Ints
from twins.base.errors import InputError

if TYPE_CHECKING:
    from predictor.evidence import Evidence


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
    quorum: int | None = None
    """Close the round once this many devices have replied."""
    equal_weights: bool = False
    """Average the updates equally rather than by their numbers of examples."""
    patience_s: Floats | None = None
    """Where it is beyond the deadline, how long the round waits for a device that stays online."""
    grace_s: float = 0.0
    """If most replies have not come by the deadline, how much longer the round may wait."""
    told: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the devices' `Instruction`, each for all of them or with an entry each."""
    probability: Floats | None = None
    explored: Bools | None = None
    candidates: Candidates | None = None
    skip_reason: str = ""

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
    def waits_s(self) -> Floats:
        """How long the round may wait for each device."""
        patience_s = np.zeros(len(self.devices)) if self.patience_s is None else self.patience_s
        return np.maximum(patience_s, self.deadline_s + self.grace_s)

    @property
    def awaited(self) -> Bools:
        """Who is waited for beyond the deadline, whatever the others do."""
        patience_s = np.zeros(len(self.devices)) if self.patience_s is None else self.patience_s
        return patience_s > self.deadline_s

    @classmethod
    def skip(
        cls, reason: str, deadline_s: float, candidates: Candidates | None = None
    ) -> "RoundPlan":
        return cls(np.zeros(0, np.int64), deadline_s, candidates=candidates, skip_reason=reason)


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
    finished: dict[int, Reply] = field(default_factory=dict)
    rejected: dict[int, str] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    waited_s: float = 0.0
    sent_s: dict[int, float] = field(default_factory=dict)
    """For devices that were not invited at `started_s`, when they were."""
    exchanges: "list[RoundState] | None" = None
    """For a round of several exchanges, each of them."""
    tiers: Tiers | None = None
    model_width: float = 1.0
    """The share of the model that was awake."""
    scored: set[int] = field(default_factory=set)
    """The scouts whose scores came, whenever they were asked."""
    screened_out: set[int] = field(default_factory=set)
    """Devices that finished, but whose updates were too poor to use."""
    expelled: set[int] = field(default_factory=set)
    payments: list[Payment] = field(default_factory=list)

    def note_sent(self, orders: Orders) -> None:
        pairs = zip(orders.devices.tolist(), orders.models, strict=True)
        self.costs.update({device: model.cost for device, model in pairs if model.cost})

    def note(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            if reply.error:
                self.errors[reply.device] = reply.error
                continue
            self.arrivals_s[reply.device] = reply.elapsed_s
            if reply.rejection:
                self.rejected[reply.device] = reply.rejection
            else:
                self.finished[reply.device] = reply
        # Sums over them must not depend on the order of arrival.
        rows = {device: row for row, device in enumerate(self.plan.devices.tolist())}
        order = sorted(self.finished, key=lambda device: rows.get(device, device))
        self.finished = {device: self.finished[device] for device in order}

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

    def own_parts(self) -> list[Any]:
        """Return the parts of the round that come with this planner."""
        return []

    def see_model(self, arrays: Arrays) -> None:
        """Take note of the global model, just before `plan`."""
        return

    def learn(self, server_round: int, state: RoundState) -> None:
        """Take note of how the round went."""
        return
