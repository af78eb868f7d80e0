import itertools
from dataclasses import replace

import numpy as np
import pytest
from hierarchy_cases import BAND_MHZ, HARDWARE, random_problem
from scipy.optimize import minimize

from strategies.hierarchy.cloud import importance_of
from strategies.hierarchy.policies import dacm, game, hierfavg
from strategies.hierarchy.problem import DETACHED
from strategies.hierarchy.search import search


def by_the_paper(problem, edges, frequencies_hz):
    """Return each attached device's time and energy, from the paper's own formulas."""
    attached = np.flatnonzero(edges != DETACHED)
    links = problem.link_mbps[attached, edges[attached]]
    band_mhz, snr = BAND_MHZ / len(attached), 2 ** (links / BAND_MHZ) - 1
    upload_s = 1 / (band_mhz * np.log2(1 + snr * len(attached)))
    broadcast_s = np.array([1 / links[edges[attached] == edge].min() for edge in edges[attached]])
    cycles = problem.compute_s[attached] * 2.5e9
    time_s = cycles / frequencies_hz + upload_s + broadcast_s
    return time_s, cycles * 1e-28 * frequencies_hz**2 + 0.1 * upload_s


@pytest.mark.parametrize("seed", range(12))
def test_frequencies_match_scipys_optimum(seed):
    rng = np.random.default_rng(seed)
    problem = random_problem(rng, 7, 2, most_queue_j=[0.01, 0.1, 1][seed % 3])
    edges = np.array([0, 1, DETACHED, *rng.integers(2, size=4)])
    on = edges != DETACHED

    def cost(x):
        energy_j = by_the_paper(problem, edges, x[1:] * 2.5e9)[1]
        return 100 * (problem.time_price * x[0] + problem.energy_price[on] @ energy_j)

    in_time = {
        "type": "ineq",
        "fun": lambda x: x[0] - by_the_paper(problem, edges, x[1:] * 2.5e9)[0],
    }
    best = minimize(
        cost, [1, *[0.5] * 6], bounds=[(0, 9), *[(1e-3, 1)] * 6], constraints=in_time, tol=1e-13
    )
    found = problem.solve(edges[None])
    np.testing.assert_allclose(found.clock_share[0, on], best.x[1:], rtol=1e-3)
    assert found.objective[0] == pytest.approx(problem.gain[on].sum() - best.fun / 100, abs=1e-8)


def test_the_search_finds_brute_forces_optimum():
    everything = np.array(list(itertools.product([DETACHED, 0, 1], repeat=6)))
    hits = 0
    for seed in range(200):
        problem = random_problem(np.random.default_rng(seed), 6, 2)
        found = problem.solve(search(problem)[None]).objective[0]
        hits += found >= problem.solve(everything).objective.max() - 1e-12
    assert hits >= 180


@pytest.mark.parametrize("seed", range(4))
def test_no_single_change_improves_on_the_search(seed):
    problem = random_problem(np.random.default_rng(seed), 50, 5)
    edges = search(problem)
    changed = np.tile(edges, (50 * 6, 1))
    changed[np.arange(300), np.arange(300) // 6] = np.arange(300) % 6 - 1
    assert problem.solve(changed).objective.max() <= problem.solve(edges[None]).objective[0] + 1e-12


def test_an_edge_out_of_reach_is_never_chosen():
    problem = random_problem(np.random.default_rng(0), 12, 3)
    problem.link_mbps[:] *= np.eye(3)[np.arange(12) % 3]
    edges = search(problem)
    assert ((edges == np.arange(12) % 3) | (edges == DETACHED)).all()


def test_somebody_attaches_unless_every_queue_is_full():
    problem = random_problem(np.random.default_rng(0), 4, 2, most_queue_j=1e3)
    assert (search(problem) == DETACHED).all()
    problem.gain[:], problem.energy_price[2] = 0, 0
    assert np.flatnonzero(search(problem) != DETACHED).tolist() == [2]


def test_game_spends_the_budget_and_the_others_run_flat_out():
    problem = random_problem(np.random.default_rng(3), 50, 5)
    edges, clock_share = game(problem, 0.03)
    np.testing.assert_array_equal(edges, problem.link_mbps.argmax(1))
    energy_j = by_the_paper(problem, edges, clock_share * HARDWARE.max_ghz * 1e9)[1]
    assert 0 < (clock_share == 1).sum() < 50
    np.testing.assert_allclose(energy_j[clock_share < 1], 0.03)
    assert (energy_j[clock_share == 1] <= 0.03).all()
    assert (hierfavg(problem, 0.03)[1] == 1).all()
    edges, clock_share = dacm(problem, 0.03)
    assert (clock_share[edges != DETACHED] == 1).all()


def test_game_leaves_out_whoever_cannot_afford_to_upload():
    problem = random_problem(np.random.default_rng(3), 50, 5)
    edges, clock_share = game(problem, 0.006)
    on = edges != DETACHED
    assert 0 < on.sum() < 50
    np.testing.assert_allclose(by_the_paper(problem, edges, clock_share[on] * 2.5e9)[1], 0.006)


def test_importance_is_the_papers_in_log_space():
    losses, samples = np.array([2.3, 2.0, np.nan, 1.0]), np.array([400.0, 100, 100, 1000])
    exponents = np.array([2.3 * 20, 2.0 * 10, 1000**0.5, 1000**0.5]) / (2 * 20)
    expected = np.exp(exponents) / np.exp(exponents).mean()
    np.testing.assert_allclose(importance_of(losses, samples, 2.0), expected)
    assert importance_of(np.array([1e11, 1, 1]), np.ones(3), 1.0).min() > 0.1


def test_game_keeps_as_many_equal_devices_as_can_afford_it():
    problem = random_problem(np.random.default_rng(0), 8, 1)
    problem.link_mbps[:] = 100.0
    edges, _ = game(problem, 0.002)
    on, one_more = edges != DETACHED, np.where(np.arange(8) <= (edges == 0).sum(), 0, DETACHED)
    assert on.any()
    assert (
        by_the_paper(problem, edges, 1e3)[1].max()
        < 0.002
        < by_the_paper(problem, one_more, 1e3)[1][0]
    )


def test_stretching_has_limits_even_if_time_is_free():
    problem = replace(random_problem(np.random.default_rng(0), 4, 2), time_price=0.0)
    edges = problem.strongest[None]
    soonest_s = problem.solve(edges, np.ones(4)).time_s.max()
    assert problem.solve(edges).time_s == pytest.approx(10 * soonest_s)
    assert replace(problem, latest_s=0.3).solve(edges).time_s == pytest.approx(0.3)
