"""FedBuff (Nguyen et al., 2022): devices train all the time, and a full buffer ends a "round"."""

import math

import numpy as np

from strategies.aggregation.aggregator import Mean
from strategies.baselines.buffered import Buffered
from strategies.baselines.settings import FedBuffSettings
from strategies.planning.sampling import uniform_sample
from strategies.settings import RoundSettings, ServerSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Ints


class FedBuff(Buffered):
    def __init__(
        self,
        policy: SubModelPolicy,
        rounds: RoundSettings,
        server: ServerSettings,
        settings: FedBuffSettings,
    ) -> None:
        super().__init__(policy, rounds, server)
        self._settings = settings

    def choose(self, free: Ints, count: int, rng: np.random.Generator) -> Ints:
        return uniform_sample(free, count, rng)

    def due_s(self) -> float:
        # Replies are read only when they might fill the buffer, so that they train together.
        size = self._settings.buffer
        full = len(self.state.arrivals_s) + len(self.unread) >= size and len(self.read()) >= size
        return -math.inf if full else math.inf

    def step_size(self, mean: Mean) -> float:
        # The buffer is short only when the fleet is too small or too slow to fill it.
        return mean.weight / mean.count
