"""The channel to real nodes, on the wall clock."""

import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.aggregation.intake import Intake
from strategies.channels.channel import NobodyLeftError
from strategies.channels.courier import Courier
from strategies.channels.directory import Heard, NodeDirectory
from strategies.channels.messages import messages_of, read_reply
from strategies.channels.orders import Orders, Reply
from strategies.channels.puller import Puller
from strategies.channels.timing import Timing
from strategies.protocol.contract import INTRODUCE, REHEARSAL, UnusableReplyError, printable
from strategies.protocol.flower_internals import (
    claimed_examples,
    config_of,
    connected_nodes,
    report_of,
)
from strategies.protocol.wire import stand_ins
from strategies.settings import NodeSettings
from twins.base.arrays import Ints

PULL_INTERVAL_S = 0.3
QUICKEST_PULL_S = 0.03
QUERY_TTL_S = 30.0
RETRY_S = 10.0
LOADING_TTL_S, LOADING_QUERIES = 1800.0, 4
GATHERING_S = 30.0
"""At the start, how long nodes that have answered wait for the others that are connected."""
BACKLOG = 10_000
WORTH_SAYING_S = 120.0
REHEARSALS, REHEARSING_S = 3, 4.0


@dataclass
class _Sent:
    node_id: int
    device: int | None
    sent_s: float
    expires_s: float
    timing: Timing
    orders: Orders | None = None
    """None for a query."""
    row: int = 0
    ticket: int | None = None
    """None if nobody wants the reply."""
    announced: bool = False
    overtaken: bool = False
    """The node has answered a later message, so this one is probably lost."""

    @property
    def lasting(self) -> bool:
        return self.ticket is not None and bool(self.orders and self.orders.lasting)


class _Answer(NamedTuple):
    sent: _Sent
    message: Message
    elapsed_s: float
    rejection: str | None

    def read(self, intake: Intake | None) -> Reply:
        assert self.sent.orders and self.sent.device is not None
        reply = Reply(self.sent.device, rejection=self.rejection)
        if not self.rejection:
            reply = read_reply(self.message, self.sent.orders, self.sent.row, intake)
        return replace(reply, elapsed_s=self.elapsed_s)


