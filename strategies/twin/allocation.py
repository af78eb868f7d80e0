"""Shares out the band: a multiple-choice knapsack, solved exactly by dynamic programming."""

import numpy as np

from twins.base.arrays import Floats, Ints

LEFT_OUT = -1


def solve_knapsack(values: Floats, costs: Ints, capacity: int) -> Ints:
    """Pick at most one option [device, option] for each device, to maximise the total value with
    total cost within `capacity`. Return each pick, or LEFT_OUT. Minus infinity forbids an option.
    """
    costs = np.broadcast_to(costs, values.shape)
    best = np.zeros(capacity + 1)  # The best total so far, by capacity.
    picks = np.empty((len(values), capacity + 1), np.int16)
    for device, (row_values, row_costs) in enumerate(zip(values, costs, strict=True)):
        totals = np.full((len(row_values) + 1, capacity + 1), -np.inf)
        totals[0] = best
        for option in np.flatnonzero((row_values > -np.inf) & (row_costs <= capacity)):
            cost = row_costs[option]
            totals[option + 1, cost:] = best[: capacity + 1 - cost] + row_values[option]
        picks[device], best = totals.argmax(0) - 1, totals.max(0)
    chosen = np.empty(len(values), np.int64)
    for device in reversed(range(len(values))):
        chosen[device] = picks[device, capacity]
        if chosen[device] != LEFT_OUT:
            capacity -= int(costs[device, chosen[device]])
    return chosen


def least_pruning(needed_shares: Floats, pruning_ratios: Floats) -> tuple[Ints, Floats]:
    """Give every device a level and a share, with the least total pruning that the band allows.

    `needed_shares` is [device, level], most pruned first. A device that cannot make the deadline
    at all, or only on more of the band than is there, gets the first level and an equal share.
    """
    count = len(needed_shares)
    floor = needed_shares[:, 0]
    if not floor.sum() <= 1:
        floor = np.where(np.isfinite(floor), floor, 1 / count)
        floor = floor if floor.sum() <= 1 else np.minimum(floor, 1 / count)
    units = max(2000, 20 * count)
    extra = np.ceil(np.clip(needed_shares - floor[:, None], 0, 2) * units).astype(np.int64)
    gains = np.broadcast_to(pruning_ratios[0] - pruning_ratios, extra.shape)
    levels = solve_knapsack(gains, extra, max(0, int((1 - floor.sum()) * units))).clip(0)
    shares = np.where(levels > 0, needed_shares[np.arange(count), levels], floor)
    return levels, shares / shares.sum()
