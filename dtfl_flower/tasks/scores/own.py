"""A user's metrics and loss, on top of the scores of a built-in task."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from dtfl_flower.config.metrics import AUTO, Metric, metric_named
from dtfl_flower.tasks.scores.scores import Figures, Scores, Sums, ratio
from twins.base.arrays import Shape
from twins.base.errors import InputError

OWN = "own:"
"""Before the name of a metric: its sum over examples, and their number."""


@dataclass(frozen=True)
class OwnScores(Scores):
    """Where examples are scored in parts, as on nodes, a user's metric is the mean of its values on
    the parts, weighted by their examples."""

    base: Scores
    measure: Callable[[Tensor, Tensor], Mapping[str, Any]] | None = None
    """From answers and targets in the user's units, to metrics. The first is the default."""
    lower_is_better: Collection[str] = ()
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """From answers and targets as training sees them, to each example's loss."""

    @property
    def fewest_to_send(self) -> int:
        return self.base.fewest_to_send

    @property
    def in_pieces(self) -> bool:
        return self.base.in_pieces

    def metrics(self, outputs: int, input_shape: Shape) -> dict[str, Metric]:
        built_in, lower = self.base.metrics(outputs, input_shape), self.lower_is_better
        names = list(self._measured(*self.made_up(outputs, input_shape)))
        lower = {lower} if isinstance(lower, str) else set(lower)
        if taken := sorted({*built_in, AUTO}.intersection(names)):
            raise InputError(f"task: the name {taken[0]!r} is taken, so give your metric another")
        if unknown := sorted(lower.difference(names)):
            raise InputError(f"task: {unknown[0]!r} is to be low, but is none of its own metrics")
        return {name: metric_named(name, name in lower) for name in names} | built_in

    def made_up(self, outputs: int, input_shape: Shape) -> tuple[Tensor, Tensor]:
        return self.base.made_up(outputs, input_shape)

    def sums(self, answers: Tensor, y: Tensor, pooled: str = "") -> Sums:
        answers = answers.cpu()
        means = self._defined(answers, y)
        if self.loss:
            means["loss"] = float(self.loss(answers, y).double().mean())
        own = {
            OWN + name: np.zeros(2) if np.isnan(mean) else np.array([mean, 1]) * len(y)
            for name, mean in means.items()
        }
        return self.base.sums(answers, y, pooled) | own

    def figures(self, sums: Sums) -> Figures:
        means = {name.removeprefix(OWN): ratio(*pair) for name, pair in _own(sums).items()}
        return self.base.figures(sums) | means

    def are_possible(self, sums: Sums, examples: float) -> bool:
        counted = all(0 <= count <= examples for _, count in _own(sums).values())
        return counted and self.base.are_possible(sums, examples)

    def exact(self, answers: Tensor, y: Tensor, metric: str) -> Figures:
        return self.base.exact(answers, y, metric)

    def _defined(self, answers: Tensor, y: Tensor) -> Figures:
        """A library raises ValueError where its metric is undefined, as on a single class. Those
        of a model that has diverged are undefined too."""
        if not self.measure:
            return {}
        try:
            if answers.max().isfinite():
                return self._measured(answers, y)
        except (ValueError, InputError) as error:
            if not isinstance(cause := error.__cause__ or error, ValueError):
                raise
            _warn(str(cause))
        usual = self.made_up(answers.shape[-1], tuple(y.shape[1:]))
        return dict.fromkeys(self._measured(*usual), np.nan)

    def _measured(self, answers: Tensor, y: Tensor) -> Figures:
        if not self.measure:
            return {}
        found = self.measure(self.base.in_units(answers), self.base.in_units(y))
        try:
            if found and all(isinstance(name, str) and name for name in found):
                return {name: float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            pass
        raise InputError(f"task: its metrics must be a dict of names and numbers: {found!r:.80}")


def _own(sums: Sums) -> Sums:
    return {name: pair for name, pair in sums.items() if name.startswith(OWN)}


@lru_cache
def _warn(cause: str) -> None:
    logging.getLogger("dtfl").warning(
        "The task's metrics are undefined on some examples: %s", cause
    )
