"""A bound, not a strategy that could be deployed: the twin planner with the future revealed."""

from dataclasses import fields, replace

import numpy as np

from simulation.grids.channel import SimulatedChannel
from strategies.channels.channel import FleetView
from strategies.planning.foresight import Foresight
from strategies.planning.plan import RoundPlan, RoundState
from strategies.twin.planner import TwinPlanner
from twins.base.arrays import Floats
from twins.base.errors import InputError
from twins.forecast import Forecast
from twins.integrator import Fate
from twins.work import Work


class Hindsight(Foresight):
    """Answers each "what if" by running it on the hidden fleet."""

    fleet: SimulatedChannel
    places: int
    """How many are taken to share the server's link."""

    def outcome(self, forecast: Forecast, evidence: object = None) -> tuple[Floats, Floats]:
        shape = forecast.work.steps.shape
        work = Work(*(getattr(forecast.as_told, field.name).ravel() for field in fields(Work)))
        part_mbps = np.full(work.steps.shape, self.fleet.server_link.mbps / self.places)
        work = replace(work, broadcast_mbps=part_mbps, gather_mbps=part_mbps)
        devices = np.repeat(forecast.outlook.devices, shape[1])
        run = self.fleet.world.execute(
            devices, self.fleet.clock_s, work, forecast.deadline_s.ravel()
        )
        finishes = run.fate == Fate.COMPLETED
        return finishes.reshape(shape).astype(float), run.steps.reshape(shape).astype(float)

    def learn(self, server_round: int, sent: Forecast, state: RoundState) -> None:
        self.estimator.calibrate(sent, state)


class OraclePlanner(TwinPlanner):
    foresight: Hindsight

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        if not isinstance(fleet, SimulatedChannel):
            raise InputError(
                "strategy: oracle reads a simulated fleet's future; a real one has none"
            )
        self.foresight.fleet = fleet
        self.foresight.places = max(1, min(self.rounds.cohort_size, len(fleet.available())))
        return super().plan(server_round, fleet)
