"""Who attaches where, and at what frequency: the paper's algorithm and its baselines."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from strategies.hierarchy.problem import DETACHED, Problem
from strategies.hierarchy.search import search
from twins.base.arrays import Floats, Ints
from twins.integrator import phases_energy_j

Policy = Callable[[Problem, float], tuple[Ints, Floats]]
"""From the problem and an edge round's budget, to each device's edge and share of its clock."""


def lyapunov(problem: Problem, budget_j: float) -> tuple[Ints, Floats]:
    """The budget acts through the queues alone."""
    edges = search(problem)
    return edges, problem.solve(edges[None]).clock_share[0]


def dacm(problem: Problem, budget_j: float) -> tuple[Ints, Floats]:
    return lyapunov(replace(problem, stretch=False), budget_j)


def game(problem: Problem, budget_j: float) -> tuple[Ints, Floats]:
    """Everyone takes the strongest edge and spends the budget, or less if the highest frequency
    does not use it up. A device whose transfers alone would exceed it stays out."""

    def left_j(edges: Ints) -> Floats:
        download_s, upload_s = problem.transfers_s(edges[None])
        return budget_j - phases_energy_j(download_s[0], 0, upload_s[0], 0, problem.hardware)

    edges = problem.strongest
    # Each device that leaves widens the others' shares, so the neediest leave first.
    while (short := ((left := left_j(edges)) <= 0) & (edges != DETACHED)).any():
        neediest = np.argsort(np.where(short, left, np.inf), kind="stable")
        edges[neediest[: max(1, short.sum() // 8)]] = DETACHED
    flat_out_j = np.maximum(problem.hardware.compute_w * problem.compute_s, 1e-300)
    return edges, np.sqrt(np.minimum(left / flat_out_j, 1))


def hierfavg(problem: Problem, budget_j: float) -> tuple[Ints, Floats]:
    """Everyone, on the strongest edge, with no thought of energy."""
    return problem.strongest, np.ones(len(problem.gain))


POLICIES: dict[str, Policy] = {
    "hierarchical": lyapunov,
    "game": game,
    "dacm": dacm,
    "hierfavg": hierfavg,
}
