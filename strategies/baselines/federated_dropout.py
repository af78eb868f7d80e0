"""Federated Dropout (Caldas et al., 2018): everyone trains a fresh random sub-model of one size."""

from dataclasses import dataclass, replace

import numpy as np

from strategies.baselines.fedavg import FedAvgPlanner
from strategies.baselines.settings import DropoutSettings
from strategies.channels.channel import FleetView
from strategies.planning.plan import RoundPlan


@dataclass
class DropoutPlanner(FedAvgPlanner):
    settings: DropoutSettings

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        plan = super().plan(server_round, fleet)
        return replace(plan, widths=np.full(len(plan.devices), self.settings.keep))
