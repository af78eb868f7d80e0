"""Improves an association by join, leave, move and swap, until none of them helps."""

import numpy as np

from strategies.hierarchy.problem import DETACHED, Problem
from twins.base.arrays import Bools, Floats, Ints
from twins.integrator import phases_energy_j
from twins.work import transfer_s

CELLS_PER_PASS = 15_000
"""Changes times devices solved in a pass. On a large fleet, only the most promising changes fit."""
FEWEST_CHANGES = 100
PAIRED_CHANGES = 12
MOST_PASSES = 30


def search(problem: Problem) -> Ints:
    """Return each device's edge, or DETACHED."""
    edges = problem.strongest
    for _ in range(MOST_PASSES):
        promise, need_s = _promise(problem, edges)
        singles = _singles(edges, promise)
        found = problem.solve(np.vstack([edges, singles])).objective
        order = np.argsort(-found[1:], kind="stable")
        singles, helping = singles[order], int((found[1:] > found[0]).sum())
        candidates = np.vstack(
            [
                edges,
                *_combined(edges, singles, helping),
                *_runs(problem, edges, promise, need_s),
            ]
        )
        objective = problem.solve(candidates).objective
        best = int(objective.argmax())
        if objective[best] <= objective[0] + 1e-12 * abs(objective[best]):
            break
        edges = candidates[best]
    return edges


def _singles(edges: Ints, promise: Floats) -> Ints:
    """Return the associations in which one device joins, leaves or moves."""
    count = max(FEWEST_CHANGES, CELLS_PER_PASS // len(edges))
    ranked = np.argsort(-promise, axis=None)[: min(count, np.isfinite(promise).sum())]
    devices, options = np.unravel_index(ranked, promise.shape)
    singles = np.tile(edges, (len(ranked), 1))
    singles[np.arange(len(ranked)), devices] = options + DETACHED
    return singles


def _combined(edges: Ints, singles: Ints, helping: int) -> list[Ints]:
    """Return pairs of the best changes, which include swaps, and the helping ones piled up."""
    first, second = np.triu_indices(min(PAIRED_CHANGES, len(singles)))
    pairs = np.where(singles[first] != edges, singles[first], singles[second])
    changed = singles[:helping] != edges
    best_change = np.vstack([changed, np.ones(len(edges), bool)]).argmax(0)
    options = np.vstack([singles[:helping], edges])[best_change, np.arange(len(edges))]
    return [pairs, np.where(best_change < _lengths(max(helping, 1)), options, edges)]


def _runs(problem: Problem, edges: Ints, promise: Floats, need_s: Floats) -> list[Ints]:
    """Change many devices at once: the most promising, the slowest, or the quickest left out.

    A large fleet then settles in a few passes. It also gets past a tie for slowest, where no one
    device's leaving helps.
    """

    def leading(keys: Floats) -> Bools:
        return keys.argsort().argsort() < _lengths(len(edges))

    attached, hope = edges != DETACHED, promise.max(1)
    quickest_out = leading(np.where(attached, np.inf, need_s)) & ~attached
    return [
        np.where(leading(-hope) & (hope > 0), promise.argmax(1) + DETACHED, edges),
        np.where(leading(-need_s * attached), DETACHED, edges),
        np.where(quickest_out, problem.strongest, edges),
    ]


def _lengths(most: int) -> Floats:
    return np.unique(np.geomspace(1, most, 12).round())[:, None]


def _promise(problem: Problem, edges: Ints) -> tuple[Floats, Floats]:
    """Estimate what each change [device, 1 + edge] would gain, with all else held still.

    Also return the least time that each device needs at its edge, or else at its best.
    """
    attached, devices = edges != DETACHED, np.arange(len(edges))
    size_bytes, fastest_s = problem.size_bytes[:, None], problem.compute_s[:, None]
    rate_mbps = problem.uplink.rate_mbps(problem.link_mbps, 1 / max(attached.sum(), 1))
    upload_s = transfer_s(size_bytes, rate_mbps)
    download_s = transfer_s(size_bytes, problem.link_mbps)
    if problem.broadcast:
        serves = edges[:, None] == np.arange(download_s.shape[1])
        download_s = np.maximum(download_s, (download_s * serves).max(0))
    need_s = download_s + upload_s + problem.lead_s[:, None] + fastest_s
    own_s = np.where(attached, need_s[devices, edges], need_s.min(1))

    times_s = problem.solve(edges[None]).time_s[0]
    round_s = np.full(len(edges), times_s.max())
    slowest = (own_s * attached).argmax()
    round_s[slowest] = np.delete(own_s * attached, slowest).max(initial=0)
    compute_s = fastest_s + problem.stretch * np.maximum(round_s[:, None] - need_s, 0)
    energy_j = phases_energy_j(
        download_s, compute_s, upload_s, fastest_s / compute_s, problem.hardware
    )
    worth = problem.gain[:, None] - problem.energy_price[:, None] * energy_j
    worth -= problem.time_price * np.maximum(need_s - round_s[:, None], 0)
    worth = np.hstack([np.zeros((len(edges), 1)), np.where(problem.link_mbps > 0, worth, -np.inf)])
    promise = worth - worth[devices, edges - DETACHED][:, None]
    promise[devices, edges - DETACHED] = -np.inf
    return promise, own_s
