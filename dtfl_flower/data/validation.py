"""The training examples that the server keeps for itself, to judge updates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dtfl_flower.data.partitions import Partition
from strategies.incentives.settings import IncentiveSettings
from twins.base.arrays import Bools, Ints
from twins.base.streams import stream

LARGEST_SHARE = 0.1


def validation_rows(examples: int, settings: IncentiveSettings, seed: int) -> Ints:
    count = min(settings.validation_examples, int(np.ceil(LARGEST_SHARE * examples)))
    return stream(seed, "validation").choice(examples, count, replace=False)


def without_validation(
    split: Partition, examples: int, settings: IncentiveSettings, seed: int
) -> Partition:
    if settings.scheme == "none":
        return split
    given = np.ones(examples, bool)
    given[validation_rows(examples, settings, seed)] = False
    return _Remainder(split, given)


@dataclass(frozen=True)
class _Remainder:
    split: Partition
    given: Bools

    @cached_property
    def sizes(self) -> Ints:
        return np.array([len(self.indices(device)) for device in range(len(self.split.sizes))])

    def indices(self, device: int) -> Ints:
        rows = self.split.indices(device)
        return rows[self.given[rows]]
