"""How good a model's answers are."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    loss: float
    worst_class_accuracy: float
    class_examples: list[int] = field(default_factory=list)
    class_correct: list[int] = field(default_factory=list)
    class_losses: list[float] = field(default_factory=list)
    """By class: how many examples there were, how many were right, and their summed loss."""


class Scores(Protocol):
    def evaluate(self, answers: Tensor, y: np.ndarray) -> Evaluation: ...


class ClassScores:
    def evaluate(self, answers: Tensor, y: np.ndarray) -> Evaluation:
        correct = answers.argmax(1).numpy() == y
        losses = functional.cross_entropy(answers, torch.from_numpy(y), reduction="none")
        counts, right, lost = (
            np.bincount(y, each, answers.shape[1]) for each in (None, correct, losses.double())
        )
        return Evaluation(
            float(correct.mean()),
            float(losses.mean()),
            float((right[counts > 0] / counts[counts > 0]).min()),
            counts.tolist(),
            right.astype(int).tolist(),
            lost.tolist(),
        )
