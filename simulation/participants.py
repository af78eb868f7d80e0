"""How simulated devices behave: what they report, whether they train, and whom they imitate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from simulation.conduct import BEHAVIOURS, ParticipantSettings
from strategies.channels.orders import Orders
from twins.base.arrays import Floats, Ints
from twins.base.streams import stream
from twins.integrator import Execution
from twins.radio import Uplink
from twins.work import Work, transfer_s

HONEST, INFLATING, STALLING, FREE_RIDING, MISLABELLING = range(len(BEHAVIOURS))
LATEST_STALL = 0.97
"""The share of the deadline by which a stalling device takes care to reply."""


class Participants:
    STATE = ("behaviours", "paydays")

    def __init__(
        self,
        count: int,
        settings: ParticipantSettings | None = None,
        seed: int = 0,
        cost_price: float = 0.0,
    ) -> None:
        self._settings, self._seed = settings or ParticipantSettings(), seed
        self._cost_price = cost_price
        ends = np.round(np.cumsum(self._settings.shares) * count)
        places = stream(seed, "behaviour").permutation(count)
        self.behaviours = (np.searchsorted(ends, places, side="right") + 1) % len(BEHAVIOURS)
        self.paydays = 0
        ranks = stream(seed, "abilities").permutation(count)
        self.abilities = ranks[:, None] >= np.round(np.multiply(self._settings.unable, count))
        """[device, ability]."""

    def steps(self, devices: Ints, asked: Ints) -> Ints:
        return np.where(self.behaviours[devices] == FREE_RIDING, 0, asked)

    def replies(
        self, devices: Ints, work: Work, run: Execution, uplink: Uplink, deadline_s: Floats
    ) -> tuple[Floats, Floats]:
        """Return when each reply arrives, and the cost that it reports.

        The report travels with the update, so it has to guess the way back from the way there.
        """
        behaviour, factor = self.behaviours[devices], self._settings.inflation
        with np.errstate(all="ignore"):  # A device that fails reports nothing.
            rate_mbps = uplink.rate_mbps(run.link_mbps, work.share)
            guess_s = run.computed_s + transfer_s(work.upload_bytes, rate_mbps) + run.began_s
            until_s = np.minimum(factor * run.ended_s, LATEST_STALL * deadline_s)
            stall_s = np.where(behaviour == STALLING, np.fmax(until_s - run.ended_s, 0), 0)
        return run.ended_s + stall_s, np.where(
            behaviour == INFLATING, factor, 1
        ) * guess_s + stall_s

    def acting(self, orders: Orders, steps: Ints) -> Orders:
        """Return what to tell the clients, so that they act these devices' parts. The `steps` that
        the clock found take the place of epochs and of the time budget."""
        behaviours = self.behaviours[orders.devices]
        orders = replace(orders, messages=None).within(self.abilities[orders.devices])
        acts: dict[str, Any] = {"local_steps": steps, "local_epochs": None, "time_budget_s": None}
        if behaviours.any():
            acts["added_noise"] = self._settings.noise * (behaviours == FREE_RIDING)
            acts["flipped_labels"] = behaviours == MISLABELLING
        return orders.telling(simulated=True, **(acts if orders.trains else {}))

    def adapt(self, payments: Mapping[int, float], costs_s: Mapping[int, float]) -> None:
        """Each looks at another, and copies it with a chance that grows with its lead in profit.

        On average this is the replicator dynamics.
        """
        self.paydays += 1
        if not self._settings.adaptation or not any(payments.values()):
            return
        devices, paid = np.array(list(payments)), np.array(list(payments.values()))
        profit = paid - self._cost_price * np.array([costs_s[device] for device in payments])
        rng = stream(self._seed, "imitation", self.paydays)
        model = rng.integers(len(devices), size=len(devices))
        chance = self._settings.adaptation * (profit[model] - profit) / paid.mean()
        copies = rng.random(len(devices)) < chance
        self.behaviours[devices[copies]] = self.behaviours[devices[model[copies]]]
