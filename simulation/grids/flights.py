"""Work on its way in a simulated fleet, and what became of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simulation.conduct import BEHAVIOURS
from simulation.world import World
from twins.base.arrays import Floats, Ints
from twins.integrator import Execution, Fate
from twins.work import Transfers

WHOLE = ("ticket", "device", "bytes_down", "bytes_up", "behaviour", "edge", "fate", "steps")
LIMITS = ("broadcast_mbps", "gather_mbps")
FLIGHT = np.dtype(
    [
        *((name, np.int64) for name in WHOLE),
        *((name, float) for name in ("sent_s", "arrival_s", "expires_s", "share", "cost", *LIMITS)),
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
    delivered: bool
    """An update of its reached the server."""


def true_costs_s(settlements: Iterable[Settlement]) -> dict[int, float]:
    """Add up the work of each device's delivered updates."""
    costs_s: defaultdict[int, float] = defaultdict(float)
    for each in settlements:
        costs_s[each.device] += each.work_s * each.delivered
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
        *bytes_sent(flights, world, duration_s),
        behaviours,
        run.ended_s,
        ended & completed & (flights["bytes_up"] > 0),
    )
    return map(Settlement, *(column.tolist() for column in columns))


def bytes_sent(flights: Flights, world: World, within_s: Floats) -> Ints:
    """Return what had gone down and up so long after dispatch, with a transfer's finished part."""
    run, within_s = run_of(flights), np.minimum(within_s, flights["ended_s"])
    starts_s, ends_s = np.array(
        [[run.began_s, run.uploading_s], [run.downloaded_s, run.uploaded_s]]
    )
    done = ends_s <= within_s
    sent = np.array([flights["bytes_down"], flights["bytes_up"]]) * done
    under_way = ((starts_s < within_s) & ~done).any(0)
    for sent_s in np.unique(flights["sent_s"][under_way]).tolist():
        own = flights[rows := np.flatnonzero(under_way & (flights["sent_s"] == sent_s))]
        transfers = Transfers(
            own["bytes_down"],
            own["bytes_up"],
            np.where(own["share"] > 0, own["share"], 1),
            *(own[name] for name in LIMITS),
        )
        moved = world.bytes_moved(
            own["device"], sent_s, transfers, run[rows], within_s[rows], own["edge"]
        )
        sent[:, rows] = np.where(done[:, rows], sent[:, rows], moved.round())
    return np.asarray(sent)


def unsettled(flights: Flights, world: World, now_s: float) -> dict[str, float]:
    """Return what work that goes on has cost so far."""
    within_s = now_s - flights["sent_s"]
    down, up = bytes_sent(flights, world, within_s).sum(1).tolist()
    energy_j = float(run_of(flights).energy_j(within_s, world.hardware).sum())
    return {"energy_j": energy_j, "bytes_up": up, "bytes_down": down}
