"""Finds each simulated device's own part of the test set."""

import numpy as np

from dtfl_flower.data.datasets import Dataset
from dtfl_flower.data.partitions import Partition
from dtfl_flower.data.targets import strata_of
from twins.base.arrays import Ints
from twins.base.streams import stream

FEWEST_DEALT = 100
"""On fewer, the worst devices would just be the unlucky ones. So devices may share examples."""


def owned_rows(test_codes: Ints, fleet_size: int, devices: Ints) -> dict[int, Ints]:
    """Give each device the test examples of the clients whose training examples it holds."""
    holders = np.where(test_codes < 0, -1, test_codes % fleet_size)
    return {device: np.flatnonzero(holders == device) for device in devices.tolist()}


def dealt_rows(data: Dataset, partition: Partition, devices: Ints, seed: int) -> dict[int, Ints]:
    """Give each device test examples with the labels of its training examples, in the same
    proportions. Each label's examples are a shuffled deck, which starts again when it runs out."""
    strata = strata_of(np.concatenate([data.y_train, data.y_test]))
    trained, tested = strata[: len(data.y_train)], strata[len(data.y_train) :]
    rng, kinds = stream(seed, "held-out examples"), int(strata.max()) + 1
    decks = [rng.permutation(np.flatnonzero(tested == kind)) for kind in range(kinds)]
    sizes, dealt = np.array([len(deck) for deck in decks]), np.zeros(kinds, np.int64)
    share = len(tested) / partition.sizes.sum()
    rows = {}
    for device in devices.tolist():
        mix = np.bincount(trained[partition.indices(device)], minlength=kinds) * (sizes > 0)
        if not mix.any():
            continue
        # A hand in which no example comes twice is at most this large.
        most = (sizes[mix > 0] * mix.sum() / mix[mix > 0]).min()
        count = int(min(max(FEWEST_DEALT, share * mix.sum()), most))
        ends = (mix.cumsum() * count + rng.integers(mix.sum())) // mix.sum()
        counts = np.diff(ends, prepend=0)  # Each is its exact share, rounded up or down by chance.
        hand = (decks[k][(dealt[k] + np.arange(counts[k])) % sizes[k]] for k in counts.nonzero()[0])
        rows[device], dealt = np.concatenate(list(hand)), dealt + counts
    return rows
