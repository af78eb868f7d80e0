"""What every task's scores do: reduce answers to sums, and sums to metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from dtfl_flower.config.metrics import METRICS, Metric
from twins.base.arrays import Shape

Sums = dict[str, np.ndarray]
"""Vectors that add up over batches and over devices. They are all that leaves a node."""
Figures = dict[str, float]
"""Values by the name of the metric. One that is undefined or has diverged is not finite."""


@dataclass(frozen=True)
class Evaluation:
    metrics: Figures
    sums: Sums


class Scores(ABC):
    NAMES: ClassVar[tuple[str, ...]]

    @property
    def fewest_to_send(self) -> int:
        """The sums of fewer examples would give them away."""
        return 1

    @property
    def in_pieces(self) -> bool:
        """Say whether a test set's answers are too many to hold at once."""
        return False

    def metrics(self, outputs: int, input_shape: Shape) -> dict[str, Metric]:
        """Return those that can be watched, with the default first."""
        return {name: METRICS[name] for name in self.NAMES}

    @abstractmethod
    def made_up(self, outputs: int, input_shape: Shape) -> tuple[Tensor, Tensor]:
        """Return some answers and targets of the right form, for a server that has no data."""

    @abstractmethod
    def sums(self, answers: Tensor, y: Tensor, pooled: str = "") -> Sums:
        """`pooled` names a metric that must follow from the sums, even if they grow large."""

    @abstractmethod
    def figures(self, sums: Sums) -> Figures: ...

    @abstractmethod
    def are_possible(self, sums: Sums, examples: float) -> bool:
        """Say whether so many examples can give these finite sums, which a node has sent."""

    def exact(self, answers: Tensor, y: Tensor, metric: str) -> Figures:
        """Return scikit-learn's value of `metric` on all of the answers, if it has one."""
        return {}

    def in_units(self, values: Tensor) -> Tensor:
        """Undo any scaling of answers or targets."""
        return values

    def evaluate(self, pieces: Iterable[tuple[Tensor, Tensor]], metric: str = "") -> Evaluation:
        """Score pairs of answers and targets. Unless `in_pieces`, there is one pair."""
        parts, exact = [], {}
        for answers, y in pieces:
            parts.append(self.sums(answers, y))
            exact = self.exact(answers, y, metric)
        sums = added(parts)
        return Evaluation(self.figures(sums) | exact, sums)


def added(parts: Iterable[Mapping[str, np.ndarray]]) -> Sums:
    total: Sums = {}
    for part in parts:
        total = {name: total.get(name, 0) + values for name, values in part.items()}
    return total


def ratio(above: np.ndarray, below: np.ndarray) -> float:
    """Divide two totals. A mean over nothing is NaN."""
    return float(above.sum()) / count if (count := float(below.sum())) else np.nan
