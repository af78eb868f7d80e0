"""A channel as one of Flower's Grids, for strategies that speak in messages."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from strategies.aggregation.aggregator import Collector
from strategies.aggregation.intake import Intake
from strategies.channels.channel import Channel
from strategies.channels.messages import orders_in
from strategies.channels.orders import Orders, Reply
from strategies.channels.waiting import for_all, gather
from strategies.protocol import flower_internals as flower
from strategies.protocol.contract import METRICS, REPORT, Introduction, Update
from strategies.protocol.wire import to_record
from strategies.submodels.layout import ModelLayout
from twins.base.errors import InputError
from twins.state import SENSORS


class LocalGrid(Grid):
    """Keeps messages until their replies are asked for, and then has `answer` make those."""

    def __init__(self) -> None:
        flower.allow_messages_outside_a_run()
        self._run, self._numbers = flower.blank_run(), itertools.count()
        self._waiting: dict[str, Message] = {}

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

    def answer(self, messages: list[Message], timeout_s: float) -> list[Message]:
        raise NotImplementedError

    def _name(self, message: Message) -> str:
        flower.set_message_id(message, message_id := str(next(self._numbers)))
        return message_id

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._waiting.update(named := {self._name(message): message for message in messages})
        return list(named)

    def pull_messages(
        self, message_ids: Iterable[str], timeout_s: float = math.inf
    ) -> list[Message]:
        messages = [self._waiting.pop(key) for key in message_ids if key in self._waiting]
        return self.answer(messages, timeout_s) if messages else []

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages), timeout or math.inf)


class ChannelGrid(LocalGrid):
    """It lists only the nodes that can take work, in an order that never varies."""

    def __init__(self, channel: Channel, layout: ModelLayout) -> None:
        super().__init__()
        self.channel, self._layout = channel, layout

    def get_node_ids(self) -> list[int]:
        return list(map(self.channel.node_id, self.channel.available().tolist()))

    def devices_of(self, messages: Sequence[Message]) -> list[int]:
        devices = {
            self.channel.node_id(device): device for device in self.channel.roster().tolist()
        }
        try:
            return [devices[message.metadata.dst_node_id] for message in messages]
        except KeyError as error:
            raise InputError(f"strategy: there is no node {error}") from None

    def orders_in(self, messages: Sequence[Message]) -> Orders:
        devices = np.array(self.devices_of(messages), int)
        return orders_in(messages, devices, self._layout)

    def answer(self, messages: list[Message], timeout_s: float) -> list[Message]:
        if all(m.metadata.message_type.startswith(MessageType.QUERY) for m in messages):
            return self._readings(messages)
        channel, orders, kept = self.channel, self.orders_in(messages), Collector()
        tickets = channel.send(orders)
        until_s = channel.now_s() + min(timeout_s, orders.ttl_s.max())
        (came,) = gather(channel, for_all(tickets, until_s))
        channel.abandon(set(tickets) - set(came))
        return self.replies_to(orders, channel.collect(came, Intake(self._layout, kept)), kept)

    def replies_to(
        self, orders: Orders, replies: Iterable[Reply], kept: Collector
    ) -> list[Message]:
        """Return the replies as a node would have sent them."""
        rows, answers = {device: row for row, device in enumerate(orders.devices.tolist())}, []
        for reply in replies:
            row, content = rows[reply.device], reply.content
            question = (orders.messages or ())[row]
            if problem := reply.error or reply.rejection:
                answers.append(Message(Error(0, problem), reply_to=question))
                continue
            if content is None and orders.trains:
                record = to_record(kept.updates[reply.device].first)
                content = Update(record, reply.num_examples, reply.report).to_content()
            content = content or RecordDict({METRICS: MetricRecord(dict(reply.metrics))})
            flower.report_of(content).update(reply.report.to_scalars())
            answers.append(Message(content, reply_to=question))
        return answers

    def _readings(self, queries: list[Message]) -> list[Message]:
        devices = np.array(self.devices_of(queries))
        there, answers = np.flatnonzero(np.isin(devices, self.channel.connected())), []
        telemetry = self.channel.query(devices[there])
        for row, sensors, samples in zip(there, telemetry.sensors, telemetry.samples, strict=True):
            pairs = zip(SENSORS, sensors[0].tolist(), strict=True)
            readings = {name: value for name, value in pairs if not math.isnan(value)}
            count = None if math.isnan(samples) else int(samples)
            said = Introduction(self.channel.name(devices[row]), None, count, **readings)
            content = RecordDict({REPORT: ConfigRecord(said.to_scalars())})
            answers.append(Message(content, reply_to=queries[row]))
        return answers
