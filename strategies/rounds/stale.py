"""Asynchronous rounds: devices may still be working when the model steps."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Changed, Mean, Updates, equally
from strategies.aggregation.intake import Intake
from strategies.aggregation.mean import precise
from strategies.channels.channel import Channel
from strategies.channels.orders import Orders
from strategies.channels.waiting import Wait, Waiting
from strategies.planning.plan import RoundPlan
from strategies.rounds.algorithm import Algorithm
from strategies.settings import RoundSettings, ServerSettings
from strategies.submodels.policy import SubModel, SubModelPolicy
from twins.base.arrays import Arrays, Ints


class Dispatch(NamedTuple):
    server_round: int
    sent_s: float
    ttl_s: float
    share: float | None
    awake: float = 1.0


class Stale(Algorithm):
    """Devices train all that is awake. A round's `state` lists the work that ended in it."""

    STATE: tuple[str, ...] = ("models", "dispatches")
    carries_parcels = True
    by_examples = False
    """Updates reach `weighing` with their numbers of examples as weights, rather than with 1."""

    def __init__(
        self, policy: SubModelPolicy, rounds: RoundSettings, server: ServerSettings | None = None
    ) -> None:
        super().__init__(policy, server)
        self.rounds = rounds
        self.in_flight: dict[int, Dispatch] = {}
        self.models: dict[int, Arrays] = {}
        """The global model of each round that some work in flight started from."""
        self._tickets: dict[int, int] = {}
        self._starts: dict[int, SubModel] = {}

    @property
    def dispatches(self) -> Mapping[int, Sequence[Any]]:
        return self.in_flight

    @dispatches.setter
    def dispatches(self, saved: Mapping[int, Sequence[Any]]) -> None:
        self.in_flight = {device: Dispatch(*fields) for device, fields in saved.items()}

    @abstractmethod
    def fill(self, channel: Channel) -> Waiting[None]:
        """The closing rule: invite, wait and give up, until the model is to step."""

    @abstractmethod
    def weighing(self, mean: Aggregator, staleness: dict[int, int]) -> Aggregator:
        """Return what weighs the updates. Each has been moved to start from today's model."""

    def step_size(self, mean: Mean) -> float:
        return 1.0

    def exchange(self, channel: Channel) -> Waiting[Mean | None]:
        self._channel, self.models[self.server_round] = channel, self.model
        self.ended: dict[int, Dispatch] = {}
        self.unread: list[int] = []
        self._staleness: dict[int, int] = {}
        self._bases: dict[int, SubModel] = {}
        weighed = self.weighing(self.mean(self.model), self._staleness)
        rebase = partial(_rebased, self.model, self._bases, self.layout.weights)
        inner = self.through_parts(weighed, self.model, self.state)
        aggregator = Changed(rebase, inner if self.by_examples else Changed(equally, inner))
        self._intake = Intake(self.layout, aggregator)
        for device in [device for device in self.in_flight if device not in self._tickets]:
            sent = self.in_flight[device]
            (self._tickets[device],) = channel.recall(self._orders([device], sent), sent.sent_s)
        yield from self.fill(channel)
        self.read()
        self._list_ended()
        mean = aggregator.result()
        needed = {dispatch.server_round for dispatch in self.in_flight.values()}
        self.models = {number: model for number, model in self.models.items() if number in needed}
        self._starts = {number: start for number, start in self._starts.items() if number in needed}
        if not mean or (size := self.step_size(mean)) == 1:
            return mean
        moved = {
            n: self.model[n] + size * (mean.arrays[n] - self.model[n]) for n in self.layout.weights
        }
        return replace(mean, arrays=mean.arrays | moved)

    def invite(self, devices: Ints, ttl_s: float, share: float | None) -> None:
        sent = Dispatch(self.server_round, self._channel.now_s(), ttl_s, share, self.policy.awake)
        if invited := devices.tolist():
            orders = self._orders(invited, sent)  # A part may wait for readings first.
            self.in_flight.update(
                dict.fromkeys(invited, sent._replace(sent_s=self._channel.now_s()))
            )
            tickets = self._channel.send(orders)
            self._tickets.update(zip(invited, tickets, strict=True))

    def replies(self, until_s: float, wanted: int = 1) -> Waiting[bool]:
        """Wait for so many of the devices at work, and say whether they came."""
        devices = {self._tickets[device]: device for device in self.in_flight}
        self.unread += (came := (yield Wait(devices, until_s, wanted)))
        self._end([devices[ticket] for ticket in came])
        return len(came) == wanted

    def read(self) -> set[int]:
        """Take in the replies that have come. Return who has sent an update in this round."""
        self.state.note(self._channel.collect(self.unread, self._intake))
        self.unread = []
        return set(self.state.arrivals_s)

    def give_up(self, devices: Collection[int]) -> None:
        self._channel.abandon([self._tickets[device] for device in devices])
        self._end(devices)

    def _end(self, devices: Collection[int]) -> None:
        for device in devices:
            sent = self.ended[device] = self.in_flight.pop(device)
            del self._tickets[device]
            self._staleness[device] = self.server_round - sent.server_round
            self._bases[device] = self._starts[sent.server_round]

    def _orders(self, devices: list[int], sent: Dispatch) -> Orders:
        if (number := sent.server_round) not in self._starts:
            self._starts[number] = replace(self.policy, awake=sent.awake).core(
                self.models[number], number
            )
        told = {"server_round": number, "bandwidth_share": sent.share}
        orders = Orders.of(np.array(devices), self._starts[number], 0, **told)
        return self.through_ordering(replace(orders, ttl_s=np.full(len(devices), sent.ttl_s)))

    def _list_ended(self) -> None:
        state, ended = self.state, dict(sorted(self.ended.items()))
        waiting = f"no update came, and {len(self.in_flight)} devices are still awaited"
        reason = waiting if self.in_flight else ""
        state.plan = RoundPlan(np.array(list(ended), int), self.rounds.wait_s, skip_reason=reason)
        state.sent_s = {device: sent.sent_s for device, sent in ended.items()}
        state.costs = {device: base.cost for device, base in self._bases.items() if base.cost}


def _rebased(
    current: Arrays, starts: dict[int, SubModel], weight_names: list[str], block: Updates
) -> Updates:
    """Add each device's change to today's weights. Buffers stay as they came, since stale changes
    of a variance could take it below zero."""
    today, moved = block.mask.slice(current) if block.mask else current, {}
    for name in weight_names:
        before = np.stack([starts[device].arrays[name] for device in block.devices.tolist()])
        moved[name] = np.subtract(block.arrays[name], before, dtype=precise(before.dtype))
        moved[name] += today[name]
    return replace(block, arrays=block.arrays | moved)
