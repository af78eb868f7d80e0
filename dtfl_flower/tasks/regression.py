"""Regression: squared error, on targets that are scaled."""

from collections.abc import Sequence

from torch import Tensor

from dtfl_flower.tasks.scores import RegressionScores
from dtfl_flower.tasks.task import Task, objective_of

WEIGHT = 0.25
"""The loss then curves as much as cross-entropy can, so the same learning rates suit both."""


def regression(
    mean: Sequence[float], deviation: Sequence[float], names: Sequence[str] = ()
) -> Task:
    return Task(objective_of(_squared_error, WEIGHT), RegressionScores(mean, deviation, names))


def _squared_error(answers: Tensor, y: Tensor) -> Tensor:
    return (answers - y).square().mean(-1)
