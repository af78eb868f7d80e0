"""Notices when the devices that are too slow to invite hold what the model has not learnt."""

from collections.abc import Sequence

import numpy as np

MEMORY = 0.9
FEWEST_SCORES = 8
HARMLESS_GAP = 1.6
"""The loss of devices left out may be this many times that of the invited. Some gap is natural."""
HARMLESS_LOSS = 0.25
"""And this much more, since a model always fits the examples that it trains on somewhat better."""
LARGEST_LOSS_RATIO = 5.0
GROWTH, RELAXATION = 0.25, 0.02


class Neglect:
    """`level` rises from 0 towards 1 while the gap is large, and falls once it has closed."""

    STATE = ("level", "sums", "scores")

    def __init__(self) -> None:
        self.level, self.scores = 0.0, 0
        self.sums = np.zeros((2, 2))
        """For scouts and for the invited: the fading sums of their losses and of their number."""
        self._news = False

    @property
    def gap_is_large(self) -> bool:
        left_out, invited = self.sums[:, 0] / np.maximum(self.sums[:, 1], 1e-9)
        return bool(left_out > HARMLESS_GAP * invited + HARMLESS_LOSS)

    def hear(self, pairs: Sequence[tuple[float, float]]) -> None:
        """Take in scouts' losses, each with that of the invited in the round when it was asked."""
        if not (pairs := [pair for pair in pairs if pair[1] < np.inf]):
            return
        scouted, invited = np.array(pairs).T
        # Bounded, and by the second highest, so that no one device can slow the rounds of all.
        most = np.minimum(LARGEST_LOSS_RATIO * (invited + HARMLESS_LOSS), np.sort(scouted)[-2:][0])
        self.sums += [[np.minimum(scouted, most).sum(), len(pairs)], [invited.sum(), len(pairs)]]
        self.scores += len(pairs)
        self._news = True

    def end_round(self) -> None:
        if self._news and self.scores >= FEWEST_SCORES and self.gap_is_large:
            self.level = min(1.0, self.level + GROWTH)
        else:
            self.level = max(0.0, self.level - RELAXATION)
        self.sums, self._news = MEMORY * self.sums, False