class LiveChannel(NodeDirectory):
    """Readings ride on replies. Only nodes that are new, silent, or idle and stale get a query.

    A node that lets a message expire is silent: it is not invited until it answers a query.

    Flower runs a mod only for the types of message that its app has a function for. So with
    `through_mod`, queries travel as training messages.
    """

    def __init__(
        self,
        grid: Grid,
        settings: NodeSettings | None = None,
        expected_nodes: int = 0,
        shared_uplink: bool = False,
        through_mod: bool = False,
    ) -> None:
        super().__init__()
        self._through_mod = through_mod
        self.grid, self._settings = grid, settings or NodeSettings()
        self._expected_nodes, self._shared_uplink = expected_nodes, shared_uplink
        self._courier, self._pushed_s = Courier(grid), -math.inf
        self._puller, self._pulled_s = Puller(self._courier), -math.inf
        self._connected: dict[int, str] = {}
        self._sent: dict[str, _Sent] = {}
        self._answering: set[int] = set()
        self._unfit: set[int] = set()
        """Nodes whose last answer to a query did not let them take part."""
        self._queried_s: dict[int, float] = {}
        self._asked_again: Counter[int] = Counter()
        self._complaints: dict[int, str] = {}
        self._arrived: dict[int, _Answer] = {}
        self._tickets = itertools.count()
        self._late: deque[Reply] = deque(maxlen=BACKLOG)
        self._heard: deque[Heard] = deque(maxlen=BACKLOG)
        self._timings: deque[Timing] = deque(maxlen=BACKLOG)
        self._cohort = 0
        self._started = False
        self.barred: set[int] = set()

    def available(self) -> Ints:
        """Wait, for a bounded time, until some node is free; at the start, until all are."""
        began_s = self.now_s()
        self._listen(began_s)
        while True:
            self._query_newcomers()
            ready = self._ready_devices()
            waited_s = self.now_s() - began_s
            gathered = len(ready) >= self._expected_nodes and (
                not self._sent or waited_s > GATHERING_S
            )
            if (
                self._working_devices()
                or (len(ready) and (self._started or gathered))
                or waited_s > self._settings.wait_s
            ):
                self._started |= bool(len(ready))
                return ready
            self._listen(self.now_s() + PULL_INTERVAL_S)

    def roster(self) -> Ints:
        return np.arange(len(self.names))

    def connected(self) -> Ints:
        self._query_newcomers()
        return self._unbarred(self._connected.keys() - self._unfit)

    def await_devices(self, until_s: float) -> None:
        began_s, settings, said = self.now_s(), self._settings, False
        while not (len(self.available()) or self._working_devices()) and self.now_s() < until_s:
            fit = self._connected.keys() - self._unfit
            hopeless = self._connected and all(self.device_of(node) in self.barred for node in fit)
            if self.now_s() - began_s >= (settings.wait_s if hopeless else settings.absence_s):
                raise NobodyLeftError(
                    f"no node could take part for {self.now_s() - began_s:,.0f} s, with "
                    f"{len(self._connected)} connected (nodes.wait-s sets how long to wait)"
                )
            if not said:
                said = True
                logging.getLogger("dtfl").warning("No node can take part yet, so the run waits.")

    def send(self, orders: Orders) -> list[int]:
        messages = orders.messages or messages_of(
            orders, map(self.node_id, orders.devices.tolist())
        )
        for message in messages if self._shared_uplink and orders.trains else ():
            config_of(message.content).setdefault("bandwidth-share", 1 / len(messages))
        tickets = self.recall(orders, self.now_s())
        for row, sent in self._push(messages).items():
            sent.orders, sent.row, sent.ticket = orders, row, tickets[row]
            sent.timing.note_work(orders, row)
        if orders.trains:
            self._cohort = len(messages)
            self._query_stale()
        return tickets

    def recall(self, orders: Orders, sent_s: float) -> list[int]:
        """Send nothing: replies to a run that has ended are gone, so the work counts as late."""
        return list(itertools.islice(self._tickets, len(orders.devices)))

    def receive(self, tickets: Collection[int], until_s: float, count: int) -> list[int]:
        while (
            len(came := [t for t in self._arrived if t in tickets]) < count
            and self.now_s() < until_s
        ):
            self._listen(until_s)
        return came[:count]

    def collect(self, tickets: Collection[int], intake: Intake | None = None) -> list[Reply]:
        return [self._arrived.pop(ticket).read(intake) for ticket in sorted(tickets)]

    def abandon(self, tickets: Collection[int]) -> None:
        for sent in self._wanted():
            if sent.ticket is not None and sent.ticket in tickets:
                self._arrived.pop(sent.ticket, None)
                sent.ticket = None

    def lasting(self) -> dict[Any, Any]:
        return {sent.device: sent.ticket for sent in self._wanted() if sent.lasting}

    def charge(self, seconds: float) -> None:
        pass

    def announce(self, payments: Mapping[int, float]) -> None:
        """Do nothing: paying real participants, from the ledger, is up to the organiser."""

    def take_late_replies(self) -> list[Reply]:
        return [self._late.popleft() for _ in range(len(self._late))]

    def take_heard(self) -> list[Heard]:
        """Return the introductions that have come since the last call, for the records."""
        return [self._heard.popleft() for _ in range(len(self._heard))]

    def take_timings(self, final: bool = False) -> list[Timing]:
        """Return the exchanges that have ended since the last call; if `final`, the others too."""
        timings = [self._timings.popleft() for _ in range(len(self._timings))]
        for sent in self._sent.values() if final else ():
            timings.append(replace(sent.timing, ended_s=self.now_s()))
        return [
            replace(t, device=self.device_of(t.node_id)) if t.device is None else t for t in timings
        ]

    def rehearse(self, arrays: int) -> None:
        """Time a cohort's exchanges with nothing to transfer or compute, once the run has ended.

        An empty query is no measure of a round's fixed delay: the first waits for the app to load,
        and Flower makes several requests for each array, however small.
        """
        until_s = self.now_s() + REHEARSING_S
        cohort = sorted(self._ready_devices().tolist(), key=self.age_s)[: self._cohort]
        left = dict.fromkeys(map(self.node_id, cohort), REHEARSALS)
        while left and self.now_s() < until_s:
            if idle := left.keys() & self._idle_nodes():
                left = {
                    n: count - (n in idle) for n, count in left.items() if count or n not in idle
                }
                self._query(idle & left.keys(), {REHEARSAL: stand_ins(arrays)})
            else:
                self._listen(until_s)

    def _ready_devices(self) -> Ints:
        return self._unbarred(self._answering & self._idle_nodes())

    def _unbarred(self, node_ids: Iterable[int]) -> Ints:
        return self.devices_of(node for node in node_ids if self.device_of(node) not in self.barred)

    def _working_devices(self) -> set[int | None]:
        """Return the devices whose reply the round still wants, or has yet to read."""
        return {sent.device for sent in self._wanted() if not sent.lasting}

    def _wanted(self) -> list[_Sent]:
        unanswered = (sent for sent in self._sent.values() if sent.ticket is not None)
        return [*unanswered, *(answer.sent for answer in self._arrived.values())]

    def _query_stale(self) -> None:
        idle, stale_s = self._ready_devices().tolist(), self._settings.stale_s
        self._query(self.node_id(device) for device in idle if self.age_s(device) > stale_s)
        # A node that restarts loses its question, and must not count as busy until that expires.
        slow = (s for s in self._sent.values() if s.lasting and s.node_id in self._connected)
        last_s = {s.node_id: max(s.sent_s, self._queried_s[s.node_id]) for s in slow}
        self._query(node for node, time_s in last_s.items() if time_s < self.now_s() - stale_s)

    def _idle_nodes(self) -> set[int]:
        """Return the nodes with no message outstanding, and no reply waiting to be read."""
        busy = {sent.node_id for sent in self._sent.values() if not sent.overtaken}
        working = self._working_devices()
        return {n for n in self._connected if n not in busy and self.device_of(n) not in working}

    def _query_newcomers(self) -> None:
        self._connected = connected_nodes(self.grid)
        retry_before_s = self.now_s() - RETRY_S
        self._answering = {node for node in self._answering if self.device_of(node) is not None}
        unheard = self._idle_nodes() - self._answering
        self._query(n for n in unheard if self._queried_s.get(n, -math.inf) < retry_before_s)

    def _query(self, node_ids: Iterable[int], records: Mapping[str, Any] | None = None) -> None:
        node_ids = list(node_ids)
        self._queried_s.update(dict.fromkeys(node_ids, self.now_s()))
        kind = MessageType.TRAIN if self._through_mod else MessageType.QUERY
        content = RecordDict({INTRODUCE: ConfigRecord(), **(records or {})})
        ttls_s = {n: LOADING_TTL_S if self.is_loading(n) else QUERY_TTL_S for n in node_ids}
        self._push([Message(content, node, kind, ttl=ttl_s) for node, ttl_s in ttls_s.items()])

    def _push(self, messages: Sequence[Message]) -> dict[int, _Sent]:
        """Return those that Flower took, by position. It refuses one whose node has just left."""
        now_s, pushed = self.now_s(), {}
        timings = [Timing.of(m, self.device_of(m.metadata.dst_node_id), now_s) for m in messages]
        accepted = self._courier.push(messages) if messages else set()
        self._pushed_s = now_s if accepted else self._pushed_s
        for row, about in enumerate(message.metadata for message in messages):
            if about.message_id in accepted:
                timing = timings[row]
                sent = _Sent(timing.node_id, timing.device, now_s, now_s + about.ttl, timing)
                pushed[row] = self._sent[about.message_id] = sent
        return pushed

    def _listen(self, until_s: float) -> None:
        """Take in replies until some come, the next pull is due, or `until_s`."""
        interval_s = self._pull_interval_s()
        if self.now_s() >= self._pulled_s + interval_s:
            self._pulled_s = self.now_s()
            self._puller.ask(self._sent)
        wait_s = min(until_s, self._pulled_s + interval_s) - self.now_s()
        while (messages := self._puller.collect(wait_s)) is not None:
            wait_s = 0
            for message in messages:
                # An error made by the SuperLink does not come from the node, so match on the id.
                if sent := self._sent.pop(message.metadata.reply_to_message_id, None):
                    sent.timing.note_reply(message, self.now_s())
                    self._timings.append(sent.timing)
                    self._receive(sent, message)
                    self._note_life(sent)
        for key in [key for key, sent in self._sent.items() if sent.expires_s <= self.now_s()]:
            sent = self._sent.pop(key)
            self._answering.discard(sent.node_id)
            self._timings.append(replace(sent.timing, outcome="expired", ended_s=sent.expires_s))
        for sent in self._sent.values():
            if not sent.announced and self.now_s() - sent.sent_s > WORTH_SAYING_S:
                sent.announced = True
                logging.getLogger("dtfl").info("%s has yet to answer.", self._who(sent.node_id))

    def _pull_interval_s(self) -> float:
        """Look often just after sending, so that a short round is not lengthened by much."""
        if not self._courier.remote:
            return PULL_INTERVAL_S
        return min(max((self.now_s() - self._pushed_s) / 10, QUICKEST_PULL_S), PULL_INTERVAL_S)

    def _note_life(self, answered: _Sent) -> None:
        if answered.orders:
            return
        node = answered.node_id
        (self._unfit.discard if node in self._answering else self._unfit.add)(node)
        for sent in self._sent.values():
            sent.overtaken |= (
                sent.node_id == node and sent.lasting and sent.sent_s < answered.sent_s
            )
        # Asked again, it stays busy until it has loaded. Its last answer times its delay.
        self._asked_again[node] = (self._asked_again[node] + 1) * self.is_loading(node)
        if node in self._answering and 0 < self._asked_again[node] <= LOADING_QUERIES:
            self._query([node])

    def _receive(self, sent: _Sent, message: Message) -> None:
        node, elapsed_s, rejection = sent.node_id, self.now_s() - sent.sent_s, None
        is_query = sent.orders is None
        self._answering.discard(node)
        if message.has_content():
            try:
                self._check_examples(message.content)
                round_trip_s = elapsed_s if is_query else math.nan
                name = self._connected.get(node, "")
                self._heard.append(self.hear(node, report_of(message.content), round_trip_s, name))
                self._answering.add(node)
            except UnusableReplyError as error:
                rejection = str(error)
        if is_query and node not in self._answering:
            self._complain(node, rejection or message.error.reason or "no reason given")
        answer = _Answer(sent, message, elapsed_s, rejection)
        if sent.ticket is not None:
            self._arrived[sent.ticket] = answer
        elif (
            sent.orders
            and sent.orders.trains
            and not (late := answer.read(None)).error
            and not late.rejection
        ):
            self._late.append(replace(late, content=None))

    def _check_examples(self, content: RecordDict) -> None:
        if (count := claimed_examples(content)) > (limit := self._settings.max_samples):
            raise UnusableReplyError(
                f"it claims {count:.0f} examples; nodes.max-samples is {limit}"
            )

    def _who(self, node_id: int) -> str:
        return (
            f"Node {node_id}" if (device := self.device_of(node_id)) is None else self.name(device)
        )

    def _complain(self, node_id: int, reason: str) -> None:
        if self._complaints.get(node_id) != reason:
            self._complaints[node_id] = reason
            hint = " (is TwinMod the first of its mods?)" if self._through_mod else ""
            logging.getLogger("dtfl").warning(
                "%s cannot take part: %s%s", self._who(node_id), printable(reason), hint
            )
