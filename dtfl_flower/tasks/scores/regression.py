"""Scores of scaled predictions against scaled targets, both [example, target]."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dtfl_flower.tasks.scores.scores import Figures, Scores, Sums
from twins.base.arrays import Shape

COUNT, SQUARED, ABSOLUTE = "examples", "squared-errors", "absolute-errors"
TOTAL, SQUARES = "targets", "squared-targets"
ROUNDING = 1e-12


class RegressionScores(Scores):
    """A value is scaled as (value - mean) / deviation. `loss` stays scaled, and the other metrics
    are in the user's units. With several targets they are means over the targets, and each target's
    own is given as `METRIC:NAME`."""

    NAMES = ("rmse", "mae", "r2", "loss")

    def __init__(
        self, mean: Sequence[float], deviation: Sequence[float], names: Sequence[str] = ()
    ) -> None:
        self._mean, self._deviation = np.array(mean, float), np.array(deviation, float)
        self._names = list(names) or [str(place + 1) for place in range(len(mean))]

    @property
    def fewest_to_send(self) -> int:
        return 3

    def made_up(self, outputs: int, input_shape: Shape) -> tuple[Tensor, Tensor]:
        answers, y = torch.rand(2, 8, len(self._mean), generator=torch.Generator().manual_seed(0))
        return answers, y

    def sums(self, answers: Tensor, y: Tensor, pooled: str = "") -> Sums:
        errors, y = answers.double() - y, y.double()
        terms = {SQUARED: errors.square(), ABSOLUTE: errors.abs(), TOTAL: y, SQUARES: y.square()}
        return {COUNT: np.array([len(y)])} | {n: each.sum(0).numpy() for n, each in terms.items()}

    def figures(self, sums: Sums) -> Figures:
        count = sums[COUNT][0]
        spread = sums[SQUARES] - sums[TOTAL] ** 2 / count
        spread = np.where(
            spread > ROUNDING * sums[SQUARES], spread, np.nan
        )  # Else R² is undefined.
        by_target = {
            "rmse": np.sqrt(sums[SQUARED] / count) * self._deviation,
            "mae": sums[ABSOLUTE] / count * self._deviation,
            "r2": 1 - sums[SQUARED] / spread,
        }
        figures = {metric: float(values.mean()) for metric, values in by_target.items()}
        figures["loss"] = float(sums[SQUARED].mean() / count)
        return figures | {
            f"{metric}:{name}": float(value)
            for metric, values in by_target.items()
            for name, value in zip(self._names, values, strict=True)
            if len(values) > 1
        }

    def are_possible(self, sums: Sums, examples: float) -> bool:
        def bounded(total: str, squares: str) -> bool:
            return bool((sums[total] ** 2 <= examples * sums[squares] * (1 + 1e-9)).all())

        counted = sums[COUNT][0] == examples and (sums[ABSOLUTE] >= 0).all()
        return bool(counted) and bounded(TOTAL, SQUARES) and bounded(ABSOLUTE, SQUARED)

    def exact(self, answers: Tensor, y: Tensor, metric: str) -> Figures:
        if metric not in ("rmse", "mae", "r2"):
            return {}
        if not answers.isfinite().all() or (metric == "r2" and (y == y[0]).all(0).any()):
            return {metric: math.nan}
        from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

        measure = {"rmse": root_mean_squared_error, "mae": mean_absolute_error, "r2": r2_score}
        pair = self.in_units(y).numpy(), self.in_units(answers).numpy()
        return {metric: float(measure[metric](*pair))}

    def in_units(self, values: Tensor) -> Tensor:
        return values * torch.from_numpy(self._deviation) + torch.from_numpy(self._mean)
