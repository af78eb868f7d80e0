"""Work on its way in a simulated fleet, and what became of it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Message

from simulation.world import World
from strategies.protocol.contract import Instruction
from twins.integrator import Execution, Fate


@dataclass(order=True)
class Flight:
    """A message on its way. Flights sort by arrival."""

    arrival_s: float
    device: int
    message: Message = field(compare=False)
    instruction: Instruction = field(compare=False)
    sent_s: float = field(compare=False)
    share: float = field(compare=False)
    size_bytes: tuple[int, int] = field(compare=False)
    run: Execution = field(compare=False)
    energy_j: float = field(compare=False)
    """If it runs to its end."""
    cost: float = field(compare=False)
    behaviour: str = field(compare=False)
    misconduct: dict[str, Any] = field(compare=False)
    reply: Message | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Settlement:
    """What really became of one invitation. It is for the records; no strategy sees it."""

    device: int
    sent_s: float
    failure: str | None
    duration_s: float
    energy_j: float
    local_steps: int
    bandwidth_share: float
    bytes_down: int
    bytes_up: int
    behaviour: str
    work_s: float
    """Its true cost: the duration less any stalling."""


def true_costs_s(settlements: Iterable[Settlement]) -> dict[int, float]:
    """Add up the work of each device's delivered updates."""
    costs_s: defaultdict[int, float] = defaultdict(float)
    for each in settlements:
        costs_s[each.device] += each.work_s * bool(each.bytes_up)
    return costs_s


def settle(flights: list[Flight], world: World, now_s: float) -> list[Settlement]:
    """End these flights now, finished or not, and take their energy from the batteries."""
    run = Execution(*map(np.array, zip(*(vars(f.run).values() for f in flights), strict=True)))
    sent_s = np.array([flight.sent_s for flight in flights])
    devices = np.array([flight.device for flight in flights])
    energies_j = world.spend(devices, run, sent_s, now_s).tolist()
    return [_settlement(*pair, now_s) for pair in zip(flights, energies_j, strict=True)]


def _settlement(flight: Flight, energy_j: float, now_s: float) -> Settlement:
    ended_s = work_s = float(flight.run.ended_s)
    fate = Fate(int(flight.run.fate))
    if flight.arrival_s < math.inf and flight.behaviour == "stalling":
        ended_s = flight.arrival_s - flight.sent_s
    ended = min(flight.sent_s + ended_s, flight.arrival_s) <= now_s
    duration_s = ended_s if ended else now_s - flight.sent_s
    return Settlement(
        flight.device,
        flight.sent_s,
        fate.name.lower() if ended and fate not in (Fate.COMPLETED, Fate.LATE) else None,
        duration_s,
        energy_j,
        int(flight.run.steps),
        flight.share,
        flight.size_bytes[0] if flight.run.downloaded_s <= duration_s else 0,
        flight.size_bytes[1] if ended and fate == Fate.COMPLETED else 0,
        flight.behaviour,
        work_s,
    )
