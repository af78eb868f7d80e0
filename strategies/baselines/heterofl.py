"""HeteroFL (Diao, Ding and Tarokh, 2021) and FedRolex (Alam et al., 2022).

Devices train 1, 1/2, 1/4 ... of each layer. The two differ only in which units those are: the
first ones, or a window that rolls on each round. That is the sub-model policy's `units`.
"""

import numpy as np

from strategies.baselines.settings import HeteroFlSettings
from strategies.channels.channel import FleetView
from strategies.planning.estimator import EstimatingPlanner, Estimator
from strategies.planning.plan import RoundPlan
from strategies.planning.sampling import uniform_sample
from strategies.settings import RoundSettings
from twins.base.streams import stream, uniform_field

FITTED_TIME_SHARE = 0.8


def rates_of(settings: HeteroFlSettings) -> tuple[float, ...]:
    return tuple(0.5**halvings for halvings in reversed(range(settings.rates)))


class HeteroFlPlanner(EstimatingPlanner):
    def __init__(
        self, estimator: Estimator, rounds: RoundSettings, settings: HeteroFlSettings
    ) -> None:
        super().__init__(estimator)
        self._rounds, self._settings = rounds, settings

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        rounds, rates, assignment = self._rounds, self.estimator.widths, self._settings.assignment
        if assignment == "fitted":
            outlook = self.estimator.poll(server_round, fleet, rounds.cohort_size)
            devices = outlook.devices
            job = self.estimator.nominal_steps(devices), 1 / max(len(devices), 1), rounds.wait_s
            options = self.estimator.forecast(outlook, np.arange(len(rates)), *job)
            levels = ((options.turnaround_s <= FITTED_TIME_SHARE * rounds.wait_s).sum(1) - 1).clip(
                0
            )
            self.sent = self.estimator.forecast(outlook, levels[:, None], *job)
        else:
            rng = stream(rounds.seed, "selection", server_round)
            devices = uniform_sample(fleet.available(), rounds.cohort_size, rng)
            draw = server_round if assignment == "redrawn" else 0
            levels = (uniform_field(rounds.seed, "rate", devices, draw) * len(rates)).astype(int)
        return RoundPlan(
            devices,
            rounds.wait_s,
            rates[levels],
            equal_weights=True,
            told={"own_classes_only": self._settings.masked_loss or None},
        )
