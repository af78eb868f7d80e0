"""The channel to real nodes, on the wall clock."""

import logging
import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.channels.channel import NobodyLeftError, Reply
from strategies.channels.directory import Heard, NodeDirectory
from strategies.channels.puller import Puller
from strategies.protocol.contract import INTRODUCE, UnusableReplyError, printable
from strategies.protocol.flower_internals import (
    claimed_examples,
    config_of,
    connected_nodes,
    report_of,
)
from strategies.settings import NodeSettings
from twins.base.arrays import Ints

PULL_INTERVAL_S = 0.3
QUERY_TTL_S = 30.0
RETRY_S = 10.0
GATHERING_S = 30.0
"""At the start, how long nodes that have answered wait for the others that are connected."""
BACKLOG = 10_000


@dataclass
class _Sent:
    node_id: int
    device: int | None
    kind: str
    sent_s: float
    expires_s: float
    awaited: bool
    """Whether the round in progress wants the reply."""
    detached: bool = False
    overtaken: bool = False
    """The node has answered a later message, so this one is probably lost."""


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
        self._puller, self._pulled_s = Puller(grid), -math.inf
        self._connected: dict[int, str] = {}
        self._sent: dict[str, _Sent] = {}
        self._answering: set[int] = set()
        self._unfit: set[int] = set()
        """Nodes whose last answer to a query did not let them take part."""
        self._queried_s: dict[int, float] = {}
        self._complaints: dict[int, str] = {}
        self._arrived: deque[Reply] = deque()
        self._late: deque[Reply] = deque(maxlen=BACKLOG)
        self._answers: deque[Reply] = deque(maxlen=BACKLOG)
        self._heard: deque[Heard] = deque(maxlen=BACKLOG)
        self._started = False
        self.barred: set[int] = set()

    @property
    def population(self) -> int:
        return len(self.names)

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

    def push(self, messages: Sequence[Message]) -> None:
        if self._shared_uplink:
            for message in messages:
                config_of(message.content).setdefault("bandwidth-share", 1 / len(messages))
        self._send(messages, awaited=True)
        idle = self._ready_devices().tolist()
        self._query(self.node_id(d) for d in idle if self.age_s(d) > self._settings.stale_s)
        # A node that restarts loses its question, and must not count as busy until that expires.
        stale_s = self.now_s() - self._settings.stale_s
        slow = (s for s in self._sent.values() if s.detached and s.node_id in self._connected)
        self._query(
            {s.node_id for s in slow if max(s.sent_s, self._queried_s[s.node_id]) < stale_s}
        )

    def detach(self, devices: Collection[int]) -> None:
        for sent in self._sent.values():
            if sent.awaited and sent.device in devices:
                sent.awaited, sent.detached = False, True

    def detached(self) -> set[int]:
        return {s.device for s in self._sent.values() if s.detached and s.device is not None}

    def await_answers(self, devices: Collection[int], until_s: float) -> None:
        while not self.detached().isdisjoint(devices) and self.now_s() < until_s:
            self._listen(until_s)

    def take_answers(self) -> list[Reply]:
        return [self._answers.popleft() for _ in range(len(self._answers))]

    def announce(self, payments: Mapping[int, float]) -> None:
        """Do nothing: paying real participants, from the ledger, is up to the organiser."""

    def recall(self, message: Message, sent_s: float) -> None:
        """Do nothing: replies to a run that has ended are gone, so the work counts as late."""

    def next_reply(self, until_s: float, wanted: int | None = None) -> Reply | None:
        while not self._arrived and self.now_s() < until_s:
            self._listen(until_s)
        return self._arrived.popleft() if self._arrived else None

    def abandon(self, devices: Collection[int] | None = None) -> None:
        def dropped(device: int | None) -> bool:
            return devices is None or device in devices

        self._arrived = deque(reply for reply in self._arrived if not dropped(reply.device))
        for sent in self._sent.values():
            sent.awaited &= not dropped(sent.device)
            sent.detached &= devices is None or sent.device not in devices

    def put_back(self, replies: Sequence[Reply]) -> None:
        self._arrived.extendleft(reversed(replies))

    def take_late_replies(self) -> list[Reply]:
        return [self._late.popleft() for _ in range(len(self._late))]

    def take_heard(self) -> list[Heard]:
        """Return the introductions that have come since the last call, for the records."""
        return [self._heard.popleft() for _ in range(len(self._heard))]

    def _ready_devices(self) -> Ints:
        return self._unbarred(self._answering & self._idle_nodes())

    def _unbarred(self, node_ids: Iterable[int]) -> Ints:
        return self.devices_of(node for node in node_ids if self.device_of(node) not in self.barred)

    def _working_devices(self) -> set[int | None]:
        """Return the devices whose reply the round still wants, or has yet to read."""
        awaited = {sent.device for sent in self._sent.values() if sent.awaited}
        return awaited | {reply.device for reply in self._arrived}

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

    def _query(self, node_ids: Iterable[int]) -> None:
        node_ids = list(node_ids)
        self._queried_s.update(dict.fromkeys(node_ids, self.now_s()))
        kind = MessageType.TRAIN if self._through_mod else MessageType.QUERY
        content = RecordDict({INTRODUCE: ConfigRecord()})
        self._send([Message(content, n, kind, ttl=QUERY_TTL_S) for n in node_ids], awaited=False)

    def _send(self, messages: Sequence[Message], awaited: bool) -> None:
        if not messages:
            return
        now_s = self.now_s()
        accepted = set(self.grid.push_messages(messages))
        for message in messages:
            about = message.metadata
            if about.message_id in accepted:  # Flower refuses one whose node has just left.
                self._sent[about.message_id] = _Sent(
                    about.dst_node_id,
                    self.device_of(about.dst_node_id),
                    MessageType.QUERY if INTRODUCE in message.content else about.message_type,
                    now_s,
                    now_s + about.ttl,
                    awaited,
                )

    def _listen(self, until_s: float) -> None:
        """Take in replies until some come, the next pull is due, or `until_s`."""
        if self.now_s() >= self._pulled_s + PULL_INTERVAL_S:
            self._pulled_s = self.now_s()
            self._puller.ask(self._sent)
        wait_s = min(until_s, self._pulled_s + PULL_INTERVAL_S) - self.now_s()
        while (messages := self._puller.collect(wait_s)) is not None:
            wait_s = 0
            for message in messages:
                # An error made by the SuperLink does not come from the node, so match on the id.
                if sent := self._sent.pop(message.metadata.reply_to_message_id, None):
                    self._receive(sent, message)
                    self._note_life(sent)
        for key in [key for key, sent in self._sent.items() if sent.expires_s <= self.now_s()]:
            self._answering.discard(self._sent.pop(key).node_id)

    def _note_life(self, answered: _Sent) -> None:
        if answered.kind != MessageType.QUERY:
            return
        node = answered.node_id
        (self._unfit.discard if node in self._answering else self._unfit.add)(node)
        for sent in self._sent.values():
            sent.overtaken |= (
                sent.node_id == node and sent.detached and sent.sent_s < answered.sent_s
            )

    def _receive(self, sent: _Sent, message: Message) -> None:
        node, elapsed_s, rejection = sent.node_id, self.now_s() - sent.sent_s, None
        is_query = sent.kind == MessageType.QUERY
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
        if is_query or sent.device is None:
            return
        reply = Reply(sent.device, message, elapsed_s, rejection)
        if sent.awaited:
            self._arrived.append(reply)
        elif sent.detached:
            self._answers.append(reply)
        elif sent.kind == MessageType.TRAIN and node in self._answering:
            self._late.append(reply)

    def _check_examples(self, content: RecordDict) -> None:
        if (count := claimed_examples(content)) > (limit := self._settings.max_samples):
            raise UnusableReplyError(
                f"it claims {count:.0f} examples; nodes.max-samples is {limit}"
            )

    def _complain(self, node_id: int, reason: str) -> None:
        if self._complaints.get(node_id) != reason:
            self._complaints[node_id] = reason
            device = self.device_of(node_id)
            who = f"Node {node_id}" if device is None else self.name(device)
            hint = " (is TwinMod the first of its mods?)" if self._through_mod else ""
            logging.getLogger("dtfl").warning(
                "%s cannot take part: %s%s", who, printable(reason), hint
            )
