"""Carries messages to and from nodes, with few requests where there is a SuperLink between."""

from collections.abc import Callable, Sequence
from functools import partial

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.protocol import flower_internals as flower
from strategies.protocol.packing import OFFER, is_packed, pack, unpack

LOOKS_PER_S = 80
"""How often, over all the nodes, the server may ask whether an upload has ended."""


class Courier:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.remote = grid, flower.is_deployment(grid)
        self._packing: set[int] = set()
        if self.remote:
            flower.use_small_chunks()

    def push(self, messages: Sequence[Message]) -> set[str]:
        """Give each message its id, and return the ids of those that Flower took."""
        if not self.remote:
            return set(self.grid.push_messages(messages))
        contents = [message.content for message in messages]
        try:
            for message in messages:
                message.content = self._wrapped(message)
            return set(self.grid.push_messages(messages))
        finally:
            for message, content in zip(messages, contents, strict=True):
                message.content = content

    def begun_replies(self, message_ids: Sequence[str]) -> dict[str, Callable[[], Message]]:
        """Return, by the id that it answers, a call that waits for each reply now on its way."""
        pause_s = min(max(len(message_ids) / LOOKS_PER_S, 0.1), 3.0)
        fetches = flower.begun_replies(self.grid, message_ids, pause_s)
        return {key: partial(self._unwrapped, fetch) for key, fetch in fetches.items()}

    def _wrapped(self, message: Message) -> RecordDict:
        if message.metadata.dst_node_id in self._packing:
            return pack(message.content)
        if message.metadata.message_type == MessageType.QUERY:
            return RecordDict({**message.content, OFFER: ConfigRecord()})
        return message.content

    def _unwrapped(self, fetch: Callable[[], Message]) -> Message:
        reply = fetch()
        if reply.has_content() and is_packed(reply.content):
            reply.content = unpack(reply.content)
            self._packing.add(reply.metadata.src_node_id)
        return reply
