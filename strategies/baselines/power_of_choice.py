"""Power-of-Choice (Cho, Wang and Joshi, 2020): of some candidates, those with the highest loss."""

import math

import numpy as np

from strategies.baselines.settings import PowerOfChoiceSettings
from strategies.channels.channel import Channel, FleetView
from strategies.channels.scoring import ask, questions, scores_in
from strategies.planning.plan import Planner, RoundPlan, RoundState
from strategies.planning.sampling import MOST_POLLED, DataSizes, uniform_sample, weighted_sample
from strategies.settings import RoundSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Arrays, Ints
from twins.base.streams import stream


class PowerOfChoicePlanner(Planner):
    STATE = ("sizes", "reported")

    def __init__(
        self, policy: SubModelPolicy, rounds: RoundSettings, settings: PowerOfChoiceSettings
    ) -> None:
        self._policy, self._rounds, self._settings = policy, rounds, settings
        self.sizes = DataSizes()
        self.reported: dict[int, float] = {}

    def see_model(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        rng = stream(self._rounds.seed, "selection", server_round)
        count = self._rounds.places(self._settings.factor)
        pool = uniform_sample(fleet.available(), max(count, MOST_POLLED), rng)
        candidates = weighted_sample(pool, self.sizes.of(pool, fleet), count, rng)
        if self._settings.losses == "polled" and isinstance(fleet, Channel):
            losses, unknown = self._poll_losses(server_round, candidates, fleet), -math.inf
            candidates = candidates[np.isin(candidates, fleet.available())]  # Time has passed.
        else:
            losses, unknown = self.reported, math.inf
        loss = np.array([losses.get(device, unknown) for device in candidates.tolist()])
        best = candidates[np.argsort(-loss, kind="stable")[: self._rounds.cohort_size]]
        return RoundPlan(np.sort(best), self._rounds.wait_s, equal_weights=True)

    def learn(self, server_round: int, state: RoundState) -> None:
        losses = {device: reply.report.loss or 0.0 for device, reply in state.finished.items()}
        if known := losses or self.reported:
            # Left with its old loss, a device that never finishes would win every draw.
            usual = sum(known.values()) / len(known)
            self.reported.update({d: losses.get(d, usual) for d in state.plan.devices.tolist()})

    def _poll_losses(self, number: int, candidates: Ints, channel: Channel) -> dict[int, float]:
        """Send the model out for one forward pass."""
        wait_s = self._rounds.wait_s * self._settings.poll_share
        scores = scores_in(
            ask(channel, questions(candidates, self._policy.core(self._arrays, number), wait_s))
        )
        return {device: score.loss for device, score in scores.items()}
