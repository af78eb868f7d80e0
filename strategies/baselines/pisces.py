"""Pisces (Jiang et al., 2022): asynchronous, choosing by loss and staleness, at a bounded pace."""

import math

import numpy as np

from strategies.aggregation.aggregator import Mean
from strategies.baselines.buffered import Buffered
from strategies.baselines.oort import reward_of
from strategies.baselines.settings import PiscesSettings
from strategies.planning.sampling import uniform_sample
from strategies.settings import RoundSettings, ServerSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Floats, Ints

FIRST_EXPLORATION, DECAY, LEAST_EXPLORATION = 0.9, 0.98, 0.3
STALENESS_WINDOW = 5


class Pisces(Buffered):
    STATE = ("exploration", "rewards", "stalenesses", "durations_s")
    by_examples = True

    def __init__(
        self,
        policy: SubModelPolicy,
        rounds: RoundSettings,
        server: ServerSettings,
        settings: PiscesSettings,
    ) -> None:
        super().__init__(policy, rounds, server)
        self._settings, self.exploration = settings, FIRST_EXPLORATION
        self.rewards: dict[int, float] = {}
        self.stalenesses: dict[int, list[int]] = {}
        """The last few of each device that has been tried."""
        self.durations_s: dict[int, float] = {}

    def scores(self, devices: Ints) -> Floats:
        rewards = np.array([self.rewards[device] for device in devices.tolist()])
        staleness = np.array([_mean(self.stalenesses[device]) for device in devices.tolist()])
        return np.asarray(rewards / (1 + staleness) ** self._settings.staleness_penalty)

    def choose(self, free: Ints, count: int, rng: np.random.Generator) -> Ints:
        known = np.isin(free, list(self.rewards))
        tried, untried = free[known], free[~known]
        explored = max(rng.binomial(count, self.exploration), count - len(tried))
        new = uniform_sample(untried, explored, rng)
        if count and len(free):
            self.exploration = max(self.exploration * DECAY, LEAST_EXPLORATION)
        best = np.lexsort((rng.random(len(tried)), -self.scores(tried)))[: count - len(new)]
        return np.sort(np.append(new, tried[best]))

    def interval_s(self) -> float:
        """Return the least time between steps, which keeps staleness within its bound."""
        known = self.durations_s
        usual_s = _mean(list(known.values())) if self.in_flight.keys() - known.keys() else 0.0
        longest_s = max((known.get(device, usual_s) for device in self.in_flight), default=0.0)
        return longest_s / (self._settings.staleness_bound * self.rounds.cohort_size)

    def due_s(self) -> float:
        if not (self.unread or self.state.arrivals_s):
            return math.inf
        due_s = self.state.started_s + self.interval_s()
        # Replies are read only when the step is due, so that they train together.
        return due_s if due_s > self.fleet.now_s() or self.read() else math.inf

    def step_size(self, mean: Mean) -> float:
        finished, unused = self.state.finished, self.state.screened_out
        return mean.weight / sum(r.num_examples for d, r in finished.items() if d not in unused)

    def learn(self) -> None:
        """A device that stayed silent was stale for as long as it was awaited."""
        for device, reply in self.state.finished.items():
            self.rewards[device] = reward_of(reply, self.policy.batch_size)
            self.durations_s[device] = reply.elapsed_s
        for device, sent in self.ended.items():
            if device not in self.rewards:
                self.rewards[device] = _mean(list(self.rewards.values()))
            recent = [*self.stalenesses.get(device, ()), self.server_round - sent.server_round]
            self.stalenesses[device] = recent[-STALENESS_WINDOW:]


def _mean(values: list[float] | list[int]) -> float:
    return sum(values) / max(len(values), 1)
