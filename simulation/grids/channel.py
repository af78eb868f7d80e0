"""The channel to a simulated fleet. It never sleeps, and trains only what someone will read."""

import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simulation.grids.flights import (
    FLIGHT,
    Flights,
    Settlement,
    flights_of,
    run_of,
    settle,
    true_costs_s,
    unsettled,
)
from simulation.grids.readings import OnReplies, Readings, Unprompted
from simulation.grids.returns import any_able, next_online_s
from simulation.grids.server_link import ServerLink
from simulation.grids.turns import band_free_s
from simulation.grids.workers import Workers
from simulation.participants import Participants
from simulation.world import NO_EDGE, Workload, World
from strategies.aggregation.intake import Intake
from strategies.channels.channel import NobodyLeftError
from strategies.channels.orders import EXPIRY_GRACE_S, UNSET, Orders, Reply
from strategies.settings import NodeSettings
from twins.base.arrays import Arrays, Bools, Floats, Ints
from twins.base.errors import InputError
from twins.integrator import Fate
from twins.state import CAPACITIES, Telemetry

FIRST_NODE_ID = 2
"""Device d is node d + 2; Flower keeps the id 1 for the SuperLink."""


def _without(devices: Ints, others: Any) -> Ints:
    return devices[~np.isin(devices, others)] if len(others) else devices


class _Batch(NamedTuple):
    orders: Orders
    shares: Floats
    tickets: Ints


