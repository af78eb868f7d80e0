"""The parts that make any strategy quicker, and so are open to all of them."""

from dataclasses import dataclass

from strategies.channels.orders import Orders
from strategies.rounds.averaging import Averaging
from strategies.rounds.part import Part
from strategies.rounds.stopping import Stopping


@dataclass
class SameSteps(Part):
    """Asks for the same number of steps wherever the strategy has not chosen one."""

    steps: int

    def ordering(self, orders: Orders) -> Orders:
        return orders.telling(local_steps=orders.column("local_steps", self.steps))


@dataclass
class Levers:
    steps: SameSteps | None = None
    stopping: Stopping | None = None
    averaging: Averaging | None = None

    STATE = ("stopping", "averaging")

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.steps, self.stopping, self.averaging) if part]
