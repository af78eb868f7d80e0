"""An Optuna sampler for a few trials in many dimensions, given a good start."""

from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.search_space import intersection_search_space
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtr

from twins.base.streams import stream

GROWTH = 1.5
"""After n trials, n to this power settings are drawn: a process fitted to few is a poor judge."""
KEYS_MOVED = 3
SPREAD = 0.2
"""Of a move, as a share of the range."""
LENGTH, CHOICE_DISTANCE, NOISE = 0.7, 0.4, 0.05
"""The kernel's."""
CAP = 1.0
"""Values further above the best are cut to this, lest one failure hide all other differences."""


class NearBestSampler(BaseSampler):
    """Draws settings that differ from the best in a few keys, and takes the one from which a
    Gaussian process expects most. So few trials cannot fit its kernel, which is therefore fixed.

    A parameter is categorical or lies in [0, 1], and lower values are better.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return intersection_search_space(study.get_trials(deepcopy=False))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> Any:
        """Before any result, take the middle of a range or the first of a list."""
        return distribution.to_external_repr(0 if _choices(distribution) else 0.5)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not space:
            return {}
        done = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        x = np.array([[space[k].to_internal_repr(each.params[k]) for k in space] for each in done])
        y = np.array([each.value for each in done])
        choices = np.array([_choices(each) for each in space.values()])
        repeats = trial.number - len(done)
        rng = stream(self._seed, "search", len(done), repeats)
        # After each repeat the draws go further, and the process has less say.
        drawn = _near(
            x[y.argmin()],
            choices,
            max(1, int(len(done) ** GROWTH) >> repeats),
            min(1 + repeats / 4, 2),
            rng,
        )
        chosen = drawn[_expected_gain(x, y, drawn, choices > 0).argmax()].tolist()
        return {k: space[k].to_external_repr(value) for k, value in zip(space, chosen, strict=True)}


def _choices(distribution: BaseDistribution) -> int:
    return len(distribution.choices) if isinstance(distribution, CategoricalDistribution) else 0


def _near(
    best: np.ndarray, choices: np.ndarray, count: int, reach: float, rng: np.random.Generator
) -> np.ndarray:
    shape = count, len(best)
    moves = rng.random(shape) < reach * (KEYS_MOVED - 1) / max(len(best), 2 * KEYS_MOVED)
    moves[np.arange(count), rng.integers(len(best), size=count)] = True
    stepped = np.clip(best + reach * SPREAD * rng.standard_normal(shape), 0, 1)
    others = (best + rng.integers(1, np.maximum(choices, 2), shape)) % np.maximum(choices, 1)
    return np.where(moves, np.where(choices > 0, others, stepped), best)


def _expected_gain(
    x: np.ndarray, y: np.ndarray, drawn: np.ndarray, is_choice: np.ndarray
) -> np.ndarray:
    def kernel(points: np.ndarray) -> np.ndarray:
        apart = points[:, None] - x
        apart = np.where(is_choice, CHOICE_DISTANCE * (apart != 0), apart)
        distance = np.sqrt(5 * (apart**2).sum(axis=-1)) / LENGTH
        return (1 + distance + distance**2 / 3) * np.exp(-distance)  # Matérn 5/2

    y = np.minimum(y, y.min() + CAP)
    y = (y - y.mean()) / (y.std() or 1)
    among, across = kernel(x), kernel(drawn)
    inverse = np.linalg.inv(among + NOISE * np.eye(len(x)))
    gain = (among @ inverse @ y).min() - across @ inverse @ y
    doubt = np.sqrt(np.maximum(1 - (across @ inverse * across).sum(axis=1), 1e-9))
    z = gain / doubt
    return gain * ndtr(z) + doubt * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