class SimulatedChannel:
    STATE = (
        "clock_s",
        "world",
        "participants",
        "issued",
        "answers",
        "lasting_flights",
        "readings",
        "server_link",
        "stragglers",
    )

    def __init__(
        self,
        workers: Workers,
        world: World,
        workload: Workload,
        participants: Participants | None = None,
        nodes: NodeSettings | None = None,
    ) -> None:
        self.workers, self.world, self.workload = workers, world, workload
        self.participants = participants or Participants(len(workload.samples))
        stale_s, network = (nodes or NodeSettings()).stale_s, world.network
        self.readings: Readings = (
            Unprompted(world) if network.link_sensor else OnReplies(world, stale_s)
        )
        self.reading_interval_s = self.readings.interval_s
        self.server_link = ServerLink(network.server_mbps)
        self._together: list[_Batch] = []
        """The last orders to leave, if they divide the server's link."""
        self._left_s = 0.0
        self.clock_s, self.issued = network.start_s, 0
        self.stragglers: dict[int, float] = {}
        """Until when each device is busy with work that nobody waits for."""
        self.barred: set[int] = set()
        self.answers: dict[int, list[Any]] = {}
        """To lasting orders. They are worked out at once, so that no checkpoint holds a model."""
        self._flights = np.zeros(0, FLIGHT)
        self._landed: list[Flights] = []
        self._unread: dict[int, tuple[Orders, int, Flights]] = {}
        """By ticket: what the clients are to be told, the row in that, and its flights."""
        self._settlements: list[Settlement] = []
        self._seen: tuple[float, Ints] | None = None  # Who was online, and when.

    @property
    def lasting_flights(self) -> Arrays:
        return {name: self._flights[name][self._flights["lasting"]] for name in FLIGHT.names or ()}

    @lasting_flights.setter
    def lasting_flights(self, saved: Arrays) -> None:
        self._flights = flights_of(**saved)

    def now_s(self) -> float:
        return self.clock_s

    def charge(self, seconds: float) -> None:
        self.clock_s += seconds

    def node_id(self, device: int) -> int:
        return device + FIRST_NODE_ID

    def name(self, device: int) -> str:
        return self.world.fleet.names[device]

    def roster(self) -> Ints:
        return np.flatnonzero(self.workload.samples)

    def connected(self) -> Ints:
        """Leave out devices with no data, so that they waste no strategy's places."""
        self._settle()
        if self._seen is None or self._seen[0] != self.clock_s:
            online = self.world.online(self.clock_s)
            self._seen = self.clock_s, online[self.workload.samples[online] > 0]
        return _without(self._seen[1], list(self.barred))

    def available(self) -> Ints:
        flights = self._flights
        busy = ~flights["lasting"] | (flights["arrival_s"] > self.clock_s)
        return _without(_without(self.connected(), flights["device"][busy]), self._straggling())

    def _straggling(self) -> list[int]:
        self.stragglers = {
            d: until_s for d, until_s in self.stragglers.items() if until_s > self.clock_s
        }
        return list(self.stragglers)

    def lasting(self) -> dict[int, int]:
        return dict(self._flights[["device", "ticket"]][self._flights["lasting"]].tolist())

    def await_devices(self, until_s: float) -> None:
        while self.clock_s < until_s:
            asked = self._flights[self._flights["lasting"]]
            asked = asked[asked["arrival_s"] > self.clock_s]
            busy = [*asked["device"].tolist(), *self._straggling()]
            if any_able(self.world, _without(self.connected(), busy), self.clock_s):
                return
            holders = _without(self.roster(), list(self.barred))
            back_s = next_online_s(self.world, _without(holders, busy), self.clock_s)
            back_s = min([back_s, *self.stragglers.values()])
            if (free_s := float(asked["arrival_s"].min(initial=back_s))) == math.inf:
                why = (
                    "can be reached, and none ever will be" if len(holders) else "is left to invite"
                )
                raise NobodyLeftError(
                    f"fleet: at {self.clock_s:,.1f} s, no device that holds data {why}"
                )
            self.clock_s = min(free_s, until_s)

    def poll(self, devices: Ints, window: int) -> Telemetry:
        telemetry, self.clock_s = self.readings.poll(
            devices, window, self.clock_s, self.connected()
        )
        heard, hardware = ~np.isnan(telemetry.time_s[:, -1:]), self.world.hardware
        return replace(
            telemetry,
            samples=np.where(heard[:, 0], self.workload.samples[devices], np.nan),
            abilities=self.participants.abilities[devices] | ~heard,
            capacities=np.where(heard, [getattr(hardware, name) for name in CAPACITIES], np.nan),
        )

    def query(self, devices: Ints) -> Telemetry:
        """Ask these devices for their readings now, and wait for the answers."""
        delay_s = self.world.delay_s(devices, self.clock_s)
        self.readings.note_replies(devices, self.clock_s + delay_s / 2, self.clock_s + delay_s)
        self.clock_s += float(delay_s.max(initial=0))
        return self.poll(devices, 1)

    def take_late_replies(self) -> list[Reply]:
        """A simulated device abandons its work when its round closes."""
        return []

    def announce(self, payments: Mapping[int, float]) -> None:
        self._settle()
        self.participants.adapt(payments, true_costs_s(self._settlements))

    def take_settlements(self) -> list[Settlement]:
        """Return what became of the work that has ended since the last call."""
        self._settle()
        settlements, self._settlements = self._settlements, []
        return settlements

    def unsettled(self) -> dict[str, float]:
        """Return the energy and the bytes so far of the work that has not ended."""
        return unsettled(self._flights, self.world, self.clock_s)

    def send(self, orders: Orders) -> list[int]:
        if not len(orders.devices):
            return []
        if len(
            unknown := orders.devices[
                (orders.devices < 0) | (orders.devices >= len(self.workload.samples))
            ]
        ):
            raise InputError(f"strategy: there is no device {unknown[0]}")
        old = self._flights
        self.abandon(
            old["ticket"][(old["expires_s"] < self.clock_s) & (self.clock_s < old["arrival_s"])]
        )
        batch = self._batch(orders)
        # Orders that leave at one instant divide the server's link, so the earlier are priced anew.
        together = [*self._together, batch] if self._left_s == self.clock_s else [batch]
        again = self._among([ticket for each in together[:-1] for ticket in each.tickets])
        self._flights = self._flights[~again]
        sent = [each.orders for each in together]
        server_mbps = self.server_link.divide(sent, self._flights, self.clock_s)
        for each in together:
            self._launch(each, self.clock_s, server_mbps)
        self._together, self._left_s = together if server_mbps[0] < math.inf else [], self.clock_s
        if orders.trains:
            self.readings.query_stale(self.available, self.clock_s)
        return list(batch.tickets.tolist())

    def recall(self, orders: Orders, sent_s: float) -> list[int]:
        batch = self._batch(orders)
        self._launch(batch, sent_s, self.server_link.part_of(int(orders.devices[0])))
        return list(batch.tickets.tolist())

    def receive(self, tickets: Collection[int], until_s: float, count: int) -> list[int]:
        flights, latest_s = self._flights, min(until_s, sys.float_info.max)
        due = np.flatnonzero(self._among(tickets) & (flights["arrival_s"] <= latest_s))
        due = due[np.lexsort((flights["device"][due], flights["arrival_s"][due]))[:count]]
        came = self._land(due)
        if len(answered := came[came["fate"] == Fate.COMPLETED]):
            taken_s = answered["sent_s"] + answered["downloaded_s"]
            self.readings.note_replies(answered["device"], taken_s, answered["arrival_s"])
        ended_s = until_s if len(came) < count else float(came["arrival_s"].max(initial=0))
        self.clock_s = max(self.clock_s, ended_s)
        return list(came["ticket"].tolist())

    def collect(self, tickets: Collection[int], intake: Intake | None = None) -> list[Reply]:
        answers = (self.answers.pop(ticket) for ticket in sorted(tickets) if ticket in self.answers)
        early = [Reply(device, metrics=said, elapsed_s=took_s) for device, said, took_s in answers]
        if not (unread := [self._unread.pop(t) for t in sorted(tickets) if t in self._unread]):
            return early
        replies = self.workers(told := Orders.of_rows([each[:2] for each in unread]), intake)
        flights = np.array([own[row] for _, row, own in unread], FLIGHT)
        run = run_of(flights)
        energy_j = run.energy_j(math.inf, self.world.hardware)
        measured = (
            flights["arrival_s"] - flights["sent_s"],
            run.computed_s - run.downloaded_s,
            np.where(self.readings.meters_energy, energy_j, UNSET),
            flights["cost"],
            np.where(run.queued_s > 0, run.queued_s, UNSET),
        )
        # The simulated device's own measurements replace those of this machine.
        for reply, frequency_ghz, *values in zip(
            replies, told.column("frequency_ghz"), *(c.tolist() for c in measured), strict=True
        ):
            report = reply.report
            reply.elapsed_s, report.compute_s, report.energy_j, report.cost, report.queued_s = (
                values
            )
            report.frequency_ghz = frequency_ghz
        return early + replies

    def abandon(self, tickets: Collection[int]) -> None:
        left = self._land(np.flatnonzero(self._among(tickets)))
        if self.world.network.busy_stragglers:
            # The server learns of a failure only when the message expires.
            ends = np.isin(left["fate"], (Fate.COMPLETED, Fate.LATE)) & np.isfinite(left["ended_s"])
            until_s = np.where(ends, left["sent_s"] + left["ended_s"], left["expires_s"])
            self.stragglers.update(zip(left["device"].tolist(), until_s.tolist(), strict=True))
        for ticket in tickets:
            self._unread.pop(ticket, None)
            self.answers.pop(ticket, None)
        self._settle()

    def _among(self, tickets: Collection[int]) -> Bools:
        return np.isin(self._flights["ticket"], np.fromiter(tickets, np.int64))

    def _land(self, rows: Ints) -> Flights:
        if len(landed := self._flights[rows]):
            self._flights = np.delete(self._flights, rows)
            self._landed.append(landed)
            self._together = []
        return landed

    def _settle(self) -> None:
        if self._landed:
            self._settlements += settle(
                np.concatenate(self._landed, dtype=FLIGHT), self.world, self.clock_s
            )
            self._landed, self._seen = [], None

    def _batch(self, orders: Orders) -> _Batch:
        tickets = self.issued + np.arange(len(orders.devices))
        self.issued += len(tickets)
        return _Batch(orders, self._shares(orders), tickets)

    def _launch(self, batch: _Batch, sent_s: float, server_mbps: Floats) -> None:
        orders, flights = batch.orders, self._priced(batch, sent_s, server_mbps)
        self._flights = np.concatenate([self._flights, flights], dtype=FLIGHT)
        told, tickets = self.participants.acting(orders, flights["steps"]), batch.tickets.tolist()
        if not orders.lasting:
            self._unread.update({t: (told, row, flights) for row, t in enumerate(tickets)})
            return
        for ticket in tickets:
            self.answers.pop(ticket, None)
        if len(rows := np.flatnonzero(flights["fate"] == Fate.COMPLETED)):
            replies = self.workers(Orders.of_rows([(told, row) for row in rows.tolist()]), None)
            for flight, reply in zip(flights[rows], replies, strict=True):
                elapsed_s = float(flight["arrival_s"] - flight["sent_s"])
                self.answers[int(flight["ticket"])] = [reply.device, reply.metrics, elapsed_s]

    def _priced(self, batch: _Batch, sent_s: float, server_mbps: Floats) -> Flights:
        orders, shares, tickets = batch
        devices, people, ttl_s = orders.devices, self.participants, orders.ttl_s
        work = self.workload.work(orders, shares, people.abilities[devices])
        work = replace(
            work,
            steps=people.steps(devices, work.steps),
            broadcast_mbps=np.minimum(work.broadcast_mbps, server_mbps[0]),
            gather_mbps=np.minimum(work.gather_mbps, server_mbps[1]),
        )
        edges = np.array(orders.column("edge", NO_EDGE))
        if any(orders.column("in_turn")):
            work = replace(work, band_free_s=band_free_s(self.world, devices, sent_s, work, ttl_s))
        run = self.world.execute(devices, sent_s, work, ttl_s, edges)
        due_s = np.where(ttl_s > EXPIRY_GRACE_S, ttl_s - EXPIRY_GRACE_S, ttl_s)
        due_s = np.minimum(due_s - orders.grace_s, orders.column("time_budget_s", np.inf))
        ended_s, costs = people.replies(devices, work, run, self.world.uplink, due_s)
        noticed_s = np.minimum(run.ended_s, ttl_s) if orders.lasting else np.inf
        return flights_of(
            **vars(run),
            ticket=tickets,
            device=devices,
            sent_s=sent_s,
            arrival_s=sent_s + np.where(run.fate == Fate.COMPLETED, ended_s, noticed_s),
            expires_s=sent_s + ttl_s,
            share=shares * orders.trains,
            bytes_down=work.download_bytes,
            bytes_up=work.upload_bytes,
            broadcast_mbps=work.broadcast_mbps,
            gather_mbps=work.gather_mbps,
            edge=edges,
            cost=costs,
            behaviour=people.behaviours[devices],
            lasting=orders.lasting,
        )

    def _shares(self, orders: Orders) -> Floats:
        """Fix the shares at dispatch. Orders that name none split what is left equally. A score is
        too small to take any of the band."""
        if not (self.world.uplink.shared and orders.trains) or any(orders.column("in_turn")):
            return np.ones(len(orders.devices))
        shares = np.array(orders.column("bandwidth_share"), float)
        left = 1 - np.nansum(shares) - self._flights["share"].sum()
        unset = np.isnan(shares)
        shares[unset] = left / max(unset.sum(), 1)
        if left < -1e-9 or not (shares > 0).all():
            raise ValueError("bandwidth shares must be positive and sum to at most 1")
        return shares
