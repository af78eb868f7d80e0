"""The channel to a simulated fleet. It never sleeps, and trains only what someone will read."""

import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from simulation.grids.flights import (
    FLIGHT,
    Flights,
    Settlement,
    flights_of,
    run_of,
    settle,
    true_costs_s,
)
from simulation.grids.returns import any_able, next_online_s
from simulation.grids.workers import Workers
from simulation.participants import Participants
from simulation.world import Workload, World
from strategies.aggregation.intake import Intake
from strategies.channels.channel import NobodyLeftError
from strategies.channels.orders import EXPIRY_GRACE_S, Orders, Reply
from twins.base.arrays import Arrays, Bools, Floats, Ints
from twins.base.errors import InputError
from twins.integrator import Fate
from twins.state import TELEMETRY_INTERVAL_S, Telemetry

POLL_S = 0.2
FIRST_NODE_ID = 2
"""Device d is node d + 2; Flower keeps the id 1 for the SuperLink."""


def _without(devices: Ints, others: Any) -> Ints:
    return devices[~np.isin(devices, others)] if len(others) else devices


class SimulatedChannel:
    STATE = ("clock_s", "world", "participants", "issued", "answers", "lasting_flights")
    reading_interval_s = TELEMETRY_INTERVAL_S

    def __init__(
        self,
        workers: Workers,
        world: World,
        workload: Workload,
        participants: Participants | None = None,
    ) -> None:
        self.workers, self.world, self.workload = workers, world, workload
        self.participants = participants or Participants(len(workload.samples))
        self.clock_s, self.issued = 0.0, 0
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
        return _without(self.connected(), flights["device"][busy])

    def lasting(self) -> dict[int, int]:
        return dict(self._flights[["device", "ticket"]][self._flights["lasting"]].tolist())

    def await_devices(self, until_s: float) -> None:
        while self.clock_s < until_s:
            asked = self._flights[self._flights["lasting"]]
            asked = asked[asked["arrival_s"] > self.clock_s]
            if any_able(self.world, _without(self.connected(), asked["device"]), self.clock_s):
                return
            holders = _without(self.roster(), list(self.barred))
            back_s = next_online_s(self.world, _without(holders, asked["device"]), self.clock_s)
            if (free_s := float(asked["arrival_s"].min(initial=back_s))) == math.inf:
                why = (
                    "can be reached, and none ever will be" if len(holders) else "is left to invite"
                )
                raise NobodyLeftError(
                    f"fleet: at {self.clock_s:,.1f} s, no device that holds data {why}"
                )
            self.clock_s = min(free_s, until_s)

    def poll(self, devices: Ints, window: int) -> Telemetry:
        self._settle()
        first_reading_s = self.world.fleet.process.start_s + TELEMETRY_INTERVAL_S
        asked_s = max(self.clock_s, first_reading_s)
        self.clock_s = asked_s + POLL_S
        telemetry = self.world.telemetry(devices, asked_s, window, self.workload.samples[devices])
        return replace(telemetry, abilities=self.participants.abilities[devices])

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
        flights = self._launch(orders)
        self._flights = np.concatenate([self._flights, flights], dtype=FLIGHT)
        self.issued += len(tickets := flights["ticket"].tolist())
        told = self.participants.acting(orders, flights["steps"])
        if not orders.lasting:
            self._unread.update(
                {ticket: (told, row, flights) for row, ticket in enumerate(tickets)}
            )
        elif len(rows := np.flatnonzero(flights["fate"] == Fate.COMPLETED)):
            replies = self.workers(Orders.of_rows([(told, row) for row in rows.tolist()]), None)
            for flight, reply in zip(flights[rows], replies, strict=True):
                elapsed_s = float(flight["arrival_s"] - flight["sent_s"])
                self.answers[int(flight["ticket"])] = [reply.device, reply.metrics, elapsed_s]
        return tickets

    def recall(self, orders: Orders, sent_s: float) -> list[int]:
        now_s, self.clock_s = self.clock_s, sent_s
        tickets = self.send(orders)
        self.clock_s = now_s
        return tickets

    def receive(self, tickets: Collection[int], until_s: float, count: int) -> list[int]:
        flights, latest_s = self._flights, min(until_s, sys.float_info.max)
        due = np.flatnonzero(self._among(tickets) & (flights["arrival_s"] <= latest_s))
        due = due[np.lexsort((flights["device"][due], flights["arrival_s"][due]))[:count]]
        came = self._land(due)
        ended_s = until_s if len(came) < count else float(came["arrival_s"].max(initial=0))
        self.clock_s = max(self.clock_s, ended_s)
        return list(came["ticket"].tolist())

    def collect(self, tickets: Collection[int], intake: Intake | None = None) -> list[Reply]:
        answers = (self.answers.pop(ticket) for ticket in sorted(tickets) if ticket in self.answers)
        early = [Reply(device, metrics=said, elapsed_s=took_s) for device, said, took_s in answers]
        if not (unread := [self._unread.pop(t) for t in sorted(tickets) if t in self._unread]):
            return early
        replies = self.workers(Orders.of_rows([each[:2] for each in unread]), intake)
        flights = np.array([own[row] for _, row, own in unread], FLIGHT)
        run = run_of(flights)
        measured = (
            flights["arrival_s"] - flights["sent_s"],
            run.computed_s - run.downloaded_s,
            run.energy_j(math.inf, self.world.hardware),
            flights["cost"],
        )
        # The simulated device's own measurements replace those of this machine.
        for reply, (told, row, _), *values in zip(
            replies, unread, *(c.tolist() for c in measured), strict=True
        ):
            report = reply.report
            reply.elapsed_s, report.compute_s, report.energy_j, report.cost = values
            report.frequency_ghz = (
                told.told["frequency_ghz"][row] if "frequency_ghz" in told.told else None
            )
        return early + replies

    def abandon(self, tickets: Collection[int]) -> None:
        self._land(np.flatnonzero(self._among(tickets)))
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
        return landed

    def _settle(self) -> None:
        if self._landed:
            self._settlements += settle(
                np.concatenate(self._landed, dtype=FLIGHT), self.world, self.clock_s
            )
            self._landed, self._seen = [], None

    def _launch(self, orders: Orders) -> Flights:
        devices, people, ttl_s = orders.devices, self.participants, orders.ttl_s
        shares = self._shares(orders)
        work = self.workload.work(orders, shares, people.abilities[devices])
        work = replace(work, steps=people.steps(devices, work.steps))
        pairs = zip(devices.tolist(), orders.column("edge"), strict=True)
        attached = {device: edge for device, edge in pairs if edge is not None}
        run = self.world.execute(devices, self.clock_s, work, ttl_s, attached)
        due_s = np.where(ttl_s > EXPIRY_GRACE_S, ttl_s - EXPIRY_GRACE_S, ttl_s)
        ended_s, costs = people.replies(devices, work, run, self.world.uplink, due_s)
        noticed_s = np.minimum(run.ended_s, ttl_s) if orders.lasting else np.inf
        return flights_of(
            **vars(run),
            ticket=self.issued + np.arange(len(devices)),
            device=devices,
            sent_s=self.clock_s,
            arrival_s=self.clock_s + np.where(run.fate == Fate.COMPLETED, ended_s, noticed_s),
            expires_s=self.clock_s + ttl_s,
            share=shares * orders.trains,
            bytes_down=work.download_bytes,
            bytes_up=work.upload_bytes,
            cost=costs,
            behaviour=people.behaviours[devices],
            lasting=orders.lasting,
        )

    def _shares(self, orders: Orders) -> Floats:
        """Fix the shares at dispatch. Orders that name none split what is left equally. A score is
        too small to take any of the band."""
        if not (self.world.uplink.shared and orders.trains):
            return np.ones(len(orders.devices))
        shares = np.array(orders.column("bandwidth_share"), float)
        left = 1 - np.nansum(shares) - self._flights["share"].sum()
        unset = np.isnan(shares)
        shares[unset] = left / max(unset.sum(), 1)
        if left < -1e-9 or not (shares > 0).all():
            raise ValueError("bandwidth shares must be positive and sum to at most 1")
        return shares
