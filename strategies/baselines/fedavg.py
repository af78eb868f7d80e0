"""FedAvg (McMahan et al., 2017) with a deadline: a uniform sample trains the whole model."""

from dataclasses import dataclass

from strategies.channels.channel import FleetView
from strategies.planning.plan import Planner, RoundPlan
from strategies.planning.sampling import uniform_sample
from strategies.settings import RoundSettings
from twins.base.streams import stream


@dataclass
class FedAvgPlanner(Planner):
    rounds: RoundSettings

    STATE = ()

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        rng = stream(self.rounds.seed, "selection", server_round)
        devices = uniform_sample(fleet.available(), self.rounds.cohort_size, rng)
        return RoundPlan(devices, self.rounds.wait_s)
