"""Synchronous rounds: a planner chooses, and the round closes at its deadline or its quorum."""

from dataclasses import replace

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Changed, Mean, equally
from strategies.aggregation.intake import Intake
from strategies.channels.channel import Channel
from strategies.channels.orders import UNSET, Orders
from strategies.channels.waiting import Wait, Waiting, idle, patiently
from strategies.planning.plan import Planner, RoundPlan, RoundState
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.growth import Growth
from strategies.rounds.part import Part
from strategies.settings import ServerSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Arrays
from twins.base.errors import InputError

STRAGGLING = 1.5
"""In a deadline's grace, the rest get this multiple of the time that half of the replies took."""


class Planned(Algorithm):
    STATE = ("planner",)
    carries_parcels = True

    def __init__(
        self,
        planner: Planner,
        policy: SubModelPolicy,
        server: ServerSettings | None = None,
        growth: Growth | None = None,
    ) -> None:
        super().__init__(policy, server, growth)
        self.planner = planner

    @property
    def parts(self) -> list[Part]:
        growth, *others = super().parts
        return [growth, *self.planner.own_parts(), *others]

    def plan(self) -> RoundPlan:
        self.planner.see_model(self.model)
        plan = self.planner.plan(self.server_round, self.fleet)
        if not isinstance(plan, RoundPlan):
            raise InputError(f"strategy: plan() returned {type(plan).__name__}, not a RoundPlan")
        if (
            self.policy.settings.min_width == 1
            and plan.widths is not None
            and min([1, *plan.widths]) < 1
        ):
            raise InputError(
                "strategy: widths need a planner with prunes = True, and pruning.min-width below 1"
            )
        return plan

    def orders(self) -> Orders:
        return orders_for(self.server_round, self.model, self.state, self.policy)

    def aggregator(self) -> Aggregator:
        inner = self.through_parts(self.mean(self.model), self.model, self.state)
        return Changed(equally, inner) if self.state.plan.equal_weights else inner

    def exchange(self, channel: Channel) -> Waiting[Mean | None]:
        intake = Intake(self.layout, self.aggregator())
        orders = self.through_ordering(self.orders())
        yield from exchange(channel, orders, self.state, intake, self.horizon.longest_wait_s)
        return intake.aggregator.result()

    def learn(self) -> None:
        self.planner.learn(self.server_round, self.state)


def orders_for(number: int, model: Arrays, state: RoundState, policy: SubModelPolicy) -> Orders:
    plan, waits_s = state.plan, state.plan.waits_s
    widths = np.ones(len(plan.devices)) if plan.widths is None else plan.widths
    stops = plan.stop_in_time & ~plan.awaited
    orders = Orders.of(
        plan.devices,
        policy.cut(number, model, plan.devices, widths),
        waits_s,
        server_round=number,
        local_steps=None if plan.steps is None else plan.steps.astype(int),
        bandwidth_share=None if plan.shares is None else plan.shares.astype(float),
        time_budget_s=np.where(stops, float(plan.deadline_s), UNSET),
        **plan.told,
    )
    return replace(orders, grace_s=plan.grace_s)


def exchange(
    channel: Channel, orders: Orders, state: RoundState, intake: Intake, longest_wait_s: float
) -> Waiting[None]:
    """Send the orders, and wait as `state.plan` says. Some devices may be allowed overtime."""
    plan, began_s = state.plan, channel.now_s()
    deadline_s = min(plan.deadline_s, longest_wait_s)
    if not len(orders.devices):
        return (yield from idle(channel, deadline_s))
    tickets = channel.send(orders)
    unanswered = dict(zip(tickets, range(len(tickets)), strict=True))
    state.note_sent(orders)

    def take(came: list[int]) -> None:
        for ticket in came:
            del unanswered[ticket]
        state.note(channel.collect(came, intake))

    def wait_for(count: int, within_s: float) -> Waiting[bool]:
        while (wanted := min(len(unanswered), count - len(state.arrivals_s))) > 0:
            take(came := (yield Wait(unanswered, began_s + within_s, wanted)))
            if len(came) < wanted:
                return False
        return True

    quorum, latest_s = plan.quorum or len(tickets), min(deadline_s + plan.grace_s, longest_wait_s)
    yield from wait_for(quorum, deadline_s)
    # When most are late together, the deadline was wrong rather than they.
    overdue = plan.grace_s and 2 * len(unanswered) > len(tickets)
    if overdue and (yield from wait_for((len(tickets) + 1) // 2, latest_s)):
        yield from wait_for(quorum, min(STRAGGLING * (channel.now_s() - began_s), latest_s))
    waits_s, awaited = orders.waits_s, plan.awaited
    overtime = {ticket: row for ticket, row in unanswered.items() if awaited[row]}
    channel.abandon(unanswered.keys() - overtime.keys())
    if rows := list(overtime.values()):
        until_s = began_s + np.minimum(waits_s[rows], longest_wait_s)
        take((yield from patiently(channel, list(overtime), orders.devices[rows], until_s)))
        channel.abandon(unanswered.keys() & overtime.keys())
    state.waited_s = channel.now_s() - state.started_s
