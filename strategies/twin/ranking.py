"""Who goes first when there are more eligible devices than places."""

import numpy as np

from strategies.planning.plan import RoundState
from twins.base.arrays import Floats, Ints


class Ranking:
    """Ranks by the last reported loss times the rounds since last being invited."""

    STATE = ("loss", "last_round")

    def __init__(self) -> None:
        self.loss: dict[int, float] = {}
        self.last_round: dict[int, int] = {}

    def absence(self, server_round: int, devices: Ints) -> Floats:
        """Return the rounds since each was last invited, which is infinite if it never was."""
        return server_round - np.array([self.last_round.get(d, -np.inf) for d in devices.tolist()])

    def order(
        self,
        server_round: int,
        devices: Ints,
        merit: Floats,
        fullness: Floats,
        rng: np.random.Generator,
    ) -> Ints:
        """Return positions in `devices`, best first. Devices never invited lead, by merit,
        unless they hold too few examples to fill a step."""
        loss = np.array([self.loss.get(device, np.nan) for device in devices.tolist()])
        absence, merit = self.absence(server_round, devices), merit * fullness
        absence = np.where(fullness < 1, np.minimum(absence, server_round), absence)
        typical = np.nanmedian(loss) if not np.isnan(loss).all() else 1.0
        # Bounded, so that no report can buy a place in every round.
        relative = np.nan_to_num(loss / max(typical, 1e-9), nan=1.0).clip(0.5, 2)
        return np.lexsort((rng.random(len(devices)), -merit, -merit * relative * absence))

    def learn(self, server_round: int, state: RoundState) -> None:
        self.last_round.update(dict.fromkeys(state.plan.devices.tolist(), server_round))
        for device, reply in state.finished.items():
            if reply.report.loss is not None:
                self.loss[device] = reply.report.loss
