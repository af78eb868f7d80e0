"""What plugs into the round of any algorithm, as growth, scouting and incentives do."""

import math
from dataclasses import dataclass

from strategies.aggregation.aggregator import Aggregator
from strategies.channels.channel import FleetView
from strategies.channels.orders import Orders
from strategies.planning.plan import RoundState
from twins.base.arrays import Arrays


@dataclass(frozen=True)
class Horizon:
    """How far a run goes, unless it reaches a target first."""

    rounds: float = math.inf
    until_s: float = math.inf
    longest_wait_s: float = math.inf
    """For any reply."""


class Part:
    """Each round calls these in turn. They do nothing unless a part overrides them."""

    def barred(self) -> set[int]:
        """Return the devices that must not be invited."""
        return set()

    def before(self, server_round: int, model: Arrays, fleet: FleetView, horizon: Horizon) -> None:
        """The round is about to be planned."""

    def planned(self, server_round: int, model: Arrays, state: RoundState) -> Arrays:
        """Return the model that the round starts from."""
        return model

    def ordering(self, orders: Orders) -> Orders:
        """Return what goes out in place of these orders to train."""
        return orders

    def aggregator(self, inner: Aggregator, model: Arrays, state: RoundState) -> Aggregator:
        """Return what the updates of `model` go to, on their way to `inner`."""
        return inner

    def after(self, server_round: int, state: RoundState) -> None:
        """The round's updates have been aggregated."""

    def stepped(self, start: Arrays, model: Arrays | None, state: RoundState) -> Arrays | None:
        """Return the next model in place of `model`, which is None if no update came."""
        return model

    def shown(self, model: Arrays) -> Arrays:
        """Return what is evaluated and saved in place of the newest model."""
        return model

    def saved(self) -> None:
        """The run is as its checkpoint has it, between two rounds."""
