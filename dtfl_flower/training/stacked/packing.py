"""Decides which jobs of a cohort train together, on one stack of weights."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from dtfl_flower.config.learning import TrainingSettings
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.stacked.chains import Link

STACK_BYTES = 16 * 2**20
"""How much of weights, optimiser state and inputs one stack holds: about a processor's cache."""
MOST_CONVOLVED, MOST_CONVOLVED_EXAMPLES = 16, 512
GPU_STACK_BYTES = 2 * 2**30
GPU_ACTIVATION_FACTOR = 32
"""About how many times the size of their input a convolutional net's activations take."""


def _weight_bytes(job: Job) -> int:
    return sum(values.nbytes for values in job.start.values())


class Packer:
    def __init__(self, chain: list[Link], inputs: Tensor, settings: TrainingSettings) -> None:
        """An empty `chain` stands for a model that cannot be stacked."""
        self._stacks, self._settings, self._on_gpu = bool(chain), settings, inputs.is_cuda
        self._features = math.prod(inputs.shape[1:])
        self._example_bytes = self._features * inputs.element_size()
        kinds = [link.kind for link in chain if link.kind != "flatten"]
        self.convolves = "convolution" in kinds or "pool" in kinds

    def pieces(self, jobs: Mapping[int, Job], lanes: int) -> list[list[int]]:
        """Return the keys of each stack. Stacks, and the jobs in each, are longest first."""
        pieces: list[list[int]] = []
        for group in self._groups(jobs):
            size = self._stack_size(jobs[group[0]])
            group.sort(key=lambda key: -jobs[key].steps)
            splits = min(math.ceil(len(group) / size / lanes) * lanes, len(group))
            pieces += [piece.tolist() for piece in np.array_split(group, splits)]
        return sorted(pieces, key=lambda piece: -sum(jobs[key].steps for key in piece))

    def _groups(self, jobs: Mapping[int, Job]) -> list[list[int]]:
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for key, job in jobs.items():
            shapes = tuple(values.shape for values in job.start.values())
            alike[job.proximal_mu, job.classes is None, shapes].append(key)
        return list(alike.values())

    def _stack_size(self, job: Job) -> int:
        if not self._stacks:
            return 1
        copies = 1 + bool(self._settings.momentum) + bool(job.proximal_mu)
        width = job.batch_width(self._settings.batch_size)
        batch_bytes = width * self._example_bytes
        size_bytes = copies * _weight_bytes(job) + batch_bytes
        if self._on_gpu:
            size_bytes += self.convolves * GPU_ACTIVATION_FACTOR * batch_bytes
            return max(1, GPU_STACK_BYTES // size_bytes)
        size = STACK_BYTES // size_bytes
        if self.convolves:
            size = min(size, MOST_CONVOLVED, MOST_CONVOLVED_EXAMPLES // width)
        return max(2, size)
