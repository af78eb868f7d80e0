"""Over-selection (Bonawitz et al., 2019): invite more than needed, and keep the first to finish."""

from dataclasses import dataclass

from strategies.baselines.settings import OverSelectionSettings
from strategies.channels.channel import FleetView
from strategies.planning.plan import Planner, RoundPlan
from strategies.planning.sampling import uniform_sample
from strategies.settings import RoundSettings
from twins.base.streams import stream


@dataclass
class OverSelectionPlanner(Planner):
    rounds: RoundSettings
    settings: OverSelectionSettings

    STATE = ()

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        rng = stream(self.rounds.seed, "selection", server_round)
        count = self.rounds.places(self.settings.factor)
        devices = uniform_sample(fleet.available(), count, rng)
        return RoundPlan(devices, self.rounds.wait_s, quorum=self.rounds.cohort_size)
