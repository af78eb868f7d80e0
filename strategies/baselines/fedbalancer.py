"""FedBalancer (Shin et al., 2022): Oort, with each round's deadline set where devices finish most
often for the time, and with slow devices training on their hardest examples."""

from typing import Any

import numpy as np

from strategies.baselines.loss_lists import LossLists
from strategies.baselines.oort import OortPlanner
from strategies.baselines.settings import FedBalancerSettings, OortSettings
from strategies.channels.channel import FleetView
from strategies.channels.orders import Reply
from strategies.planning.estimator import Estimator, times_to_stop_by
from strategies.planning.plan import RoundPlan, RoundState
from strategies.settings import RoundSettings
from twins.base.arrays import Floats, Ints
from twins.forecast import Forecast
from twins.work import reserve_s, steps_per_epoch

LARGEST_CLAIM = 10.0
"""As a multiple of the round's median, so that no one device can set the threshold."""


def peak_s(times_s: Floats) -> float:
    """Return the time t that maximises (devices that finish by t) / t."""
    ordered_s = np.sort(times_s).clip(1e-9)
    return float(ordered_s[np.argmax(np.arange(1, len(ordered_s) + 1) / ordered_s)])


class FedBalancerPlanner(OortPlanner):
    STATE = ("lists", "hard", "loss_range", "threshold_ratio", "deadline_ratio", "utilities")

    def __init__(
        self,
        estimator: Estimator,
        rounds: RoundSettings,
        oort: OortSettings,
        settings: FedBalancerSettings,
        lists: LossLists,
    ) -> None:
        super().__init__(estimator, rounds, oort)
        self._own, self.lists = settings, lists
        self.hard: dict[int, float] = {}
        """How many of each device's examples were last above the threshold."""
        self.loss_range = [0.0, 0.0]
        self.threshold_ratio, self.deadline_ratio = 0.0, 1.0
        self.utilities: list[float] = []

    def own_parts(self) -> list[Any]:
        return [self.lists]

    @property
    def threshold(self) -> float:
        low, high = self.loss_range
        return low + self.threshold_ratio * (high - low)

    def plan_for(self, server_round: int, devices: Ints, fleet: FleetView) -> RoundPlan:
        estimator, batch_size = self.estimator, self.estimator.policy.batch_size
        estimator.refresh(fleet, devices)
        samples, nominal = estimator.samples(devices), estimator.nominal_steps(devices)[:, 0]
        epochs = np.maximum(nominal / steps_per_epoch(samples.clip(1), batch_size), 1)
        new = ~np.isin(devices, list(self.lists.used))
        scoring = (new * samples * estimator.policy.cost(1.0).forward_flops_per_sample)[:, None]

        hard = np.array([self.hard.get(device, np.inf) for device in devices.tolist()])
        once = steps_per_epoch(np.minimum(hard, samples).clip(1), batch_size)
        jobs = np.minimum(np.c_[once, np.round(epochs * once)], nominal[:, None]).astype(np.int64)
        deadline_s = self._deadline_s(self.forecast(devices, fleet, jobs, scoring_flops=scoring))

        whole = self.forecast(devices, fleet, scoring_flops=scoring)
        step_s = self.forecast(devices, fleet).step_s.clip(1e-9)
        excess = np.ceil(np.maximum(whole.turnaround_s - deadline_s, 0) / step_s - 1e-6)[:, 0]
        steps = np.maximum(nominal - excess, 1).astype(np.int64)
        fitting = np.ceil(steps / epochs - 1e-6) * batch_size
        wait_s = min(deadline_s * (1 + self._own.slack), self._rounds.wait_s)
        self.sent = self.forecast(devices, fleet, steps[:, None], wait_s, scoring_flops=scoring)
        told = {
            "loss_threshold": self.threshold,
            "fitting_examples": fitting.astype(np.int64),
            "hard_share": self._own.hard_share,
            "scores_first": new,
        }
        return RoundPlan(
            devices,
            wait_s,
            steps=steps,
            stop_in_time=self._rounds.stop_in_time,
            quorum=self._rounds.cohort_size,
            told=told | times_to_stop_by(self.sent),
        )

    def _deadline_s(self, jobs: Forecast) -> float:
        """`jobs` are of one epoch and of them all. `deadline-s` is the longest deadline."""
        if self.estimator.twins.untimed:
            return self._rounds.wait_s
        times_s = jobs.turnaround_s
        if self._rounds.stop_in_time:  # A device finishes only if its stopping rule lets it.
            told = jobs.as_told
            times_s = told.told_lead_s + jobs.compute_s + reserve_s(0, told.told_upload_s)
        short_s, long_s = map(peak_s, times_s.T)
        return min(short_s + self.deadline_ratio * (long_s - short_s), self._rounds.wait_s)

    def duration_s(self, reply: Reply) -> float:
        return self.nominal_duration_s(reply)

    def learn(self, server_round: int, state: RoundState) -> None:
        super().learn(server_round, state)
        reports = {device: reply.report for device, reply in state.finished.items()}
        self.hard |= {d: r.hard_examples for d, r in reports.items() if r.hard_examples is not None}
        lows = [r.least_loss for r in reports.values() if r.least_loss is not None]
        highs = [r.high_loss for r in reports.values() if r.high_loss is not None]
        if lows and highs:
            self.loss_range = [min(lows), float(_bounded(highs).mean())]
        mean = 0.0
        if trained := [r for r in reports.values() if r.loss is not None and r.local_steps]:
            steps = _bounded([r.local_steps or 0 for r in trained])
            mean = float(np.average(_bounded([r.loss or 0.0 for r in trained]), weights=steps))
        self.utilities.append(mean / state.plan.deadline_s)
        if len(self.utilities) == 2 * self._own.window:
            self._control()

    def _control(self) -> None:
        """While training is stable, leave out more examples and wait less."""
        own = self._own
        before, self.utilities = self.utilities[: own.window], self.utilities[own.window :]
        sign = 1 if sum(self.utilities) < sum(before) else -1
        self.threshold_ratio = min(max(self.threshold_ratio + sign * own.threshold_step, 0.0), 1.0)
        self.deadline_ratio = min(max(self.deadline_ratio - sign * own.deadline_step, 0.0), 1.0)


def _bounded(claims: list[float]) -> Floats:
    return np.asarray(np.minimum(claims, LARGEST_CLAIM * np.median(claims)), float)
