"""Notices when the devices that are too slow to invite hold what the model has not learnt."""

import numpy as np

from strategies.plan import RoundState

MEMORY = 0.9
FEWEST_SCORES = 8
HARMLESS_GAP = 1.6
"""The loss of devices left out may be this many times that of the invited. Some gap is natural."""
LARGEST_LOSS_RATIO = 5.0
GROWTH = 0.25


class Neglect:
    """`level` rises from 0 towards 1 while the gap is large. It never falls, since inviting the
    slow is what closes the gap."""

    STATE = ("level", "sums", "scores")

    def __init__(self) -> None:
        self.level, self.scores = 0.0, 0
        self.sums = np.zeros((2, 2))
        """For scouts and for the invited: the fading sums of their losses and of their number."""

    @property
    def gap(self) -> float:
        left_out, invited = self.sums[:, 0] / np.maximum(self.sums[:, 1], 1e-9)
        return float(left_out / max(invited, 1e-9))

    def learn(self, state: RoundState) -> None:
        reports = (reply.report for reply in state.finished.values())
        invited = np.array([each.first_loss for each in reports if each.first_loss is not None])
        if not len(invited):
            return
        # Bounded, and by the second highest, so that no one device can slow the run for good.
        most, scouted = LARGEST_LOSS_RATIO * np.median(invited), sorted(state.scouted.values())
        groups = np.minimum(scouted, min([most, *scouted[-2:]])), invited.clip(max=most)
        self.sums = MEMORY * self.sums + [[group.sum(), len(group)] for group in groups]
        self.scores += len(state.scouted)
        if state.scouted and self.scores >= FEWEST_SCORES and self.gap > HARMLESS_GAP:
            self.level = min(1.0, self.level + GROWTH)
