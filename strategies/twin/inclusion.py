"""The part of a round that sees to it that no device's data is left out."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from strategies.aggregation.aggregator import Aggregator
from strategies.channels.channel import Channel, FleetView
from strategies.planning.estimator import Estimator
from strategies.planning.patience import SLACK
from strategies.planning.plan import RoundPlan, RoundState
from strategies.rounds.part import Horizon, Part
from strategies.twin.neglect import Neglect
from strategies.twin.scouting import Scouting
from strategies.twin.seats import Reserved, Seats, outlying_loss
from twins.base.arrays import Arrays, Floats, Ints
from twins.work import TRAINING_PASSES

USUAL_QUANTILE = 0.75
RECENT_LOSSES = 8
UNKNOWN = [np.inf, np.inf]


class Inclusion(Part):
    """Scouting asks every device for a score. Where a few devices hold what the model lacks, they
    get seats; where the slow do as a group, `neglect` rises.

    A fleet that cannot be sent orders, as under Flower's older `Server`, has no scouts.
    """

    STATE = ("scouting", "seats", "recent", "usual")

    def __init__(self, estimator: Estimator, scouting: Scouting, neglect: Neglect) -> None:
        self._estimator, self._neglect = estimator, neglect
        self.scouting, self.seats = scouting, Seats()
        self.sends_scouts = True
        self.recent: list[float] = []
        """The newest losses that devices without a seat found before they trained."""
        self.usual: dict[int, list[float]] = {}
        """For each open question, their mean and upper quartile in the round when it was asked."""

    def before(self, server_round: int, model: Arrays, fleet: FleetView, horizon: Horizon) -> None:
        """Wait for the answers that are due, and find the free devices that have a seat."""
        self._channel = fleet if isinstance(fleet, Channel) else None
        self._fleet_size = len(self._channel.roster()) if self._channel else 0
        self._horizon, self._heard = horizon, set[int]()
        if self._channel:
            holders = self.seats.holders(server_round, horizon)
            self.scouting.wait(server_round, self._channel, horizon, holders)
            self._listen(server_round - 1, self._channel)
        self.seated = self.seats.holders(server_round, horizon)
        if len(self.seated):
            self.seated = np.intersect1d(self.seated, fleet.available(), assume_unique=True)

    def planned(self, server_round: int, model: Arrays, state: RoundState) -> Arrays:
        """Weigh the seated and allow them time, and ask the scouts."""
        plan, channel, self._shares, self._scouts = state.plan, self._channel, {}, []
        if len(seated := plan.devices[np.isin(plan.devices, self.seated)]):
            self._shares = dict(zip(seated.tolist(), self._weights(seated), strict=True))
            state.plan = replace(plan, patience_s=self._patience_s(plan))
        if channel and self.sends_scouts and len(plan.devices):
            # A real node that is still at old work is asked too, and answers when it has done.
            there, awake = (
                channel.connected(),
                partial(self._estimator.policy.core, model, server_round),
            )
            others = there[~np.isin(there, [*plan.devices, *channel.lasting()])]
            self._scouts = self.scouting.ask(server_round, channel, others, awake).tolist()
        return model

    def aggregator(self, inner: Aggregator, model: Arrays, state: RoundState) -> Aggregator:
        return Reserved(self._shares, inner) if self._shares else inner

    def after(self, server_round: int, state: RoundState) -> None:
        used = sorted(state.finished.keys() - state.screened_out)
        reported = ((device, state.finished[device].report.first_loss) for device in used)
        losses = {device: loss for device, loss in reported if loss is not None}
        seated = set(np.intersect1d(self.seated, state.plan.devices).tolist())
        others = [loss for device, loss in losses.items() if device not in seated]
        recent = self.recent = [*self.recent, *others][-max(RECENT_LOSSES, len(others)) :]
        usual = UNKNOWN
        if recent:
            usual = [float(np.mean(recent)), float(np.quantile(recent, USUAL_QUANTILE))]
        for device, loss in losses.items():  # One batch is too few for a finer bar.
            self.seats.note_loss(server_round, device, loss, outlying_loss(usual[1], 1e-9))
        for device in seated.difference(used):
            # One that merely left keeps its seat for when it is back.
            if not self._channel or device in self._channel.connected():
                self.seats.note_absence(device)
                self.scouting.follow_up(device, urgent=False)
        if self._channel:
            self.usual.update(dict.fromkeys(self._scouts, usual))
            self._listen(server_round, self._channel)
        state.scored = self._heard
        self.seats.tally.end_round()
        self._neglect.end_round()

    def hear_losses(self, server_round: int, losses: Mapping[int, float]) -> None:
        """Take in the losses of one model on many devices, in place of scouts' scores."""
        usual = float(np.quantile(list(losses.values()), 0.5, method="lower")) if losses else 0.0
        for (device, loss), share in zip(
            losses.items(), self._shares_of_data(list(losses)), strict=True
        ):
            self.seats.note_loss(server_round, device, loss, outlying_loss(usual, share))

    def _weights(self, seated: Ints) -> Floats:
        """A device that is in every round counts by its part of the fleet's data, not of the
        cohort's, unless its seat is worth more."""
        return np.maximum(self._shares_of_data(seated.tolist()), self.seats.weights(seated))

    def _shares_of_data(self, devices: list[int]) -> Floats:
        twins, asked = self._estimator.twins, np.array(devices, np.int64)
        twins.make_room(asked)
        known = (samples := twins.table["samples"])[samples > 0]
        examples = known.mean() * max(self._fleet_size, len(known)) if len(known) else np.inf
        return np.asarray(self._estimator.samples(asked) / examples).clip(1e-9)

    def _patience_s(self, plan: RoundPlan) -> Floats | None:
        """A twin does not know the speed of a device that has only scored, but that bounds it."""
        if plan.patience_s is None or plan.steps is None:
            return plan.patience_s
        self.scouting.make_room(int(plan.devices.max()))
        scorings = np.maximum(1, TRAINING_PASSES * plan.steps / self.scouting.batches)
        longest_s = SLACK * self.scouting.took_s[plan.devices] * scorings
        return np.asarray(np.maximum(plan.patience_s, longest_s * (plan.patience_s > 0)))

    def _listen(self, server_round: int, channel: Channel) -> None:
        answers, pairs = self.scouting.take(channel, self._horizon), []
        for answer in answers:
            self.seats.tally.count(answer)
        shares = self._shares_of_data([answer.device for answer in answers])
        for answer, share in zip(answers, shares, strict=True):
            mean, high = self.usual.get(answer.device, UNKNOWN)
            pairs.append((answer.score.loss, mean))
            self.seats.hear(server_round, answer, outlying_loss(high, share))
            if self.seats.in_doubt(answer):
                self.scouting.follow_up(answer.device, urgent=True)
        self._neglect.hear(pairs)
        self.usual = {d: each for d, each in self.usual.items() if d in self.scouting.sent_s}
        self._heard.update(answer.device for answer in answers)
