"""FedBuff (Nguyen et al., 2022): devices train all the time, and a full buffer ends a "round"."""

from collections.abc import Sequence

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.baselines.settings import FedBuffSettings
from strategies.channels.channel import Channel
from strategies.planning.sampling import uniform_sample
from strategies.rounds.stale import Delta, StaleStrategy
from strategies.settings import RoundSettings
from strategies.submodels.layout import ModelLayout
from twins.base.arrays import Floats
from twins.base.streams import stream


class FedBuff(StaleStrategy):
    def __init__(
        self,
        layout: ModelLayout,
        rounds: RoundSettings,
        optimiser: ServerOptimiser,
        settings: FedBuffSettings,
    ) -> None:
        super().__init__(layout, rounds, optimiser)
        self._settings = settings

    def weights(self, deltas: Sequence[Delta]) -> Floats:
        # The buffer is short only when the fleet is too small or too slow to fill it.
        return np.array([(1 + delta.staleness) ** -0.5 for delta in deltas]) / len(deltas)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        channel = self.channel(grid)
        self.open_round(server_round, arrays, config, channel)
        self._rng = stream(self.rounds.seed, "selection", server_round)
        return self._refill(channel)

    def _refill(self, channel: Channel) -> list[Message]:
        """Bring the number at work back up, with devices that are not in this buffer yet."""
        concurrency = self.rounds.cohort_size
        idle = np.setdiff1d(channel.available(), [*self.ended, *self.in_flight], assume_unique=True)
        devices = uniform_sample(idle, concurrency - len(self.in_flight), self._rng)
        return [self.invite(d, self.rounds.wait_s, 1 / concurrency) for d in devices.tolist()]

    def exchange(
        self, channel: Channel, messages: list[Message], timeout_s: float
    ) -> list[Message]:
        channel.push(messages)
        if not self.in_flight:
            self.idle(channel, self.rounds.wait_s)
        while self.in_flight:
            expiry_s = {d: sent.sent_s + sent.ttl_s for d, sent in self.in_flight.items()}
            if reply := channel.next_reply(min(expiry_s.values())):
                self.receive(reply)
            else:
                self.give_up([d for d, time_s in expiry_s.items() if time_s <= channel.now_s()])
            if len(self.arrived()) >= self._settings.buffer:
                break
            channel.push(self._refill(channel))
        return self.ended_work(self.rounds.wait_s)
