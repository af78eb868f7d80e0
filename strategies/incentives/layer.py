"""The incentive layer: screens each exchange's updates, and pays once a round."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Collector, Updates
from strategies.channels.channel import Channel
from strategies.incentives import payment
from strategies.incentives.quality import Judge
from strategies.planning.plan import Payment, RoundState
from strategies.rounds.part import Part
from twins.base.arrays import Arrays, Floats


class _Claim(NamedTuple):
    marks: Floats
    accepted: bool
    gain: float
    reported: float
    elapsed_s: float


class Incentives(Part):
    STATE = ("reputation", "rounds", "strikes")

    def __init__(self, judge: Judge, channel: Channel) -> None:
        self._judge, self._settings, self._channel = judge, judge.settings, channel
        self.reputation: dict[int, float] = {}
        self.rounds: dict[int, int] = {}
        self.strikes: dict[int, int] = {}
        """Rounds in a row in which none of the device's updates was used."""
        self._claims: defaultdict[int, list[_Claim]] = defaultdict(list)

    def barred(self) -> set[int]:
        limit = self._settings.expel_after
        return {device for device, strikes in self.strikes.items() if 0 < limit <= strikes}

    def aggregator(self, inner: Aggregator, model: Arrays, state: RoundState) -> Aggregator:
        return Collector(
            lambda updates: inner.result_of(self.screen(model, updates, state).values())
        )

    def after(self, server_round: int, state: RoundState) -> None:
        state.payments = self.settle()
        state.expelled = self.barred() - self._channel.barred
        self._channel.announce({each.device: each.payment for each in state.payments})

    def screen(
        self, current: Arrays, updates: dict[int, Updates], state: RoundState
    ) -> dict[int, Updates]:
        """Return the updates that pass. Note the others in `state`, and all of them for payment."""
        marks = self._judge.examine(current, updates)
        # An edge may have a single device, so compare with all that the round has seen so far.
        seen = {device: claims[-1].marks for device, claims in self._claims.items()} | marks
        passes = dict(zip(seen, self._judge.passes(np.array(list(seen.values()))), strict=True))
        kept, gains = {d: update for d, update in updates.items() if passes[d]}, {}
        if self._settings.scheme == "marginal":
            gains = dict(zip(kept, self._judge.marginal_gains(current, kept), strict=True))
        for device in updates:
            reply = state.finished[device]
            costs = reply.report.cost or 0.0, reply.elapsed_s
            claim = _Claim(marks[device], passes[device], gains.get(device, 0.0), *costs)
            self._claims[device].append(claim)
        state.screened_out = updates.keys() - kept.keys()
        return kept

    def settle(self) -> list[Payment]:
        """Pay for the updates screened since the last call."""
        claims, self._claims, settings = self._claims, defaultdict(list), self._settings
        if not (devices := sorted(claims)):
            return []
        own = [claims[device] for device in devices]
        quality = self._judge.quality(np.array([np.mean([c.marks for c in cs], 0) for cs in own]))
        accepted, gain, reported, audited = np.array(
            [np.sum([c[1:] for c in cs], 0) for cs in own]
        ).T
        if settings.audit == "quality":
            audited = payment.cost_by_quality(reported, quality * list(map(len, own)))
        for device, count in zip(devices, accepted, strict=True):
            self.strikes[device] = 0 if count else self.strikes.get(device, 0) + 1
        candour = payment.candour(reported, audited, settings.tolerance)
        rounds = np.array([self.rounds.get(device, 0) for device in devices])
        before = np.array([self.reputation.get(device, 1.0) for device in devices])
        reputation = payment.smoothed(before, rounds, candour, settings.smoothing)
        self.reputation.update(zip(devices, reputation.tolist(), strict=True))
        self.rounds.update(zip(devices, (rounds + 1).tolist(), strict=True))
        flagged = reputation < payment.FLAGGED_BELOW

        if settings.scheme == "ebflim":
            honest = (candour == 1) & ~flagged
            paid = payment.ebflim(quality * accepted, reputation, honest, settings.budget)
        else:  # Where no update helped at the margin, `marginal` pays as `equal` does.
            paid = payment.shares(gain.clip(0) if gain.max() > 0 else accepted, settings.budget)
        paid = payment.rounded_down(paid, settings.budget)
        columns = quality, reported, audited, reputation, paid, flagged, accepted > 0
        return [Payment(*row) for row in zip(devices, *(c.tolist() for c in columns), strict=True)]
