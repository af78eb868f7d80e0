"""FedAvg (McMahan et al., 2017) with a deadline: a uniform sample trains the whole model."""

from dataclasses import dataclass

import numpy as np

from strategies.channel import FleetView
from strategies.plan import NOBODY_ONLINE, Planner, RoundPlan
from strategies.settings import DEFAULT_DEADLINE_S, RoundSettings
from twins.state import Ints
from twins.streams import stream


def uniform_sample(devices: Ints, count: int, rng: np.random.Generator) -> Ints:
    return np.sort(rng.choice(devices, min(count, len(devices)), replace=False))


@dataclass
class FedAvgPlanner(Planner):
    settings: RoundSettings

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        deadline_s = self.settings.deadline_s or DEFAULT_DEADLINE_S
        rng = stream(self.settings.seed, "selection", server_round)
        devices = uniform_sample(fleet.available(), self.settings.cohort_size, rng)
        if not len(devices):
            return RoundPlan.skip(NOBODY_ONLINE, deadline_s)
        return RoundPlan(devices, deadline_s)
