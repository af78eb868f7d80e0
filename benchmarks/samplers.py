"""Compares samplers for a sweep's search on made-up problems, where trials cost nothing.

A problem is the logarithm of a time to target: a tilted bowl over seven ranges of unequal weight,
with a cliff on the weightiest, three choices, and noise. The start is near the optimum.
"""

import argparse
import time
import warnings

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.samplers import GPSampler, RandomSampler, TPESampler

from dtfl_flower.sweep.search.sampler import NearBestSampler

RANGES, CHOICES = 7, (2, 3, 4)
BUDGETS = (4, 8, 24)
NOISE, FAILED = 0.08, 3.0
SPACE = {f"range-{i}": FloatDistribution(0, 1) for i in range(RANGES)}
SPACE |= {f"choice-{i}": CategoricalDistribution(range(n)) for i, n in enumerate(CHOICES)}
SAMPLERS = {
    "random": RandomSampler,
    "TPE, default": lambda seed: TPESampler(seed=seed),
    "TPE, multivariate": lambda seed: TPESampler(seed=seed, multivariate=True, n_startup_trials=1),
    "GP": lambda seed: GPSampler(seed=seed, n_startup_trials=2),
    "near the best": NearBestSampler,
}


class Problem:
    def __init__(self, seed, distance):
        self.rng = rng = np.random.default_rng(seed)
        self.optimum = rng.uniform(0.1, 0.9, RANGES)
        self.weights = 8 * 0.55 ** np.arange(RANGES)
        self.tilt = np.eye(RANGES) + rng.normal(0, 0.25, (RANGES, RANGES))
        self.costs = [rng.exponential(0.25, n) for n in CHOICES]
        self.shift = rng.normal(0, 0.1, (CHOICES[0], RANGES))  # A choice moves the optimum.
        shares = np.clip(self.optimum + rng.normal(0, distance, RANGES), 0, 1)
        picks = [
            int(c.argmin() if rng.random() < 0.5 else rng.integers(len(c))) for c in self.costs
        ]
        self.start = dict(zip(SPACE, [*shares.tolist(), *picks], strict=True))

    def __call__(self, setting):
        values = [setting[key] for key in SPACE]
        picks = values[RANGES:]
        off = np.array(values[:RANGES]) - self.optimum - self.shift[picks[0]]
        if off[0] > 0.35:
            return FAILED
        chosen = sum(costs[i] - costs.min() for costs, i in zip(self.costs, picks, strict=True))
        return min(FAILED, np.log1p(self.weights @ (self.tilt @ off) ** 2) + chosen)


def search(sampler, problem):
    """Return the true value of the setting that looks best after each budget."""
    study, true, found = optuna.create_study(sampler=sampler), [], []
    study.enqueue_trial(problem.start)
    for count in range(1, max(BUDGETS) + 1):
        true.append(problem((trial := study.ask(SPACE)).params))
        value = true[-1] + problem.rng.normal(0, NOISE)
        if count > 1 and value > study.best_value:  # A stopped trial's time is an estimate.
            value = max(study.best_value + 0.01, value + problem.rng.normal(0, 2 * NOISE))
        study.tell(trial, value)
        if count in BUDGETS:
            found.append(true[study.best_trial.number])
    return [true[0], *found]


def compare(samplers, seeds):
    print(f"Time over the optimum's (geometric mean): at the start, and after {BUDGETS} trials")
    for name, make in samplers.items():
        began_s, columns = time.process_time(), []
        for distance in (0.12, 0.25):
            found = [search(make(seed), Problem(seed, distance)) for seed in seeds]
            columns.append(" ".join(f"{each:.2f}" for each in np.exp(np.mean(found, axis=0))))
        each_ms = 1000 * (time.process_time() - began_s) / (2 * len(seeds) * max(BUDGETS))
        print(f"{name:22} near: {columns[0]}  far: {columns[1]}  {each_ms:.0f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=40)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    compare(SAMPLERS, range(parser.parse_args().problems))
