"""Decides which jobs of a cohort train together, on one stack of weights."""

import math
from collections.abc import Sequence

import numpy as np

from dtfl_flower.config.learning import TrainingSettings
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.stacked.program import Program

STACK_BYTES = 8 * 2**20
"""How much of weights, optimiser state and activations one stack holds: a share of the cache."""
GPU_STACK_BYTES = 4 * 2**30


def stack_size(program: Program, job: Job, settings: TrainingSettings, on_gpu: bool) -> int:
    copies = 1 + bool(settings.momentum) + bool(job.proximal_mu)
    size_bytes = copies * sum(values.nbytes for values in job.start.values())
    size_bytes += job.batch_width(settings.batch_size) * program.example_bytes
    return max(1, (GPU_STACK_BYTES if on_gpu else STACK_BYTES) // size_bytes)


def split(group: Sequence[int], size: int, lanes: int) -> list[list[int]]:
    """Return even pieces of at most `size`, and as many for each lane."""
    splits = min(math.ceil(len(group) / size / lanes) * lanes, len(group))
    return [piece.tolist() for piece in np.array_split(group, splits)]
