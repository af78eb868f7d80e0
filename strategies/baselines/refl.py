"""REFL (Abdelmoniem et al., 2023): prefer devices about to leave, and use late updates too."""

import math
from collections.abc import Sequence

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.baselines.settings import ReflSettings
from strategies.channels.channel import Channel
from strategies.rounds.stale import Delta, StaleStrategy
from strategies.settings import RoundSettings
from strategies.submodels.layout import ModelLayout
from twins.base.arrays import Floats, Ints
from twins.base.streams import stream
from twins.radio import Uplink

BARRED_ROUNDS = 5
BOOST = 0.35


class Refl(StaleStrategy):
    STATE = ("history",)

    def __init__(
        self,
        layout: ModelLayout,
        rounds: RoundSettings,
        optimiser: ServerOptimiser,
        settings: ReflSettings,
        uplink: Uplink,
    ) -> None:
        super().__init__(layout, rounds, optimiser)
        self._settings, self._uplink = settings, uplink
        self.history = np.zeros((0, 4))
        """For each device: rounds seen online, departures seen, online last round, barred until."""

    def weights(self, deltas: Sequence[Delta]) -> Floats:
        """Damp a late update by its staleness, and boost it by how far it moves the fresh mean."""
        staleness = np.array([delta.staleness for delta in deltas])
        fresh, boost = staleness == 0, np.zeros(len(deltas))
        if fresh.any() and not fresh.all():
            names = [name for name, tensor in self.layout.tensors.items() if tensor.trainable]
            flat = np.array([np.concatenate([d.change[n].ravel() for n in names]) for d in deltas])
            # |f - (d + n f) / (n + 1)|^2 / |f|^2, less the factors that V / Vmax cancels.
            deviation = np.square(flat - flat[fresh].mean(0)).sum(1, dtype=float)
            boost = 1 - np.exp(-deviation / max(deviation[~fresh].max(), 1e-300))
        weights = np.where(fresh, 1.0, (1 - BOOST) / (staleness + 1) + BOOST * boost)
        return np.asarray(weights / weights.sum())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        channel = self.channel(grid)
        self.open_round(server_round, arrays, config, channel)
        places, band = self.rounds.places(self._settings.factor), 1.0
        if self._uplink.shared:
            # Late work keeps its share. A full cohort on what is left would all be late in turn.
            band -= math.fsum(dispatch.share or 0 for dispatch in self.in_flight.values())
            places = max(0, int(places * band + 1e-6))
        devices = self.select(server_round, channel.available(), places).tolist()
        ttl_s = self.rounds.wait_s * (self._settings.max_staleness + 1)
        share = band / len(devices) if devices and self._uplink.shared else None
        return [self.invite(device, ttl_s, share) for device in devices]

    def select(self, server_round: int, available: Ints, count: int) -> Ints:
        """Take the devices likeliest to stay for this round and leave in the next."""
        missing = max(0, int(available.max(initial=-1)) + 1 - len(self.history))
        self.history = np.pad(self.history, ((0, missing), (0, 0)))
        seen, departures, was_online, barred_until = self.history.T
        online = np.isin(np.arange(len(seen)), [*available, *self.in_flight])
        departures += was_online * ~online
        seen += online
        was_online[:] = online

        idle = np.setdiff1d(available, list(self.in_flight), assume_unique=True)
        leaving = departures[idle] / seen[idle]
        ties = stream(self.rounds.seed, "selection", server_round).random(len(idle))
        # Barred devices fill only the places that would stay empty, the longest barred first.
        bar = np.maximum(barred_until[idle], server_round - 1)
        devices = np.sort(idle[np.lexsort((ties, -leaving * (1 - leaving), bar))[:count]])
        barred_until[devices] = server_round + BARRED_ROUNDS
        return devices

    def exchange(
        self, channel: Channel, messages: list[Message], timeout_s: float
    ) -> list[Message]:
        channel.push(messages)
        wait_s = min(self.rounds.wait_s, timeout_s)
        until_s = channel.now_s() + wait_s
        fresh = {d for d, sent in self.in_flight.items() if sent.server_round == self.server_round}
        awaited = fresh or set(self.in_flight)
        if not awaited:
            self.idle(channel, wait_s)
        wanted = math.ceil(round(self._settings.target_ratio * len(awaited), 6))
        while awaited & self.in_flight.keys() and len(awaited & self.arrived()) < wanted:
            if (reply := channel.next_reply(until_s)) is None:
                break
            self.receive(reply)
        oldest = self.server_round - self._settings.max_staleness
        self.give_up([d for d, sent in self.in_flight.items() if sent.server_round <= oldest])
        return self.ended_work(wait_s)
