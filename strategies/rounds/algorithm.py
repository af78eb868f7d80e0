"""What every strategy does in a round: plan, exchange, aggregate, learn, and step."""

from abc import ABC, abstractmethod

from strategies.aggregation.aggregator import Aggregator, Mean
from strategies.aggregation.mean import MaskedMean
from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.channels.channel import Channel, FleetView
from strategies.channels.orders import Orders
from strategies.channels.waiting import Waiting
from strategies.planning.plan import RoundPlan, RoundState
from strategies.rounds.growth import Growth
from strategies.rounds.levers import Levers
from strategies.rounds.part import Horizon, Part
from strategies.settings import DEFAULT_DEADLINE_S, ServerSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Arrays


class Algorithm(ABC):
    """Synchronous, asynchronous and hierarchical strategies differ in their `exchange`."""

    STATE: tuple[str, ...] = ("optimiser", "growth", "incentives", "client_states", "levers")
    carries_parcels = False
    """Its orders pass `through_ordering`, and its replies come back whole."""

    def __init__(
        self,
        policy: SubModelPolicy,
        server: ServerSettings | None = None,
        growth: Growth | None = None,
    ) -> None:
        self.policy, self.layout = policy, policy.layout
        self.optimiser = ServerOptimiser(policy.layout, server)
        self.growth, self.horizon = growth or Growth(policy), Horizon()
        self.incentives: Part | None = None
        self.client_states: Part | None = None
        self.levers = Levers()

    @property
    def parts(self) -> list[Part]:
        return [
            self.growth,
            *filter(None, [self.incentives, self.client_states]),
            *self.levers.parts,
        ]

    def play(self, server_round: int, model: Arrays, channel: Channel) -> Waiting[Arrays | None]:
        """Return the next model, or None if the round brought no update."""
        self.open(server_round, model, channel)
        return self.close((yield from self.exchange(channel)))

    def open(self, server_round: int, model: Arrays, fleet: FleetView) -> None:
        self.server_round, self.model, self.fleet = server_round, model, fleet
        for part in self.parts:
            part.before(server_round, model, fleet, self.horizon)
        self.state = RoundState(self.plan(), fleet.now_s())
        for part in self.parts:
            self.model = part.planned(server_round, self.model, self.state)

    def plan(self) -> RoundPlan:
        """One that chooses its devices as it goes fills the plan in afterwards."""
        return RoundPlan.skip("", DEFAULT_DEADLINE_S)

    @abstractmethod
    def exchange(self, channel: Channel) -> Waiting[Mean | None]:
        """Send the orders, wait for the replies, note them in `state`, and aggregate them."""

    def mean(self, model: Arrays) -> Aggregator:
        return MaskedMean(model, self.layout.sent.keys() - self.layout.weights)

    def through_ordering(self, orders: Orders) -> Orders:
        for part in self.parts:
            orders = part.ordering(orders)
        return orders

    def through_parts(self, inner: Aggregator, model: Arrays, state: RoundState) -> Aggregator:
        for part in self.parts:
            inner = part.aggregator(inner, model, state)
        return inner

    def close(self, mean: Mean | None) -> Arrays | None:
        self.state.waited_s = self.fleet.now_s() - self.state.started_s
        self.learn()
        for part in self.parts:
            part.after(self.server_round, self.state)
        model = self.optimiser.step(self.model, mean.arrays, mean.held) if mean else None
        for part in self.parts:
            model = part.stepped(self.model, model, self.state)
        return model

    def shown(self, model: Arrays) -> Arrays:
        """Return what is evaluated and saved when `model` is the newest."""
        for part in self.parts:
            model = part.shown(model)
        return model

    def learn(self) -> None:
        """Take note of how the round went."""
        return
