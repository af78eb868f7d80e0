"""A Grid that hands a whole cohort's messages to one callable, in this process."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from strategies.protocol.flower_internals import (
    allow_messages_outside_a_run,
    blank_run,
    set_message_id,
)

FIRST_NODE_ID = 2
"""Device d is node d + 2 in both of our grids; Flower keeps the id 1 for the SuperLink."""


class LocalGrid(Grid):
    """The parts of Flower's Grid that our two grids have no opinion on."""

    def __init__(self) -> None:
        allow_messages_outside_a_run()
        self._run = blank_run()
        self._message_numbers = itertools.count()

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def _name(self, message: Message) -> str:
        set_message_id(message, message_id := str(next(self._message_numbers)))
        return message_id


class BatchGrid(LocalGrid):
    def __init__(self, num_nodes: int, handle: Callable[[list[Message]], list[Message]]) -> None:
        super().__init__()
        self._num_nodes, self.handle = num_nodes, handle
        self._waiting: dict[str, Message] = {}

    def get_node_ids(self) -> range:
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self._num_nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        named = {self._name(message): message for message in messages}
        self._waiting.update(named)
        return list(named)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return self.handle([self._waiting.pop(key) for key in message_ids if key in self._waiting])

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))
