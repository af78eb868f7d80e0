"""A round of the hierarchy: every edge runs its edge rounds on a timeline of its own."""

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Mean, Updates
from strategies.aggregation.intake import Intake
from strategies.channels.channel import Channel
from strategies.channels.waiting import Waiting, gather, idle
from strategies.hierarchy.cloud import Assignment, Cloud
from strategies.hierarchy.edge import EdgePlanner, GuidedEdgePlanner
from strategies.planning.foresight import Foresight
from strategies.planning.plan import RoundPlan, RoundState, Tiers
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.planned import exchange, orders_for
from strategies.settings import RoundSettings, ServerSettings, TwinSettings
from twins.state import TELEMETRY_INTERVAL_S
from twins.work import transfer_s


class Hierarchy(Algorithm):
    """Flower's nodes talk only to the SuperLink, so the edges are tiers inside the ServerApp.

    With `foresight`, the twins guide each edge.
    """

    STATE = ("cloud", "foresight")

    def __init__(
        self,
        cloud: Cloud,
        rounds: RoundSettings,
        server: ServerSettings | None = None,
        foresight: Foresight | None = None,
        twin: TwinSettings | None = None,
    ) -> None:
        super().__init__(cloud.estimator.policy, server)
        self.cloud, self.foresight = cloud, foresight
        self._rounds, self._twin = rounds, twin or TwinSettings()
        self._tiers: Tiers | None = None

    def plan(self) -> RoundPlan:
        self._tiers, assignments = self.cloud.plan(self.server_round, self.fleet) or (None, [])
        self._edges = list(map(self._planner, assignments))
        reason = "has energy to spare" if self._tiers else "with data is available"
        return RoundPlan.skip(f"no device {reason}", TELEMETRY_INTERVAL_S)

    def _planner(self, assigned: Assignment) -> EdgePlanner:
        if self.foresight:
            return GuidedEdgePlanner(self.cloud, assigned, self._rounds, self.foresight, self._twin)
        return EdgePlanner(self.cloud, assigned, self._rounds)

    def exchange(self, channel: Channel) -> Waiting[Mean | None]:
        self.state.tiers, self.state.exchanges = self._tiers, []
        if not self._edges:
            yield from idle(channel, 0)
            return None
        cloud, settings = self.mean(self.model), self.cloud.settings
        for edge, exchanges in gather(
            channel, *(self._edge(each, channel) for each in self._edges)
        ):
            cloud.merge(edge)
            self.state.exchanges += exchanges
        # An edge's model reaches the cloud exactly, so it is not compressed.
        size_bytes = self.layout.cost(self.policy.core(self.model).mask, 1).upload_bytes
        channel.charge(float(transfer_s(size_bytes, settings.backhaul_mbps)) + settings.cloud_s)
        return cloud.result()

    def _edge(
        self, planner: EdgePlanner, channel: Channel
    ) -> Waiting[tuple[Aggregator, list[RoundState]]]:
        """Run an edge's rounds on its own copy of the model, for as long as it has devices."""
        model, exchanges, count = self.model, [], self.cloud.settings.edge_rounds
        examples: dict[int, float] = {}
        # Edge rounds count through the whole run, so that each draws batches of its own.
        for number in range((self.server_round - 1) * count + 1, self.server_round * count + 1):
            state = RoundState(planner.plan(number, channel), channel.now_s())
            if not len(state.plan.devices):
                break
            intake = Intake(self.layout, self.through_parts(self.mean(model), model, state))
            orders = orders_for(number, model, state, self.policy)
            orders = orders.telling(schedule_round=self.server_round)
            yield from exchange(channel, orders, state, intake, self.horizon.longest_wait_s)
            model = (
                self.layout.retied(mean.arrays) if (mean := intake.aggregator.result()) else model
            )
            planner.learn(number, state)
            exchanges.append(state)
            for device, reply in state.finished.items():
                examples[device] = reply.num_examples * (device not in state.screened_out)
        # It weighs as much as the devices whose last update went into its model.
        (own := self.mean(self.model)).add(Updates.of_one(-1, model, sum(examples.values())))
        return own, exchanges

    def learn(self) -> None:
        state, exchanges = self.state, self.state.exchanges or []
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
            spent_j = {d: j for edge in self._edges for d, j in edge.spent_j.items()}
            self.cloud.learn(state.tiers, spent_j, exchanges)
