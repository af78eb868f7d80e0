"""FedCS (Nishio and Yonetani, 2019), adapted to parallel uplinks: as many devices as fit."""

import bisect
import math

import numpy as np

from strategies.baselines.settings import FedCsSettings
from strategies.channels.channel import FleetView
from strategies.planning.estimator import EstimatingPlanner, Estimator, times_to_stop_by
from strategies.planning.plan import RoundPlan
from strategies.planning.sampling import MOST_POLLED
from strategies.settings import RoundSettings
from twins.forecast import Forecast


class FedCsPlanner(EstimatingPlanner):
    def __init__(
        self, estimator: Estimator, rounds: RoundSettings, settings: FedCsSettings
    ) -> None:
        super().__init__(estimator)
        self._rounds, self._settings = rounds, settings

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        deadline_s, stops = self._rounds.wait_s, self._rounds.stop_in_time
        fraction = min(math.ceil(self._settings.fraction * len(fleet.available())), MOST_POLLED)
        outlook = self.estimator.poll(server_round, fleet, max(fraction, self._rounds.cohort_size))
        steps = self.estimator.nominal_steps(outlook.devices)

        def among(count: int) -> Forecast:
            return self.estimator.forecast(outlook, -1, steps, 1 / count, deadline_s, stops)

        def too_many(count: int) -> bool:
            in_time = among(count).turnaround_s <= deadline_s * self._settings.time_share
            return bool(in_time.sum() < count)

        # Each device added narrows everyone's share, so the counts that fit come first.
        count = bisect.bisect_left(range(1, len(steps) + 1), True, key=too_many)
        if not count:
            reason = f"none of the {len(steps)} polled devices should finish in {deadline_s:.3g} s"
            return RoundPlan.skip(reason, deadline_s)
        forecast = among(count)
        self.sent = forecast[
            np.sort(np.argsort(forecast.turnaround_s[:, 0], kind="stable")[:count])
        ]
        return RoundPlan(
            self.sent.outlook.devices,
            deadline_s,
            stop_in_time=stops,
            told=times_to_stop_by(self.sent),
        )
