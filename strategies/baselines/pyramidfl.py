"""PyramidFL (Li et al., 2022): Oort, where the quick take more steps and the dull send less."""

from dataclasses import replace

import numpy as np

from strategies.baselines.oort import OortPlanner
from strategies.baselines.settings import OortSettings, PyramidFlSettings
from strategies.channels.channel import FleetView
from strategies.channels.orders import Reply
from strategies.planning.estimator import Estimator
from strategies.planning.plan import RoundPlan, RoundState
from strategies.protocol.codecs import leaving_out
from strategies.settings import RoundSettings
from twins.base.arrays import Floats, Ints
from twins.base.streams import stream
from twins.forecast import Forecast
from twins.store import typical

OVER_SELECTION = 1.3
MOST_WORK = 10
"""As a multiple of the base steps."""


class PyramidFlPlanner(OortPlanner):
    STATE = ("norms",)

    def __init__(
        self,
        estimator: Estimator,
        rounds: RoundSettings,
        oort: OortSettings,
        settings: PyramidFlSettings,
    ) -> None:
        super().__init__(estimator, rounds, oort)
        self._preset, self._own = replace(self._preset, over_selection=OVER_SELECTION), settings
        self.norms: dict[int, float] = {}
        """Of each device's last update."""

    def dropouts(self, devices: Ints) -> Floats:
        """Return each one's chance of leaving a tensor out. An untried device's norm is typical."""
        usual = typical(np.array(list(self.norms.values())), 1.0)
        norms = np.array([self.norms.get(device, usual) for device in devices.tolist()])
        ranks = np.argsort(np.argsort(-norms * self.estimator.samples(devices), kind="stable"))
        least, most = self._own.least_dropout, self._own.most_dropout
        return np.asarray(least + (most - least) * ranks / len(devices))

    def steps(self, base: Forecast) -> Ints:
        """Fill the time that devices would spend waiting for the last that the round needs."""
        steps, times_s = base.work.steps[:, 0], base.turnaround_s[:, 0]
        needed_s = np.sort(times_s[times_s <= self._rounds.wait_s])[: self._rounds.cohort_size]
        if self.estimator.twins.untimed or not len(needed_s):
            return steps
        idle_s = np.maximum(needed_s[-1] - times_s, 0)
        more = np.floor(self._own.confidence * idle_s / np.maximum(base.step_s[:, 0], 1e-9))
        return np.asarray(np.minimum(steps + more, MOST_WORK * steps), np.int64)

    def plan_for(self, server_round: int, devices: Ints, fleet: FleetView) -> RoundPlan:
        estimator, rounds, policy = self.estimator, self._rounds, self.estimator.policy
        estimator.refresh(fleet, devices)
        if not self._own.spares:
            times_s = self.forecast(devices, fleet, among=rounds.cohort_size).turnaround_s[:, 0]
            devices = np.sort(devices[np.argsort(times_s, kind="stable")[: rounds.cohort_size]])
        rng = stream(rounds.seed, "left-out", server_round)
        chances = rng.random((len(devices), len(policy.layout.weights)))
        left_out = leaving_out(chances < self.dropouts(devices)[:, None])
        sizes = np.array([[policy.cost(1.0, each).upload_bytes] for each in left_out])
        steps = self.steps(self.forecast(devices, fleet, upload_bytes=sizes))
        self.sent = self.forecast(devices, fleet, steps[:, None], upload_bytes=sizes)
        told = {"left_out": left_out, "reports_norm": True}
        return RoundPlan(devices, rounds.wait_s, steps=steps, quorum=rounds.cohort_size, told=told)

    def duration_s(self, reply: Reply) -> float:
        return self.nominal_duration_s(reply)

    def learn(self, server_round: int, state: RoundState) -> None:
        super().learn(server_round, state)
        for device, reply in state.finished.items():
            if reply.report.update_norm is not None:
                self.norms[device] = reply.report.update_norm
