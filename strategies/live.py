"""The channel to real nodes, on the wall clock."""

import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.channel import Reply
from strategies.directory import NodeDirectory
from strategies.flower_internals import report_of
from twins.state import Ints, Telemetry

PULL_INTERVAL_S = 0.2
FIRST_CONTACT_S = 120.0
QUERY_TTL_S = 60.0
STALE_AFTER_S = 60.0


@dataclass
class _Sent:
    node_id: int
    sent_s: float
    expires_s: float
    awaited: bool
    """Whether the round in progress wants the reply."""


class LiveChannel(NodeDirectory):
    """Readings ride on replies. Only new nodes, and idle ones gone stale, are queried."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid
        self._sent: dict[str, _Sent] = {}
        self._arrived: deque[Reply] = deque()

    def available(self) -> Ints:
        give_up_s = self.now_s() + (0 if self.devices_by_name else FIRST_CONTACT_S)
        while True:
            self._pull()
            idle = self._idle_nodes()
            strangers = [node for node in idle if self.device_of(node) is None]
            self._query(strangers)
            introduced = self.devices_by_name and not self._sent
            if introduced or self.now_s() >= give_up_s:
                return self.devices_of(idle)
            time.sleep(PULL_INTERVAL_S)

    def poll(self, devices: Ints, window: int) -> Telemetry:
        return self.readings(devices)

    def push(self, messages: Sequence[Message]) -> None:
        self._send(messages, awaited=True)
        idle = self.devices_of(self._idle_nodes()).tolist()
        self._query(self.node_id(device) for device in idle if self.age_s(device) > STALE_AFTER_S)

    def next_reply(self, until_s: float, wanted: int | None = None) -> Reply | None:
        while not self._arrived and self.now_s() < until_s:
            time.sleep(max(0, min(PULL_INTERVAL_S, until_s - self.now_s())))
            self._pull()
        return self._arrived.popleft() if self._arrived else None

    def abandon(self, devices: Collection[int] | None = None) -> None:
        self._arrived = deque(
            r for r in self._arrived if devices is not None and r.device not in devices
        )
        for sent in self._sent.values():
            sent.awaited &= devices is not None and self.device_of(sent.node_id) not in devices

    def _idle_nodes(self) -> list[int]:
        busy = {sent.node_id for sent in self._sent.values()}
        return [node for node in self.grid.get_node_ids() if node not in busy]

    def _query(self, node_ids: Iterable[int]) -> None:
        queries = [Message(RecordDict(), n, MessageType.QUERY, ttl=QUERY_TTL_S) for n in node_ids]
        self._send(queries, awaited=False)

    def _send(self, messages: Sequence[Message], awaited: bool) -> None:
        if not messages:
            return
        now_s = self.now_s()
        self.grid.push_messages(messages)
        for message in messages:
            about = message.metadata
            self._sent[about.message_id] = _Sent(
                about.dst_node_id, now_s, now_s + about.ttl, awaited
            )

    def _pull(self) -> None:
        for message in self.grid.pull_messages(list(self._sent)) if self._sent else ():
            # An error made by the SuperLink does not come from the node, so match on the id.
            sent = self._sent.pop(message.metadata.reply_to_message_id, None)
            if sent is None:
                continue
            if message.has_content():
                self.hear(sent.node_id, report_of(message.content))
            if sent.awaited and (device := self.device_of(sent.node_id)) is not None:
                self._arrived.append(Reply(device, message, self.now_s() - sent.sent_s))
        now_s = self.now_s()
        self._sent = {key: sent for key, sent in self._sent.items() if sent.expires_s > now_s}
