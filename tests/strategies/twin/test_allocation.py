from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies.twin.allocation import LEFT_OUT, least_pruning, solve_knapsack

RATIOS = np.array([0.9, 0.6, 0.25, 0.0])


@given(st.integers(0, 10**6), st.integers(0, 5), st.integers(0, 14))
def test_the_knapsack_is_as_good_as_trying_everything(seed, devices, capacity):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((devices, 3)) < 0.25, -np.inf, rng.uniform(-1, 5, (devices, 3)))
    costs = rng.integers(0, 8, (devices, 3))

    def total(table, picks):
        return sum(table[device, pick] for device, pick in enumerate(picks) if pick != LEFT_OUT)

    every = product([LEFT_OUT, 0, 1, 2], repeat=devices)
    best = max(total(values, picks) for picks in every if total(costs, picks) <= capacity)
    picks = solve_knapsack(values, costs, capacity)
    assert total(costs, picks) <= capacity
    assert total(values, picks) == pytest.approx(best)


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_least_pruning_is_as_good_as_trying_everything(seed, devices):
    rng = np.random.default_rng(seed)
    needed = rng.uniform(0.01, 1 / devices, (devices, 4)).cumsum(1)
    needed[needed > 1] = np.inf
    rows = np.arange(devices)

    def least(band):
        every = map(np.array, product(range(4), repeat=devices))
        fitting = [RATIOS[levels].sum() for levels in every if needed[rows, levels].sum() <= band]
        return min(fitting, default=RATIOS[0] * devices)

    levels, shares = least_pruning(needed, RATIOS)
    assert shares.sum() == pytest.approx(1)
    assert (shares >= needed[rows, levels] - 1e-12).all()
    # The solver rounds each share up, by less than a thousandth of the band.
    assert least(1) - 1e-9 <= RATIOS[levels].sum() <= least(1 - devices / 1000) + 1e-9


def test_a_hopeless_device_gets_the_most_pruning_and_an_equal_share():
    levels, shares = least_pruning(np.array([[np.inf] * 4, [0.1, 0.2, 0.45, 0.6]]), RATIOS)
    assert levels.tolist() == [0, 2]
    assert shares == pytest.approx(np.array([0.5, 0.45]) / 0.95)


def test_an_oversubscribed_band_still_serves_the_modest():
    needed = np.array([[0.9, 1, 1, 1], [0.8, 1, 1, 1], [0.1, 0.5, 1, 1]])
    levels, shares = least_pruning(needed, RATIOS)
    assert levels.tolist() == [0, 0, 0]
    assert shares.sum() == pytest.approx(1)
    assert shares.min() >= 0.1
