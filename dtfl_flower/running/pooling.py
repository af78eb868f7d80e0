"""Pools the sums that nodes send of their held-out examples. None of them is trusted."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dtfl_flower.tasks.scores.scores import Evaluation, Scores, Sums, added
from strategies.channels.scoring import examples_in
from twins.base.arrays import Shape

LARGEST_SUM = 1e30


class Pooling:
    def __init__(self, scores: Scores, metric: str, outputs: int, input_shape: Shape) -> None:
        self._scores = scores
        self._pattern = scores.sums(*scores.made_up(outputs, input_shape), metric)

    def read(self, sent: Mapping[str, Any]) -> Evaluation | None:
        """Return one node's evaluation, if its sums are of the right form and are possible."""
        try:
            sums: Sums = {name: np.array(sent[name], float) for name in self._pattern}
        except (KeyError, TypeError, ValueError):
            return None
        sound = all(
            values.shape == self._pattern[name].shape and (np.abs(values) < LARGEST_SUM).all()
            for name, values in sums.items()
        )
        if not (sound and self._scores.are_possible(sums, examples_in(sent))):
            return None
        return Evaluation(self._scores.figures(sums), sums)

    def pooled(self, parts: Iterable[Evaluation]) -> Evaluation:
        sums = added(part.sums for part in parts)
        return Evaluation(self._scores.figures(sums), sums)
