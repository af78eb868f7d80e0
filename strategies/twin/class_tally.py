"""What the scouts' scores say of each class: how many hold it, and whether it is learnt."""

import math

import numpy as np

from strategies.twin.scouting import Answer
from twins.base.arrays import Bools

MEMORY = 0.8
FEWEST_EXAMPLES = 3
NEAR_ZERO = 0.1
BELOW_CHANCE = 1.15
"""Training pushes a class that it never sees to a loss of this many times that of guessing."""
FEW_SCORES = 4
BLIND_ROUNDS = 3
"""What so new a model gets right or wrong is chance."""
SETTLING_ROUNDS = 10
"""Until then, a class that many hold may just not have come up yet."""


class ClassTally:
    STATE = ("recent", "holders", "scores")

    def __init__(self) -> None:
        self.recent = np.zeros((2, 0))
        """For each class, fading counts of the examples scored and of the right answers."""
        self.holders = np.zeros(0, np.int64)
        """For each class, how many of the `scores` had any of it."""
        self.scores = 0

    @property
    def classes(self) -> int:
        return len(self.holders)

    def count(self, answer: Answer) -> None:
        examples, correct, _ = answer.score.by_class
        if not self.classes:
            self.recent, self.holders = np.zeros((2, len(examples))), np.zeros(len(examples), int)
        if len(examples) == self.classes:
            self.recent += np.array([examples, correct]) * (answer.asked_in > BLIND_ROUNDS)
            self.holders += examples > 0
            self.scores += 1

    def end_round(self) -> None:
        self.recent *= MEMORY

    def doubtful(self, answer: Answer) -> Bools:
        """Say which of its classes few devices hold, and none is known to get right."""
        examples = answer.score.by_class[0]
        if len(examples) != self.classes:
            return np.zeros(len(examples), bool)
        few = max(FEW_SCORES, self.scores / 2 if answer.asked_in >= SETTLING_ROUNDS else 0)
        unlearnt = self.recent[1] <= NEAR_ZERO * self.recent[0]
        return np.asarray((examples >= FEWEST_EXAMPLES) & (self.holders <= few) & unlearnt)

    def neglected(self, answer: Answer) -> list[int]:
        """Return the doubtful classes that training is pushing down."""
        examples, _, losses = answer.score.by_class
        unlikely = losses > BELOW_CHANCE * math.log(max(2, self.classes)) * examples
        found: list[int] = np.flatnonzero(self.doubtful(answer) & unlikely).tolist()
        return found if answer.asked_in > BLIND_ROUNDS else []
