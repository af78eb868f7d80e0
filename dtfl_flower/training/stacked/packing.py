"""Decides which jobs of a cohort train together, on one stack of weights."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from dtfl_flower.config.learning import TrainingSettings
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.stacked.chains import RELUS, Link
from dtfl_flower.training.stacked.dual import pays_off

STACK_BYTES = 16 * 2**20
"""How much of weights, optimiser state and inputs one stack holds: about a processor's cache."""
MOST_CONVOLVED, MOST_CONVOLVED_EXAMPLES = 16, 512
MOST_PADDING_BYTES = 2.5 * 2**20
"""A step on this much of weights takes about as long as Python does over a step."""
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
        # Weight decay would take the first layer out of the span of the examples.
        self._may_go_dual = kinds[:1] == ["dense"] and not settings.weight_decay
        # In such a chain, a unit whose weights are all zero does nothing and stays so.
        self._pads = self._stacks and all(
            link.kind in ("dense", "flatten") or link.function in RELUS for link in chain
        )

    def goes_dual(self, job: Job) -> bool:
        count = len(job.examples)
        passes = job.steps * job.batch_width(self._settings.batch_size) / count
        return self._may_go_dual and pays_off(count, self._features, passes)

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
        """Group jobs by rule and shapes. A few narrow ones join wider ones, which lead the list."""
        alike: defaultdict[tuple[object, object], list[int]] = defaultdict(list)
        for key, job in jobs.items():
            rule = job.proximal_mu, job.classes is None, self.goes_dual(job)
            alike[rule, tuple(values.shape for values in job.start.values())].append(key)
        groups: list[list[int]] = []
        hosts: dict[object, list[int]] = {}
        for kind in sorted(alike, key=lambda kind: -_weight_bytes(jobs[alike[kind][0]])):
            group, host = alike[kind], hosts.get(kind[0])
            if host and self._pads:
                padding = _weight_bytes(jobs[host[0]]) - _weight_bytes(jobs[group[0]])
                if len(group) * padding <= MOST_PADDING_BYTES:
                    host += group
                    continue
            groups.append(group)
            hosts[kind[0]] = group
        return groups

    def _stack_size(self, job: Job) -> int:
        if not self._stacks:
            return 1
        copies = 1 + bool(self._settings.momentum) + bool(job.proximal_mu)
        width = job.batch_width(self._settings.batch_size)
        batch_bytes = (len(job.examples) if self.goes_dual(job) else width) * self._example_bytes
        size_bytes = copies * _weight_bytes(job) + batch_bytes
        if self._on_gpu:
            size_bytes += self.convolves * GPU_ACTIVATION_FACTOR * batch_bytes
            return max(1, GPU_STACK_BYTES // size_bytes)
        size = STACK_BYTES // size_bytes
        if self.convolves:
            size = min(size, MOST_CONVOLVED, MOST_CONVOLVED_EXAMPLES // width)
        return max(2, size)
