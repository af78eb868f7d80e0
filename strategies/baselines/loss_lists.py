"""The server's side of the losses that FedBalancer's devices keep, one for each example."""

import uuid
from dataclasses import replace

from strategies.channels.orders import Orders
from strategies.planning.plan import RoundState
from strategies.protocol.parcels import ANY_SIZE, STATE_LOST, Parcel, Versions
from strategies.rounds.part import Part
from twins.base.arrays import Arrays

LOSS_LIST = "losses"


class LossLists(Part):
    """A list moves on only with a reply that came in time, so a resumed run finds the same ones."""

    STATE = ("run", "used", "states")

    def __init__(self, simulated: bool) -> None:
        self.run = "" if simulated else uuid.uuid4().hex
        """What real nodes file their lists under."""
        self.used: dict[int, int] = {}
        """For each device that has a list, the round that made it."""
        self.states: dict[int, Arrays] = {}
        """Those of simulated devices, which travel with their work. No planner reads them."""
        self._saved: dict[int, int] = {}

    def saved(self) -> None:
        self._saved = dict(self.used)

    def ordering(self, orders: Orders) -> Orders:
        return replace(orders, parcels=list(map(self._parcel, orders.devices.tolist())))

    def _parcel(self, device: int) -> Parcel:
        if not self.run:
            return Parcel({}, self.states.get(device, {}), expected=({}, {LOSS_LIST: ANY_SIZE}))
        rounds = self.used.get(device, 0), self._saved.get(device, 0)
        return Parcel({}, versions=Versions(f"{self.run}-{device}", *rounds))

    def after(self, server_round: int, state: RoundState) -> None:
        for device, error in state.errors.items():
            if error == STATE_LOST:
                self.used.pop(device, None)
        for device, reply in state.finished.items():
            parcel, reply.parcel = reply.parcel, None
            if parcel and reply.report.local_steps:
                self.used[device] = server_round
                if parcel.state:
                    self.states[device] = parcel.state
