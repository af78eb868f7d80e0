"""REFL (Abdelmoniem et al., 2023): prefer devices about to leave, and use late updates too."""

import math
from functools import partial

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Collector, Mean, Updates
from strategies.aggregation.mean import merged_into
from strategies.baselines.settings import ReflSettings
from strategies.channels.channel import Channel
from strategies.channels.waiting import Waiting, idle
from strategies.rounds.stale import Stale
from strategies.settings import RoundSettings, ServerSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Floats, Ints
from twins.base.streams import stream
from twins.radio import Uplink

BARRED_ROUNDS = 5
BOOST = 0.35


def stale_weights(models: Floats, staleness: Ints) -> Floats:
    """Damp a late update by its staleness, and boost it by how far it moves the fresh mean."""
    fresh, boost = staleness == 0, np.zeros(len(staleness))
    if fresh.any() and not fresh.all():
        # |f - (d + n f) / (n + 1)|^2 / |f|^2, less the factors that V / Vmax cancels.
        deviation = np.square(models - models[fresh].mean(0)).sum(1, dtype=float)
        boost = 1 - np.exp(-deviation / max(deviation[~fresh].max(), 1e-300))
    return np.where(fresh, 1.0, (1 - BOOST) / (staleness + 1) + BOOST * boost)


class Refl(Stale):
    STATE = ("history",)

    def __init__(
        self,
        policy: SubModelPolicy,
        rounds: RoundSettings,
        server: ServerSettings,
        settings: ReflSettings,
        uplink: Uplink,
    ) -> None:
        super().__init__(policy, rounds, server)
        self._settings, self._uplink = settings, uplink
        self.history = np.zeros((0, 4))
        """For each device: rounds seen online, departures seen, online last round, barred until."""

    def weighing(self, mean: Aggregator, staleness: dict[int, int]) -> Aggregator:
        return Collector(partial(self._weighed, mean, staleness))

    def _weighed(
        self, mean: Aggregator, staleness: dict[int, int], updates: dict[int, Updates]
    ) -> Mean | None:
        whole = (
            merged_into(self.model, own) if own.mask else own.first for own in updates.values()
        )
        flat = [
            np.concatenate([own[name].ravel() for name in self.layout.weights]) for own in whole
        ]
        weights = stale_weights(np.array(flat), np.array([staleness[device] for device in updates]))
        return mean.result_of(map(Updates.weighing, updates.values(), weights))

    def _invite_cohort(self, channel: Channel) -> None:
        places, band = self.rounds.places(self._settings.factor), 1.0
        if self._uplink.shared:
            # Late work keeps its share. A full cohort on what is left would all be late in turn.
            band -= math.fsum(dispatch.share or 0 for dispatch in self.in_flight.values())
            places = max(0, int(places * band + 1e-6))
        devices = self.select(self.server_round, channel.available(), places)
        ttl_s = self.rounds.wait_s * (self._settings.max_staleness + 1)
        self.invite(
            devices, ttl_s, band / len(devices) if len(devices) and self._uplink.shared else None
        )

    def select(self, server_round: int, available: Ints, count: int) -> Ints:
        """Take the devices likeliest to stay for this round and leave in the next."""
        missing = max(0, int(available.max(initial=-1)) + 1 - len(self.history))
        self.history = np.pad(self.history, ((0, missing), (0, 0)))
        seen, departures, was_online, barred_until = self.history.T
        online = np.isin(np.arange(len(seen)), [*available, *self.in_flight])
        departures += was_online * ~online
        seen += online
        was_online[:] = online

        free = np.setdiff1d(available, list(self.in_flight), assume_unique=True)
        leaving = departures[free] / seen[free]
        ties = stream(self.rounds.seed, "selection", server_round).random(len(free))
        # Barred devices fill only the places that would stay empty, the longest barred first.
        bar = np.maximum(barred_until[free], server_round - 1)
        devices = np.sort(free[np.lexsort((ties, -leaving * (1 - leaving), bar))[:count]])
        barred_until[devices] = server_round + BARRED_ROUNDS
        return devices

    def fill(self, channel: Channel) -> Waiting[None]:
        self._invite_cohort(channel)
        until_s = channel.now_s() + self.rounds.wait_s
        fresh = {d for d, sent in self.in_flight.items() if sent.server_round == self.server_round}
        if not (awaited := fresh or set(self.in_flight)):
            yield from idle(channel, self.rounds.wait_s)
        target = math.ceil(round(self._settings.target_ratio * len(awaited), 6))
        while wanted := min(
            len(awaited & self.in_flight.keys()), target - len(awaited & self.read())
        ):
            if not (yield from self.replies(until_s, wanted)):
                break
        oldest = self.server_round - self._settings.max_staleness
        self.give_up([d for d, sent in self.in_flight.items() if sent.server_round <= oldest])
