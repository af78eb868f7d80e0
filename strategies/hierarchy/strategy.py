"""A round of the hierarchy: every edge runs its edge rounds on a timeline of its own."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from strategies.aggregation.mean import Contribution, MaskedMean
from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.channels.channel import Channel
from strategies.hierarchy.cloud import Cloud, Orders
from strategies.hierarchy.edge import EdgePlanner, GuidedEdgePlanner
from strategies.planning.foresight import Foresight
from strategies.planning.plan import RoundPlan, RoundState
from strategies.protocol.wire import from_record, to_record
from strategies.rounds.loop import RoundStrategy, training_metrics
from strategies.rounds.planned import PlannedStrategy
from strategies.settings import RoundSettings, TwinSettings
from twins.state import TELEMETRY_INTERVAL_S
from twins.work import transfer_s


@dataclass
class _Edge:
    """An edge is a strategy of its own, over its own devices and its own copy of the model."""

    planner: EdgePlanner
    strategy: PlannedStrategy
    model: ArrayRecord
    exchanges: list[RoundState] = field(default_factory=list)
    waiting: set[int] = field(default_factory=set)
    replies: list[Message] = field(default_factory=list)
    until_s: float = 0.0

    @property
    def examples(self) -> float:
        """Of the devices whose last update went into its model."""
        last = {
            device: reply.num_examples * (device not in state.screened_out)
            for state in self.exchanges
            for device, reply in state.finished.items()
        }
        return sum(last.values())


class Hierarchy(RoundStrategy):
    """Flower's nodes talk only to the SuperLink, so the edges are tiers inside the ServerApp.

    With `foresight`, the twins guide each edge.
    """

    STATE = ("cloud", "foresight", "optimiser", "incentives")

    def __init__(
        self,
        cloud: Cloud,
        rounds: RoundSettings,
        optimiser: ServerOptimiser,
        foresight: Foresight | None = None,
        twin: TwinSettings | None = None,
    ) -> None:
        self.cloud, self.optimiser, self.foresight = cloud, optimiser, foresight
        self._rounds, self._twin = rounds, twin or TwinSettings()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Plan the round. The edges send their own messages, in `exchange`."""
        self._round, self._arrays, self._config, self._grid = server_round, arrays, config, grid
        channel = self.channel(grid)
        tiers, orders = self.cloud.plan(server_round, channel) or (None, [])
        self._edges = [self._edge(each) for each in orders]
        reason = "no device has energy to spare" if tiers else "no device with data is available"
        plan = RoundPlan.skip(reason, TELEMETRY_INTERVAL_S)
        self.state = RoundState(plan, channel.now_s(), exchanges=[], tiers=tiers)
        return []

    def exchange(
        self, channel: Channel, messages: list[Message], timeout_s: float
    ) -> list[Message]:
        if not self._edges:
            self.idle(channel, 0)
            return []
        for edge in self._edges:
            self._open(edge, channel, timeout_s)
        while busy := [edge for edge in self._edges if edge.waiting]:
            reply = channel.next_reply(min(edge.until_s for edge in busy))
            for edge in busy:
                if reply and reply.device in edge.waiting:
                    edge.waiting.remove(reply.device)
                    if edge.strategy.note_reply(reply):
                        edge.replies.append(reply.message)
                if not edge.waiting or (not reply and edge.until_s <= channel.now_s()):
                    self._close(edge, channel)
                    self._open(edge, channel, timeout_s)
        if self.cloud.simulated:
            settings, size_bytes = (
                self.cloud.settings,
                self.cloud.estimator.costs[-1]["upload_bytes"],
            )
            backhaul_s = float(transfer_s(size_bytes, settings.backhaul_mbps))
            channel.next_reply(channel.now_s() + backhaul_s + settings.cloud_s)
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        state = self.state
        exchanges = state.exchanges = [each for edge in self._edges for each in edge.exchanges]
        for each in exchanges:
            state.finished |= each.finished
            state.errors |= each.errors
            state.rejected |= each.rejected
        used = (each.finished.keys() - each.screened_out for each in exchanges)
        state.screened_out = set(state.finished).difference(*used)
        if exchanges:
            invited = np.unique(np.concatenate([each.plan.devices for each in exchanges]))
            state.plan = RoundPlan(invited, max(each.plan.deadline_s for each in exchanges))
        if state.tiers:
            spent_j = {d: j for edge in self._edges for d, j in edge.planner.spent_j.items()}
            self.cloud.learn(state.tiers, spent_j, exchanges)
        if not any(edge.examples for edge in self._edges):
            return None, None
        mean = MaskedMean(current := from_record(self._arrays))
        for edge in self._edges:
            mean.add(Contribution(from_record(edge.model)), edge.examples)
        return to_record(self.optimiser.step(current, mean.result())), training_metrics(state)

    def _edge(self, orders: Orders) -> _Edge:
        parts = self.cloud, orders, self._rounds
        planner = (
            GuidedEdgePlanner(*parts, self.foresight, self._twin)
            if self.foresight
            else EdgePlanner(*parts)
        )
        strategy = PlannedStrategy(planner, self.cloud.estimator.policy)
        strategy.live, strategy.incentives = self.live, self.incentives
        return _Edge(planner, strategy, self._arrays)

    def _number(self, edge: _Edge) -> int:
        """Count edge rounds through the whole run, so that each draws batches of its own."""
        return (self._round - 1) * self.cloud.settings.edge_rounds + len(edge.exchanges) + 1

    def _open(self, edge: _Edge, channel: Channel, timeout_s: float) -> None:
        """Begin the next edge round, unless that was the last or none of its devices is there."""
        if len(edge.exchanges) < self.cloud.settings.edge_rounds:
            strategy, number = edge.strategy, self._number(edge)
            messages = strategy.configure_train(number, edge.model, self._config, self._grid)
            channel.push(messages)
            edge.waiting, edge.replies = set(strategy.state.plan.devices.tolist()), []
            edge.until_s = channel.now_s() + min(strategy.state.plan.deadline_s, timeout_s)

    def _close(self, edge: _Edge, channel: Channel) -> None:
        channel.abandon(edge.waiting)
        edge.waiting = set()
        arrays, _ = edge.strategy.aggregate_train(self._number(edge), edge.replies)
        edge.model = edge.model if arrays is None else arrays
        edge.exchanges.append(edge.strategy.state)
