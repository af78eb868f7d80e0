"""Asks Optuna for settings. It keeps nothing: each study is rebuilt from the trials so far."""

from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from dtfl_flower.config.schema import Values
from dtfl_flower.sweep.ranges import Range
from dtfl_flower.sweep.search.sampler import NearBestSampler
from dtfl_flower.sweep.spec import Space


def suggestions(
    space: Space, tried: Sequence[tuple[Values, float]], given: Values, seed: int
) -> Iterator[Values]:
    """Yield settings that hold `given`. Each but the first is for when the last was a repeat."""
    distributions: dict[str, BaseDistribution] = {
        key: FloatDistribution(0, 1)
        if isinstance(axis := space[key], Range)
        else CategoricalDistribution(range(len(axis)))
        for key in sorted(space)
    }
    study = _quiet_study(seed)
    for values, score in tried:
        params = _params(space, values)
        study.add_trial(create_trial(params=params, distributions=distributions, value=score))
    while True:
        trial = study.ask(distributions)
        yield {
            key: axis.at(trial.params[key]) if isinstance(axis, Range) else axis[trial.params[key]]
            for key, axis in space.items()
        } | given
        study.tell(trial, state=TrialState.FAIL)


def _params(space: Space, values: Values) -> Values:
    return {
        key: (axis.share if isinstance(axis, Range) else axis.index)(values[key])
        for key, axis in space.items()
    }


def _quiet_study(seed: int) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=NearBestSampler(seed))
    finally:
        optuna.logging.set_verbosity(verbosity)
