"""A Grid that wraps any Grid with a fleet, and delivers replies in simulated time."""

import heapq
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from simulation.conduct import BEHAVIOURS
from simulation.grids.batch_grid import FIRST_NODE_ID, BatchGrid, LocalGrid
from simulation.grids.errands import Errand
from simulation.grids.flights import Flight, Settlement, settle, true_costs_s
from simulation.grids.returns import next_online_s
from simulation.participants import Participants
from simulation.world import Workload, World
from strategies.channels.channel import EXPIRY_GRACE_S, NobodyLeftError, Reply
from strategies.protocol.contract import REPORT, Instruction, Introduction, Report
from strategies.protocol.flower_internals import config_key, config_of, report_of, with_content
from strategies.protocol.records import entries, filled
from strategies.submodels.padding import Outline, Padding
from twins.base.arrays import Floats, Ints
from twins.base.errors import InputError
from twins.integrator import Execution, Fate
from twins.state import SENSORS, TELEMETRY_INTERVAL_S, Telemetry

POLL_S = 0.2


def _with_arrays(content: RecordDict, change: Callable[[ArrayRecord], ArrayRecord]) -> RecordDict:
    changed = {key: change(record) for key, record in content.array_records.items()}
    return RecordDict({**content, **changed})


def _without(devices: Ints, others: Iterable[int]) -> Ints:
    return devices[~np.isin(devices, list(others))]


def _as_reply(answer: Message | None, message: Message) -> Message:
    if answer is None or answer.has_error():
        error = answer.error if answer else Error(0, "the client did not answer")
        return Message(error, reply_to=message)
    if answer.metadata.reply_to_message_id == message.metadata.message_id:
        return answer
    return Message(answer.content, reply_to=message)


