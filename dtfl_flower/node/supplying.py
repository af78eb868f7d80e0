"""The server's side of frozen weights: a checksum for every node, and a copy for those that
cannot build the same."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from dtfl_flower.config.schema import Config
from dtfl_flower.node.admission import AdmittingChannel
from dtfl_flower.node.fetching import FROZEN, FROZEN_ARRAYS
from dtfl_flower.node.frozen_cache import LACKING
from dtfl_flower.node.holding import DATA
from dtfl_flower.tasks.models.frozen import Frozen
from strategies.channels.live import _Sent
from strategies.faces.grid import LocalGrid
from strategies.planning.patience import UNTIMED_PATIENCE_S
from strategies.protocol.contract import INTRODUCE
from strategies.protocol.wire import to_record
from twins.base.arrays import Shape

ASKING = "frozen"
"""The kind of such a query in the records, where it must not pass for a measure of the delay."""
MOST_COPIES = 3
"""For one node, which could otherwise keep the server's link busy by asking."""


@dataclass
class Supply:
    frozen: Frozen
    input_shape: Shape
    outputs: int

    @cached_property
    def _copy(self) -> ArrayRecord:
        return to_record(self.frozen.arrays())

    def records(self, with_copy: bool = False, asking: bool = False) -> dict[str, Any]:
        """Work requires that the node holds them, and a query is `asking` whether it does."""
        told = ConfigRecord({"checksum": self.frozen.checksum})
        if asking:
            told.update({"input-shape": list(self.input_shape), "outputs": self.outputs})
        return {FROZEN: told, FROZEN_ARRAYS: self._copy} if with_copy else {FROZEN: told}


class SupplyingChannel(AdmittingChannel):
    """A node is kept busy with queries until it holds the frozen weights, so no round waits for
    them, and no twin takes their transfer for a round's."""

    def __init__(self, grid: Grid, config: Config) -> None:
        super().__init__(grid, config)
        self._supply: Supply | None = None
        self._held: dict[int, bool] = {}
        """What each node last said, unless it has failed since."""
        self._copies: Counter[int] = Counter()

    def supply(self, supply: Supply) -> None:
        if supply.frozen.tensors:
            self._supply, self._started = supply, False  # The first round waits for all again.

    def _query_newcomers(self) -> None:
        super()._query_newcomers()
        if not self._supply:
            return
        for node in sorted(self._answering & self._idle_nodes()):
            if not (held := self._held.get(node)):
                with_copy = held is False and self._copies[node] < MOST_COPIES
                self._copies[node] += with_copy
                self._query([node], self._supply.records(with_copy, asking=True))

    def _push(self, messages: Sequence[Message]) -> dict[int, _Sent]:
        asking = [FROZEN in message.content for message in messages]
        for message, asks in zip(messages, asking, strict=True):
            if asks:  # Building the model may take long, and so may the copy.
                message.metadata.ttl = max(self._settings.wait_s, UNTIMED_PATIENCE_S)
                if self._told:  # A model of text also depends on the vocabulary.
                    message.content = RecordDict({**message.content, DATA: self._told})
            elif self._supply and INTRODUCE not in message.content:
                message.content = RecordDict({**message.content, **self._supply.records()})
        pushed = super()._push(messages)
        for row, sent in pushed.items():
            sent.timing.kind = ASKING if asking[row] else sent.timing.kind
        return pushed

    def _receive(self, sent: _Sent, message: Message) -> None:
        super()._receive(sent, message)
        node = sent.node_id
        if message.has_error():  # Its cache may have been cleared.
            self._held.pop(node, None)
        elif sent.timing.kind == ASKING:
            said: Any = message.content.config_records.get(FROZEN, {})
            self._held[node] = said.get("held") is True
            if not self._held[node] and self._copies[node] >= MOST_COPIES:
                self._answering.discard(node)  # So it is asked only from time to time.
                self._complain(node, f"it lacks the frozen weights after {MOST_COPIES} copies")


class SupplyingGrid(LocalGrid):
    """For a simulated fleet on Flower's nodes, whose own time is not on the clock. Work that a
    node could not do is sent again."""

    def __init__(self, grid: Grid, supply: Supply) -> None:
        super().__init__()
        self._grid, self._supply = grid, supply

    def get_node_ids(self) -> list[int]:
        return list(self._grid.get_node_ids())

    def answer(self, messages: list[Message], timeout_s: float) -> list[Message]:
        answers, with_copy = [], None
        while messages:
            sent = [self._completed(each, each is with_copy) for each in messages]
            came = {m.metadata.reply_to_message_id: m for m in self._grid.send_and_receive(sent)}
            lacking = []
            for message, own in zip(messages, sent, strict=True):
                if (reply := came.get(own.metadata.message_id)) is None:
                    continue
                if reply.has_content():
                    answers.append(Message(reply.content, reply_to=message))
                elif reply.error.reason == LACKING and message is not with_copy:
                    lacking.append(message)
                else:
                    answers.append(Message(reply.error, reply_to=message))
            # The nodes of one machine share a cache, so one copy may do for all.
            messages, with_copy = lacking, next(iter(lacking), None)
        return answers

    def _completed(self, message: Message, with_copy: bool) -> Message:
        about = message.metadata
        content = RecordDict({**message.content, **self._supply.records(with_copy)})
        return self.create_message(
            content, about.message_type, about.dst_node_id, about.group_id, about.ttl
        )
