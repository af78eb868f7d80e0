"""Work on its way in a simulated fleet, and what became of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simulation.conduct import BEHAVIOURS
from simulation.world import World
from twins.integrator import Execution, Fate

WHOLE = ("ticket", "device", "bytes_down", "bytes_up", "behaviour", "fate", "steps")
FLIGHT = np.dtype(
    [
        *((name, np.int64) for name in WHOLE),
        *((name, float) for name in ("sent_s", "arrival_s", "expires_s", "share", "cost")),
        *((each.name, float) for each in fields(Execution) if each.name not in WHOLE),
        ("lasting", bool),
    ]
)
"""`arrival_s` is infinite for work that fails, unless it is lasting: that loss is noticed."""
Flights = NDArray[Any]
FAILURES = np.array([None if f in (Fate.COMPLETED, Fate.LATE) else f.name.lower() for f in Fate])


def flights_of(**columns: Any) -> Flights:
    flights = np.zeros(len(columns["device"]), FLIGHT)
    for name, values in columns.items():
        flights[name] = values
    return flights


def run_of(flights: Flights) -> Execution:
    return Execution(*(flights[each.name] for each in fields(Execution)))


class Settlement(NamedTuple):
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


def settle(flights: Flights, world: World, now_s: float) -> Iterable[Settlement]:
    """End these flights now, finished or not, and take their energy from the batteries."""
    run, sent_s, arrival_s = run_of(flights), flights["sent_s"], flights["arrival_s"]
    behaviours, completed = np.array(BEHAVIOURS)[flights["behaviour"]], run.fate == Fate.COMPLETED
    ended_s = np.where(completed & (behaviours == "stalling"), arrival_s - sent_s, run.ended_s)
    ended = np.minimum(sent_s + ended_s, np.where(completed, arrival_s, np.inf)) <= now_s
    duration_s = np.where(ended, ended_s, now_s - sent_s)
    columns = (
        flights["device"],
        sent_s,
        FAILURES[np.where(ended, run.fate, Fate.LATE)],
        duration_s,
        world.spend(flights["device"], run, sent_s, now_s),
        run.steps,
        flights["share"],
        flights["bytes_down"] * (run.downloaded_s <= duration_s),
        flights["bytes_up"] * (ended & completed),
        behaviours,
        run.ended_s,
    )
    return map(Settlement, *(column.tolist() for column in columns))