class FleetGrid(LocalGrid):
    """It never sleeps, and it runs a message only once someone is about to read the reply.

    `inner_ids` gives the inner grid's node for each device. It is also the strategies' `Channel`.
    """

    STATE = ("clock_s", "world", "participants", "errands")

    def __init__(
        self,
        inner: Grid,
        inner_ids: Sequence[int],
        world: World,
        workload: Workload,
        participants: Participants | None = None,
    ) -> None:
        super().__init__()
        self._inner, self._inner_ids = inner, inner_ids
        self.world, self.workload = world, workload
        self.participants = participants or Participants(len(inner_ids))
        self.clock_s = 0.0
        self.barred: set[int] = set()
        self._flights: list[Flight] = []  # A heap.
        self._landed: list[Flight] = []
        self._answers: dict[str, Message] = {}
        self._settlements: list[Settlement] = []
        self._errands: list[Errand] = []
        self._seen: tuple[float, Ints] | None = None  # Who was online, and when.

    @property
    def errands(self) -> Sequence[Sequence[Any]]:
        return self._errands

    @errands.setter
    def errands(self, saved: Sequence[Sequence[Any]]) -> None:
        self._errands = [Errand(*fields) for fields in saved]

    def now_s(self) -> float:
        return self.clock_s

    def node_id(self, device: int) -> int:
        return device + FIRST_NODE_ID

    def name(self, device: int) -> str:
        return self.world.fleet.names[device]

    @property
    def population(self) -> int:
        return int(np.count_nonzero(self.workload.samples))

    def roster(self) -> Ints:
        return np.flatnonzero(self.workload.samples)

    def available(self) -> Ints:
        return _without(self.connected(), [*self.detached(), *(f.device for f in self._flights)])

    def connected(self) -> Ints:
        return _without(self._online(), self.barred)

    def await_devices(self, until_s: float) -> None:
        while self.clock_s < until_s and not len(_without(self.connected(), self.detached())):
            holders = _without(self.roster(), self.barred)
            back_s = next_online_s(self.world, _without(holders, self.connected()), self.clock_s)
            free_s = min([back_s, *(e.ends_s for e in self._errands if e.ends_s > self.clock_s)])
            if free_s == math.inf:
                why = "is online, and none ever will be" if len(holders) else "is left to invite"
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

    def push(self, messages: Sequence[Message]) -> None:
        self.push_messages(messages)

    def detach(self, devices: Collection[int]) -> None:
        flights = self._take_flights(devices)
        if answered := [flight for flight in flights if flight.arrival_s < math.inf]:
            self._run_clients(answered)
        self._errands += map(Errand.of, flights)

    def detached(self) -> set[int]:
        return {errand.device for errand in self._errands if errand.ends_s > self.clock_s}

    def await_answers(self, devices: Collection[int], until_s: float) -> None:
        ends_s = (errand.ends_s for errand in self._errands if errand.device in devices)
        self.clock_s = max(self.clock_s, min(until_s, max(ends_s, default=0.0)))

    def take_answers(self) -> list[Reply]:
        ended = self._end_errands(lambda errand: errand.ends_s <= self.clock_s)
        return [Reply(f.device, f.reply, f.arrival_s - f.sent_s) for f in ended if f.reply]

    def _end_errands(self, ends: Callable[[Errand], bool]) -> list[Flight]:
        ended = [e.as_flight(self.node_id(e.device)) for e in self._errands if ends(e)]
        self._errands = [errand for errand in self._errands if not ends(errand)]
        self._landed += ended
        return ended

    def announce(self, payments: Mapping[int, float]) -> None:
        self._settle()
        self.participants.adapt(payments, true_costs_s(self._settlements))

    def recall(self, message: Message, sent_s: float) -> None:
        now_s, self.clock_s = self.clock_s, sent_s
        self.push_messages([message])
        self.clock_s = now_s

    def next_reply(self, until_s: float, wanted: int | None = None) -> Reply | None:
        latest_s = min(until_s, sys.float_info.max)  # A failed device "arrives" at infinity.
        if not self._flights or not self._flights[0].arrival_s <= latest_s:
            self.clock_s = max(self.clock_s, until_s)
            return None
        if self._flights[0].reply is None:
            due = sorted(flight for flight in self._flights if flight.arrival_s <= latest_s)
            self._run_clients([flight for flight in due[:wanted] if flight.reply is None])
        flight = heapq.heappop(self._flights)
        self.clock_s = max(self.clock_s, flight.arrival_s)
        self._landed.append(flight)
        assert flight.reply is not None
        return Reply(flight.device, flight.reply, flight.arrival_s - flight.sent_s)

    def abandon(self, devices: Collection[int] | None = None) -> None:
        self._landed += self._take_flights(devices)
        if devices:
            self._end_errands(lambda errand: errand.device in devices)
        self._settle()

    def _take_flights(self, devices: Collection[int] | None) -> list[Flight]:
        taken = [f for f in self._flights if devices is None or f.device in devices]
        kept = (f for f in self._flights if devices is not None and f.device not in devices)
        self._flights = sorted(kept)
        return taken

    def take_settlements(self) -> list[Settlement]:
        """Return what became of the work that has ended since the last call."""
        self._settle()
        settlements, self._settlements = self._settlements, []
        return settlements

    def get_node_ids(self) -> list[int]:
        return (self._online() + FIRST_NODE_ID).tolist()

    def _online(self) -> Ints:
        """Leave out devices with no data, so that they waste no strategy's places."""
        self._settle()
        if self._seen is None or self._seen[0] != self.clock_s:
            online = self.world.online(self.clock_s)
            self._seen = self.clock_s, online[self.workload.samples[online] > 0]
        return self._seen[1]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        message_ids = [self._name(message) for message in messages]
        kinds = [message.metadata.message_type.split(".")[0] for message in messages]
        if queries := [m for m, kind in zip(messages, kinds, strict=True) if kind == "query"]:
            self._answer(queries)
        if jobs := [m for m, kind in zip(messages, kinds, strict=True) if kind != "query"]:
            self._launch(jobs)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies that have come. With none, move the clock on, as a wait would."""
        message_ids = list(message_ids)
        if not any(key in self._answers for key in message_ids):
            self._collect(self.clock_s + TELEMETRY_INTERVAL_S, set(message_ids), until_all=False)
        return [self._answers.pop(key) for key in message_ids if key in self._answers]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        message_ids = self.push_messages(messages)
        longest_s = max((message.metadata.ttl for message in messages), default=0.0)
        wait_s = longest_s if timeout is None else timeout
        self._collect(self.clock_s + wait_s, set(message_ids) - set(self._answers), until_all=True)
        self.abandon()
        return [self._answers.pop(key) for key in message_ids if key in self._answers]

    def _collect(self, until_s: float, missing: set[str], until_all: bool) -> None:
        while missing and (reply := self.next_reply(until_s)):
            key = reply.message.metadata.reply_to_message_id
            self._answers[key] = reply.message
            if key in missing:
                missing = missing - {key} if until_all else set()

    def _device(self, message: Message) -> int:
        device = message.metadata.dst_node_id - FIRST_NODE_ID
        if not 0 <= device < len(self._inner_ids):
            raise InputError(
                f"strategy: there is no node {device + FIRST_NODE_ID} (device {device})"
            )
        return device

    def _answer(self, queries: list[Message]) -> None:
        devices = np.array([self._device(query) for query in queries])
        online = np.isin(devices, self.world.online(self.clock_s))
        telemetry = self.poll(devices, 1)
        for row in np.flatnonzero(online):
            pairs = zip(SENSORS, telemetry.sensors[row, 0].tolist(), strict=True)
            readings = {name: value for name, value in pairs if not math.isnan(value)}
            readings |= self.participants.abilities_of(devices[row])._asdict()
            said = Introduction(
                self.name(devices[row]), None, int(telemetry.samples[row]), **readings
            )
            content = RecordDict({REPORT: ConfigRecord(said.to_scalars())})
            self._answers[queries[row].metadata.message_id] = Message(
                content, reply_to=queries[row]
            )

    def _launch(self, messages: list[Message]) -> None:
        expired = (
            f
            for f in self._flights
            if f.sent_s + f.message.metadata.ttl < self.clock_s < f.arrival_s
        )
        self.abandon({flight.device for flight in expired})
        devices = np.array([self._device(message) for message in messages])
        instructions = [
            Instruction.from_scalars(entries(config_of(message.content))) for message in messages
        ]
        trains = [m.metadata.message_type.startswith(MessageType.TRAIN) for m in messages]
        shares = np.ones(len(messages))  # A score is too small to take any of the band.
        shares[trains] = self._shares(list(compress(instructions, trains)))
        abilities = [self.participants.abilities_of(device) for device in devices.tolist()]
        work = self.workload.work(devices, instructions, shares, trains, abilities)
        work = replace(work, steps=self.participants.steps(devices, work.steps))
        ttl_s = np.array([message.metadata.ttl for message in messages])
        pairs = zip(devices.tolist(), instructions, strict=True)
        attached = {device: each.edge for device, each in pairs if each.edge is not None}
        run = self.world.execute(devices, self.clock_s, work, ttl_s, attached)
        due_s = np.where(ttl_s > EXPIRY_GRACE_S, ttl_s - EXPIRY_GRACE_S, ttl_s)
        ended_s, costs = self.participants.replies(devices, work, run, self.world.uplink, due_s)
        arrivals_s = np.where(run.fate == Fate.COMPLETED, self.clock_s + ended_s, np.inf)
        with np.errstate(invalid="ignore"):  # Work that never ends reports nothing.
            energies_j = run.energy_j(math.inf, self.world.hardware).tolist()
        runs = map(Execution, *(column.tolist() for column in vars(run).values()))
        for row, (device, own_run) in enumerate(zip(devices.tolist(), runs, strict=True)):
            flight = Flight(
                float(arrivals_s[row]),
                device,
                messages[row],
                instructions[row],
                self.clock_s,
                float(shares[row]) * trains[row],
                (int(work.download_bytes[row]), int(work.upload_bytes[row])),
                own_run,
                energies_j[row],
                float(costs[row]),
                BEHAVIOURS[self.participants.behaviours[device]],
                self.participants.misconduct(device),
            )
            heapq.heappush(self._flights, flight)

    def _shares(self, instructions: list[Instruction]) -> Floats:
        """Fix the shares at dispatch. Messages that name none split what is left equally."""
        if not self.world.uplink.shared:
            return np.ones(len(instructions))
        shares = np.array([each.bandwidth_share for each in instructions], float)
        left = 1 - np.nansum(shares) - sum(flight.share for flight in self._flights)
        unset = np.isnan(shares)
        shares[unset] = left / max(unset.sum(), 1)
        if left < -1e-9 or not (shares > 0).all():
            raise ValueError("bandwidth shares must be positive and sum to at most 1")
        return shares

    def _run_clients(self, flights: list[Flight]) -> None:
        paddings = [self._padding(flight) for flight in flights]
        replies = self._replies(flights, list(map(self._content, flights, paddings)))
        for flight, reply, padding in zip(flights, replies, paddings, strict=True):
            flight.reply = reply
            if reply.has_error():
                continue
            # The simulated device's own measurements replace those of this machine.
            measured = Report(
                compute_s=float(flight.run.computed_s - flight.run.downloaded_s),
                energy_j=flight.energy_j,
                frequency_ghz=flight.instruction.frequency_ghz,
                cost=flight.cost,
            )
            entries(report_of(reply.content)).update(measured.to_scalars())
            if padding:
                reply.content = _with_arrays(reply.content, padding.cut)

    def _replies(self, flights: list[Flight], contents: list[RecordDict]) -> list[Message]:
        """Have the clients work on these contents, and answer the flights' messages."""
        pairs = list(zip(flights, contents, strict=True))
        if isinstance(self._inner, BatchGrid):  # Its nodes are ours, so nothing is addressed anew.
            messages = [with_content(flight.message, content) for flight, content in pairs]
            answers = self._inner.handle(messages)
        else:
            messages = [self._readdressed(*pair) for pair in pairs]
            answers = list(self._inner.send_and_receive(messages))
        by_id = {answer.metadata.reply_to_message_id: answer for answer in answers}
        return [
            _as_reply(by_id.get(message.metadata.message_id), flight.message)
            for flight, message in zip(flights, messages, strict=True)
        ]

    def _padding(self, flight: Flight) -> Padding | None:
        if not flight.instruction.mask or self.participants.abilities_of(flight.device).can_shrink:
            return None
        return Padding(Outline.of(self.workload.layout), flight.instruction)

    def _content(self, flight: Flight, padding: Padding | None) -> RecordDict:
        """Pass on the steps that the stopping rule left, in place of the time budget."""
        content, abilities = flight.message.content, self.participants.abilities_of(flight.device)
        config = abilities.heeded(entries(config_of(content)) | {"simulated": True})
        content = _with_arrays(content, padding.expand) if padding else content
        if entries(config).pop("time-budget-s", None):
            config["local-steps"] = int(flight.run.steps)
        entries(config).update(flight.misconduct)
        return filled(RecordDict, entries(content) | {config_key(content): config})

    def _readdressed(self, flight: Flight, content: RecordDict) -> Message:
        about, node_id = flight.message.metadata, self._inner_ids[flight.device]
        return Message(content, node_id, about.message_type, group_id=about.group_id)

    def _settle(self) -> None:
        if self._landed:
            self._settlements += settle(self._landed, self.world, self.clock_s)
            self._landed, self._seen = [], None
