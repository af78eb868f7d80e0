"""Trains a new model narrow, where rounds are short, and widens it as learning slows."""

import numpy as np
from flwr.app import ArrayRecord

from strategies.planning.plan import RoundState
from strategies.protocol.wire import from_record, to_record
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask, input_gain
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Arrays

WIDTHS = (0.09, 0.125, 0.18, 0.25, 0.35, 0.5, 0.7)
"""Each widening about doubles the weights of a hidden layer."""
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


class Growth:
    """`width` is the share of each layer's units that are awake. No device trains the others."""

    STATE = ("width", "losses", "spent_s", "widened_s", "partly_trained")

    def __init__(self, width: float) -> None:
        self.width = self._first_width = width
        self.new_weights: Arrays | None = None
        """If given, any other starting weights are somebody's own, and stay whole."""
        self.losses: list[float] = []
        """The median that devices reported, in each round that delivered."""
        self.spent_s = self.widened_s = self._progress = 0.0
        self.partly_trained = False
        """In the last round, devices were sent sub-models and none trained the whole model."""

    def inspect(self, policy: SubModelPolicy, model: ArrayRecord) -> None:
        """Settle the first width. A model that has been trained before needs all its units."""
        while self._is_new and self.width * min(policy.layout.group_sizes) < FEWEST_UNITS:
            self.widen()
        if self._is_new and (new := self.new_weights):
            given = from_record(model)
            if not all(np.array_equal(given.get(name, ()), new[name]) for name in new):
                self.width = 1.0

    def keep_up(self, progress: float) -> None:
        """Widen in time to train all of the model. `progress` is the share of the rounds begun."""
        self._progress = progress
        left = np.clip((WHOLE_FROM - progress) / (WHOLE_FROM - PACED_FROM), 0, 1)
        while self.width < self._first_width**left:
            self.widen()

    @property
    def owes_whole(self) -> bool:
        """Late in a run, sub-models must not keep leaving the same units out."""
        return self.partly_trained and self._progress >= WHOLE_FROM

    def prepared(self, policy: SubModelPolicy, model: ArrayRecord) -> ArrayRecord:
        if self._is_new and (awake := policy.core(model, self.width).mask):
            return to_record(muted(policy.layout, from_record(model), awake))
        return model

    @property
    def _is_new(self) -> bool:
        return self.width < 1 and not self.losses

    @property
    def next_width(self) -> float:
        return next((rung for rung in WIDTHS if rung > self.width), 1.0)

    def widen(self) -> None:
        self.width, self.widened_s = self.next_width, self.spent_s

    def learn(self, state: RoundState) -> None:
        pruned = {device for device, cost in state.costs.items() if cost.pruning_ratio}
        self.partly_trained = bool(pruned) and state.finished.keys() <= pruned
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
