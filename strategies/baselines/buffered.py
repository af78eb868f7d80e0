"""What FedBuff and Pisces share: devices train all the time, and their changes fade with age."""

import math
from abc import abstractmethod
from functools import partial

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Changed, Updates
from strategies.channels.channel import Channel
from strategies.channels.waiting import Waiting, idle
from strategies.rounds.stale import Stale
from twins.base.arrays import Ints
from twins.base.streams import stream


class Buffered(Stale):
    """`cohort-size` devices are at work. One that is silent for `deadline-s` is given up."""

    @abstractmethod
    def choose(self, free: Ints, count: int, rng: np.random.Generator) -> Ints:
        """Return up to `count` of the free devices, in ascending order."""

    @abstractmethod
    def due_s(self) -> float:
        """Return when the model is to step if no other reply comes, which may be never."""

    def weighing(self, mean: Aggregator, staleness: dict[int, int]) -> Aggregator:
        return Changed(partial(_damped, staleness), mean)

    def fill(self, channel: Channel) -> Waiting[None]:
        rng = stream(self.rounds.seed, "selection", self.server_round)
        while self.due_s() > channel.now_s():
            self._top_up(channel, rng)
            if not (
                expiry_s := {d: sent.sent_s + sent.ttl_s for d, sent in self.in_flight.items()}
            ):
                break
            if not (yield from self.replies(min(self.due_s(), *expiry_s.values()))):
                self.give_up([d for d, time_s in expiry_s.items() if time_s <= channel.now_s()])
        if not self.ended:
            yield from idle(channel, self.rounds.wait_s)

    def _top_up(self, channel: Channel, rng: np.random.Generator) -> None:
        """Bring the number at work back up, with devices that are not in this buffer yet."""
        taken, concurrency = [*self.ended, *self.in_flight], self.rounds.cohort_size
        free = np.setdiff1d(channel.available(), taken, assume_unique=True)
        # Places that too small a fleet cannot fill get none of the band.
        places = min(concurrency, len(free) + len(taken)) - len(self.in_flight)
        left = 1 - math.fsum(sent.share or 0 for sent in self.in_flight.values())
        if places > 0 and left > 1e-9:
            share = 1 / (places + len(self.in_flight))
            # After devices have joined, those at work hold more than their part for a while.
            count = min(places, int(left / share + 1e-6))
            self.invite(self.choose(free, count, rng), self.rounds.wait_s, share)


def _damped(staleness: dict[int, int], block: Updates) -> Updates:
    rounds = np.array([staleness[device] for device in block.devices.tolist()], float)
    return block.weighing(block.weights * (1 + rounds) ** -0.5)
