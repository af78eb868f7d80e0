"""Trains a new model narrow, where rounds are short, and widens it as learning slows."""

import numpy as np

from strategies.channels.channel import FleetView
from strategies.planning.plan import RoundState
from strategies.rounds.part import Horizon, Part
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask, input_gain
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Arrays

FEWEST_UNITS = 4
"""A layer with fewer awake may never start to learn."""
FEWEST_ROUNDS = 40
STALLED = 0.85
"""Learning has slowed once doubling the rounds leaves this share of the loss."""
STAGE_SHARE = 0.6
"""A width is kept until it has had this share of all the time so far."""
MUTED = 0.1  # Not zero, so that no unit can be left without a gradient.
PACED_FROM, WHOLE_FROM = 1 / 3, 2 / 3
"""Between these shares of a run's rounds, the model widens whether or not learning has slowed."""


def why_no_growth(layout: ModelLayout) -> str | None:
    """Growth needs a narrow core that can stand for the model."""
    if layout.starts_silent:
        return None if len(layout.group_sizes) > 1 else "only one of its layers has adapters"
    reasons = {
        "none of its layers can shrink": not layout.group_sizes,
        "it has frozen layers": any(t.uses and not t.trainable for t in layout.tensors.values()),
        "a norm makes its output depend on the dormant units": not layout.separable,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Growth(Part):
    """`width` is the share of each layer's units that are awake. No device trains the others."""

    STATE = ("width", "losses", "spent_s", "widened_s", "partly_trained", "was_whole")

    def __init__(self, policy: SubModelPolicy) -> None:
        self._policy, self._first_width = policy, policy.awake
        self.losses: list[float] = []
        """The median that devices reported, in each round that delivered."""
        self.spent_s = self.widened_s = self._progress = 0.0
        self.was_whole = False
        """Some device has trained the whole model."""
        self.partly_trained = True
        """In the last round, devices were sent sub-models and none trained the whole model."""

    @property
    def width(self) -> float:
        return self._policy.awake

    @width.setter
    def width(self, width: float) -> None:
        self._policy.awake = width

    def before(self, server_round: int, model: Arrays, fleet: FleetView, horizon: Horizon) -> None:
        """Widen until every layer has enough units, and in time to train all of the model."""
        while self._is_new and self.width * min(self._policy.layout.group_sizes) < FEWEST_UNITS:
            self.widen()
        progress = self._progress = server_round / horizon.rounds
        left = np.clip((WHOLE_FROM - progress) / (WHOLE_FROM - PACED_FROM), 0, 1)
        while self.width < self._first_width**left:
            self.widen()

    @property
    def owes_whole(self) -> bool:
        """Late in a run, sub-models must not keep leaving the same units out."""
        return self.partly_trained and self._progress >= WHOLE_FROM

    def planned(self, server_round: int, model: Arrays, state: RoundState) -> Arrays:
        state.model_width = self.width
        if self._is_new and (awake := self._policy.core(model).mask):
            return muted(self._policy.layout, model, awake)
        return model

    @property
    def _is_new(self) -> bool:
        """Say whether the core is yet to be made out of weights that were drawn at random."""
        return self.width < 1 and not self.losses and not self._policy.layout.starts_silent

    @property
    def next_width(self) -> float:
        return self._policy.layout.widened(self.width)

    def widen(self) -> None:
        self.width, self.widened_s = self.next_width, self.spent_s

    def after(self, server_round: int, state: RoundState) -> None:
        if not len(state.plan.devices):
            return
        pruned = {device for device, cost in state.costs.items() if cost.pruning_ratio}
        self.partly_trained = bool(pruned) and state.finished.keys() <= pruned
        self.was_whole |= self.width == 1 and not state.finished.keys() <= pruned
        if self.width == 1 or not state.finished:
            return
        self.spent_s += state.waited_s
        self.losses.append(float(np.median([r.report.loss or 0 for r in state.finished.values()])))
        rounds = len(self.losses)
        if rounds >= FEWEST_ROUNDS and self.spent_s - self.widened_s >= STAGE_SHARE * self.spent_s:
            _, earlier, later = np.split(self.losses, [rounds // 4, rounds // 2])
            if later.mean() >= STALLED * earlier.mean():
                self.widen()


def muted(layout: ModelLayout, arrays: Arrays, awake: Mask) -> Arrays:
    """Make the whole model compute nearly what its awake part does, and give that part the size
    of starting weights that so narrow a model would have had."""
    changed = dict(arrays)
    for name, tensor in layout.tensors.items():
        if tensor.uses and 1 in tensor.units:
            gain = input_gain(tensor.shape, awake.shapes[name], 0.5)
            factors = np.where(awake.kept[name][1], gain, MUTED).astype(tensor.dtype)
            changed[name] = arrays[name] * factors.reshape(-1, *[1] * (len(tensor.shape) - 2))
    return layout.retied(changed)
