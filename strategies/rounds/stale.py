"""What strategies share whose devices may still be working when a round ends."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict

from strategies.aggregation.mean import Contribution, precise
from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.channels.channel import Channel, Reply
from strategies.faces.buffers import mean_buffers
from strategies.planning.plan import RoundPlan, RoundState
from strategies.protocol.contract import ARRAYS, CONFIG, Instruction, Update
from strategies.protocol.wire import from_record, to_record
from strategies.rounds.loop import RoundStrategy, training_metrics
from strategies.settings import RoundSettings
from strategies.submodels.layout import ModelLayout
from twins.base.arrays import Arrays, Floats


class Dispatch(NamedTuple):
    server_round: int
    sent_s: float
    ttl_s: float
    share: float | None


class Delta(NamedTuple):
    """An update's trainable weights, less those that it started from."""

    change: Arrays
    staleness: int


class StaleStrategy(RoundStrategy):
    """Devices train the whole model. A round's `state` lists the work that ended in that round."""

    STATE: tuple[str, ...] = ("optimiser", "models", "dispatches", "incentives")

    def __init__(
        self, layout: ModelLayout, rounds: RoundSettings, optimiser: ServerOptimiser
    ) -> None:
        self.layout, self.rounds, self.optimiser = layout, rounds, optimiser
        self.in_flight: dict[int, Dispatch] = {}
        self.models: dict[int, Arrays] = {}
        """The global model of each round that some work in flight started from."""
        self._resumed = False

    @property
    def dispatches(self) -> Mapping[int, Sequence[Any]]:
        return self.in_flight

    @dispatches.setter
    def dispatches(self, saved: Mapping[int, Sequence[Any]]) -> None:
        self.in_flight = {device: Dispatch(*fields) for device, fields in saved.items()}
        self._resumed = True

    @abstractmethod
    def weights(self, deltas: Sequence[Delta]) -> Floats:
        """Return the factor by which each delta enters the model."""

    def open_round(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, channel: Channel
    ) -> None:
        self.server_round, self._arrays, self._channel = server_round, arrays, channel
        self._config = config
        self.models[server_round] = from_record(arrays)
        self.ended: dict[int, Dispatch] = {}
        self.replies: dict[int, Reply] = {}
        self._started_s = channel.now_s()
        if self._resumed:
            for device, sent in self.in_flight.items():
                start = to_record(self.models[sent.server_round])
                channel.recall(self._message(device, start, channel), sent.sent_s)
            self._resumed = False

    def invite(self, device: int, ttl_s: float, share: float | None) -> Message:
        self.in_flight[device] = Dispatch(self.server_round, self._channel.now_s(), ttl_s, share)
        return self._message(device, self._arrays, self._channel)

    def _message(self, device: int, arrays: ArrayRecord, channel: Channel) -> Message:
        dispatch = self.in_flight[device]
        instruction = Instruction(dispatch.server_round, bandwidth_share=dispatch.share)
        config = ConfigRecord({**self._config, **instruction.to_scalars()})
        content = RecordDict({ARRAYS: arrays, CONFIG: config})
        return Message(content, channel.node_id(device), MessageType.TRAIN, ttl=dispatch.ttl_s)

    def receive(self, reply: Reply) -> None:
        self.ended[reply.device] = self.in_flight.pop(reply.device)
        self.replies[reply.device] = reply

    def arrived(self) -> set[int]:
        """Return the devices that have replied in this round with an update, not an error."""
        replies = self.replies.items()
        return {d for d, reply in replies if not (reply.rejection or reply.message.has_error())}

    def give_up(self, devices: list[int]) -> None:
        self._channel.abandon(devices)
        self.ended.update({device: self.in_flight.pop(device) for device in devices})

    def ended_work(self, deadline_s: float) -> list[Message]:
        """Set `state`, and return what `exchange` returns."""
        devices = np.array(sorted(self.ended), np.int64)
        waiting = f"no update came, and {len(self.in_flight)} devices are still awaited"
        plan = RoundPlan(devices, deadline_s, skip_reason=waiting if self.in_flight else "")
        self.state = RoundState(plan, self._started_s)
        self.state.sent_s = {device: dispatch.sent_s for device, dispatch in self.ended.items()}
        return [reply.message for reply in self.replies.values() if self.note_reply(reply)]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        state, current, changes, sent = self.state, self.models[server_round], {}, {}
        trained = [name for name, tensor in self.layout.tensors.items() if tensor.trainable]
        for device in sorted(state.arrivals_s):
            read = partial(Update.from_content, self.replies[device].message.content)
            if (sound := self.accept(device, read, self.layout)) and sound[0].num_examples:
                first_round = self.ended[device].server_round
                start, own = self.models[first_round], sound[1].arrays
                change = {
                    name: np.subtract(own[name], start[name], dtype=precise(start[name].dtype))
                    for name in trained
                }
                sent[device] = own
                changes[device] = Delta(change, server_round - first_round)
        if self.incentives:  # Each is judged as it would enter today's model.
            moved_to = {
                device: (
                    Contribution(sent[device] | {n: current[n] + change[n] for n in trained}),
                    1.0,
                )
                for device, (change, _) in changes.items()
            }
            changes = {d: changes[d] for d in self.incentives.screen(current, moved_to, state)}
        deltas = list(changes.values())
        needed = {dispatch.server_round for dispatch in self.in_flight.values()}
        self.models = {key: model for key, model in self.models.items() if key in needed}
        if not deltas:
            return None, None
        weights = self.weights(deltas).astype(np.float32)
        # Stale changes of a variance could take it below zero, so buffers are averaged as they are.
        replied = [(sent[d], w) for d, w in zip(changes, weights.tolist(), strict=True)]
        target = current | mean_buffers(self.layout, current, replied)
        for name in trained:
            step = sum(w * d.change[name] for w, d in zip(weights, deltas, strict=True))
            target[name] = np.asarray(current[name] + step, current[name].dtype)
        return to_record(self.optimiser.step(current, target)), training_metrics(state)
