"""Oort (Lai et al., 2021): prefer devices with high loss, and penalise the slow.

A tried device's duration is the one last observed. An untried device's is estimated from telemetry.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from strategies.baselines.settings import OortSettings
from strategies.channels.channel import FleetView
from strategies.channels.orders import Reply
from strategies.planning.estimator import Estimator
from strategies.planning.plan import Planner, RoundPlan, RoundState
from strategies.planning.sampling import MOST_POLLED, uniform_sample, weighted_sample
from strategies.settings import RoundSettings
from twins.base.arrays import Floats, Ints
from twins.base.streams import stream
from twins.forecast import Forecast, outlook_of

PACER_WINDOW = 20
PACER_STEP = 5.0
EXPLORATION_POOL = 5
UNSEEN_DURATION_FACTOR = 2.0
"""A reply that never came is taken to need this many times the wait."""


@dataclass(frozen=True)
class Preset:
    decay: float
    least_exploration: float
    percentile: float
    clip_quantile: float
    cutoff: float
    over_selection: float
    pool_per_place: int
    exploited_rounding: Callable[[float], int]


PRESETS = {
    "oort": Preset(0.95, 0.2, 10, 0.98, 0.7, 1.1, 0, math.floor),
    "fedscale": Preset(0.98, 0.3, 30, 0.9, 0.05, 1.3, 10, math.ceil),
}


def reward_of(reply: Reply, batch_size: int) -> float:
    """Return the statistical utility of the examples that a device trained on."""
    steps, examples = reply.report.local_steps, reply.num_examples
    trained = examples if steps is None else min(examples, steps * batch_size)
    return float(trained * (reply.report.squared_loss or 0.0) ** 0.5)


class OortPlanner(Planner):
    STATE: tuple[str, ...] = (
        "percentile",
        "exploration",
        "estimator",
        "tried",
        "exploited_rewards",
        "timed_flops",
    )

    def __init__(self, estimator: Estimator, rounds: RoundSettings, settings: OortSettings) -> None:
        self.estimator, self._rounds, self._settings = estimator, rounds, settings
        self._preset = PRESETS[settings.preset]
        self.percentile = settings.percentile or self._preset.percentile
        self.exploration = 0.9
        self.tried: dict[int, list[float]] = {}
        """Each device's reward, last round and duration."""
        self.exploited_rewards: list[float] = []
        self.timed_flops = 0.0
        """For each example, of the model that the durations speak for."""
        self.sent: Forecast | None = None
        self._exploited: list[int] = []

    def scores(self, server_round: int, devices: Ints) -> Floats:
        reward, last_round, duration_s = np.array([self.tried[d] for d in devices.tolist()]).T
        positive = reward[reward > 0] if reward.any() else reward
        low, clip = 0.999 * positive.min(), _quantile(positive, self._preset.clip_quantile)
        utility = (reward.clip(low, clip) - low) / max(positive.max() - low, 1e-4)
        score = utility + np.sqrt(0.1 * np.log(server_round) / last_round)
        everyone_s = np.array([entry[2] for entry in self.tried.values()])
        return np.asarray(score * self._penalty(duration_s, everyone_s))

    def _penalty(self, duration_s: Floats, everyone_s: Floats) -> Floats:
        if self.percentile >= 100 or not len(everyone_s):
            return np.ones(len(duration_s))
        preferred_s = _quantile(everyone_s, self.percentile / 100)
        return np.asarray(np.minimum(1, preferred_s / np.maximum(duration_s, 1e-9)) ** 2)

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        self._follow_growth()
        if not len(devices := self._select(server_round, fleet)):
            return RoundPlan.skip("", self._rounds.wait_s)
        return self.plan_for(server_round, devices, fleet)

    def plan_for(self, server_round: int, devices: Ints, fleet: FleetView) -> RoundPlan:
        """Say what the chosen are to do, and set `sent` to that."""
        # The twins serve only to tell which of the untried are quick.
        if self._settings.explore_by_speed and not self.tried.keys() >= set(devices.tolist()):
            self.sent = self.forecast(devices, fleet)
        return RoundPlan(devices, self._rounds.wait_s, quorum=self._rounds.cohort_size)

    def forecast(
        self,
        devices: Ints,
        fleet: FleetView,
        steps: Ints | None = None,
        deadline_s: float = 0.0,
        among: int = 0,
        **more_work: Any,
    ) -> Forecast:
        """By default, of the nominal steps by the longest deadline, with the band split equally."""
        estimator, rounds = self.estimator, self._rounds
        return estimator.forecast(
            outlook_of(estimator.twins, devices, fleet.now_s()),
            -1,
            estimator.nominal_steps(devices) if steps is None else steps,
            1 / (among or len(devices)),
            deadline_s or rounds.wait_s,
            rounds.stop_in_time,
            **more_work,
        )

    def _follow_growth(self) -> None:
        """Otherwise those last timed on a narrower model would pass for the quick."""
        flops = self.estimator.policy.cost(1.0).flops_per_sample
        if self.timed_flops not in (0, flops):
            delays_s = self.estimator.twins.table["overhead_s"]
            for device, entry in self.tried.items():
                entry[2] += max(entry[2] - delays_s[device], 0) * (flops / self.timed_flops - 1)
        self.timed_flops = flops

    def _select(self, server_round: int, fleet: FleetView) -> Ints:
        preset, rng = self._preset, stream(self._rounds.seed, "selection", server_round)
        places, available = self._rounds.places(preset.over_selection), fleet.available()
        tried = available[np.isin(available, list(self.tried))]
        untried, promise = tried[:0], np.zeros(0)
        if np.setdiff1d(available, [*tried, *self._empty(available)]).size:
            untried, promise = self._untried(server_round, fleet, places)
        self.exploration = max(self.exploration * preset.decay, preset.least_exploration)
        exploited_share = 1 - self.exploration if len(untried) else 1
        count = min(len(tried), preset.exploited_rounding(round(places * exploited_share, 6)))

        exploited = tried[:0]
        if count:
            score = self.scores(server_round, tried)
            ranked = np.sort(score)[::-1]
            bar = preset.cutoff * ranked[min(count, len(ranked) - 1)]
            bar = min(bar, ranked[: max(count, preset.pool_per_place * count)][-1])
            exploited = weighted_sample(tried[score >= bar], score[score >= bar], count, rng)
        self._exploited = exploited.tolist()

        left = places - count
        pool = np.lexsort((rng.random(len(untried)), -promise))[: EXPLORATION_POOL * left]
        chosen = np.append(exploited, weighted_sample(untried[pool], promise[pool], left, rng))
        rest = uniform_sample(np.setdiff1d(available, chosen), places - len(chosen), rng)
        return np.sort(np.append(chosen, rest))

    def _empty(self, devices: Ints) -> Ints:
        self.estimator.twins.make_room(devices)
        return devices[self.estimator.samples(devices) == 0]

    def _untried(self, server_round: int, fleet: FleetView, places: int) -> tuple[Ints, Floats]:
        """Poll. Return the untried devices, and their data sizes under the speed penalty."""
        outlook = self.estimator.poll(server_round, fleet, max(places, MOST_POLLED))
        promise = self.estimator.samples(outlook.devices)
        if self._settings.explore_by_speed:
            job = self.estimator.nominal_steps(outlook.devices), 1 / places, self._rounds.wait_s
            duration_s = self.estimator.forecast(outlook, -1, *job).turnaround_s[:, 0]
            promise = promise * self._penalty(duration_s, duration_s)
        untried = ~np.isin(outlook.devices, list(self.tried))
        return outlook.devices[untried], promise[untried]

    def duration_s(self, reply: Reply) -> float:
        """Return what the speed penalty is to judge a device by."""
        return reply.elapsed_s

    def nominal_duration_s(self, reply: Reply) -> float:
        """Return how long the reply would have taken with the nominal steps."""
        report, nominal = reply.report, self.estimator.nominal_steps(np.array([reply.device]))
        compute_s = min(report.compute_s or 0.0, reply.elapsed_s)
        return reply.elapsed_s + compute_s * (nominal.item() / max(report.local_steps or 0, 1) - 1)

    def learn(self, server_round: int, state: RoundState) -> None:
        if (sent := self.sent) is not None:
            # A round that closed at its quorum shows only that the rest took longer than it did.
            waited = Forecast.of(sent.outlook, sent.work, sent.uplink, state.waited_s)
            self.estimator.calibrate(waited, state)
        self.sent, batch_size = None, self.estimator.policy.batch_size
        rewards = {device: reward_of(reply, batch_size) for device, reply in state.finished.items()}
        average = float(np.mean(list(rewards.values()))) if rewards else 0.0
        unseen_s = UNSEEN_DURATION_FACTOR * state.waited_s
        for device in state.plan.devices.tolist():
            reply = state.finished.get(device)
            duration_s = self.duration_s(reply) if reply else state.arrivals_s.get(device, unseen_s)
            self.tried[device] = [rewards.get(device, average), server_round, duration_s]
        exploited = [rewards[device] for device in self._exploited if device in rewards]
        self.exploited_rewards.append(float(np.mean(exploited)) if exploited else 0.0)
        if len(self.exploited_rewards) == 2 * PACER_WINDOW:
            self._pace()

    def _pace(self) -> None:
        """Wait for slower devices when utility has stalled, and less long when it has leapt."""
        before = sum(self.exploited_rewards[:PACER_WINDOW])
        self.exploited_rewards = self.exploited_rewards[PACER_WINDOW:]
        change = abs(sum(self.exploited_rewards) - before)
        if change <= 0.1 * before:
            self.percentile = min(100.0, self.percentile + PACER_STEP)
        elif change >= 5 * before:
            self.percentile = max(PACER_STEP, self.percentile - PACER_STEP)


def _quantile(values: Floats, share: float) -> float:
    return float(np.sort(values)[min(int(len(values) * share), len(values) - 1)])
