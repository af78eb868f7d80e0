"""Trains a new model narrow, where rounds are short, and widens it as learning slows."""

import numpy as np
from flwr.app import ArrayRecord

from strategies.layout import ModelLayout
from strategies.masks import Mask, input_gain
from strategies.plan import RoundState
from strategies.submodels import SubModelPolicy
from strategies.wire import from_record, to_record
from twins.storage import Arrays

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
FRESH_SPREAD = 2.0


class Growth:
    """`width` is the share of each layer's units that are awake. No device trains the others."""

    STATE = ("width", "losses", "spent_s", "widened_s")

    def __init__(self, width: float) -> None:
        self.width = width
        self.losses: list[float] = []
        """The median that devices reported, in each round that delivered."""
        self.spent_s = self.widened_s = 0.0

    def inspect(self, policy: SubModelPolicy, model: ArrayRecord) -> None:
        """Settle the first width. A model that has been trained before needs all its units."""
        while self._is_new and self.width * min(policy.layout.group_sizes) < FEWEST_UNITS:
            self.widen()
        if self._is_new and not looks_untrained(policy.layout, from_record(model)):
            self.width = 1.0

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
        if self.width == 1 or not state.finished:
            return
        self.spent_s += state.waited_s
        self.losses.append(float(np.median([r.report.loss or 0 for r in state.finished.values()])))
        rounds = len(self.losses)
        if rounds >= FEWEST_ROUNDS and self.spent_s - self.widened_s >= STAGE_SHARE * self.spent_s:
            _, earlier, later = np.split(self.losses, [rounds // 4, rounds // 2])
            if later.mean() >= STALLED * earlier.mean():
                self.widen()


def looks_untrained(layout: ModelLayout, arrays: Arrays) -> bool:
    """Random weights give every unit about the same norm. Training spreads the norms out."""
    spread = units = 0.0
    for name, tensor in layout.tensors.items():
        if tensor.uses and len(tensor.shape) > 1:
            squares = np.square(arrays[name], dtype=float).reshape(tensor.shape[0], -1)
            by_chance = squares.shape[1] * squares.var()
            spread += len(squares) * squares.sum(1).var() / by_chance if by_chance else np.inf
            units += len(squares)
    return bool(spread < FRESH_SPREAD * units)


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
