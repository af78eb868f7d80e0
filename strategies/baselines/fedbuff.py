"""FedBuff (Nguyen et al., 2022): devices train all the time, and a full buffer ends a "round"."""

from functools import partial

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Changed, Mean, Updates
from strategies.baselines.settings import FedBuffSettings
from strategies.channels.channel import Channel
from strategies.channels.waiting import Waiting, idle
from strategies.planning.sampling import uniform_sample
from strategies.rounds.stale import Stale
from strategies.settings import RoundSettings, ServerSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.streams import stream


class FedBuff(Stale):
    def __init__(
        self,
        policy: SubModelPolicy,
        rounds: RoundSettings,
        server: ServerSettings,
        settings: FedBuffSettings,
    ) -> None:
        super().__init__(policy, rounds, server)
        self._settings = settings

    def weighing(self, mean: Aggregator, staleness: dict[int, int]) -> Aggregator:
        return Changed(partial(_damped, staleness), mean)

    def step_size(self, mean: Mean) -> float:
        # The buffer is short only when the fleet is too small or too slow to fill it.
        return mean.weight / mean.count

    def fill(self, channel: Channel) -> Waiting[None]:
        rng, concurrency = (
            stream(self.rounds.seed, "selection", self.server_round),
            self.rounds.cohort_size,
        )
        size, arrived = self._settings.buffer, self.state.arrivals_s
        # Replies are read only when they might fill the buffer, so that they train together.
        while len(arrived) + len(self.unread) < size or len(self.read()) < size:
            # Bring the number at work back up, with devices that are not in this buffer yet.
            taken = [*self.ended, *self.in_flight]
            free = np.setdiff1d(channel.available(), taken, assume_unique=True)
            devices = uniform_sample(free, concurrency - len(self.in_flight), rng)
            self.invite(devices, self.rounds.wait_s, 1 / concurrency)
            if not (
                expiry_s := {d: sent.sent_s + sent.ttl_s for d, sent in self.in_flight.items()}
            ):
                break
            if not (yield from self.replies(min(expiry_s.values()))):
                self.give_up([d for d, time_s in expiry_s.items() if time_s <= channel.now_s()])
        if not self.ended:
            yield from idle(channel, self.rounds.wait_s)


def _damped(staleness: dict[int, int], block: Updates) -> Updates:
    rounds = np.array([staleness[device] for device in block.devices.tolist()], float)
    return block.weighing(block.weights * (1 + rounds) ** -0.5)
