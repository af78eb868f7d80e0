"""Decides which jobs of a cohort train together, on one stack of weights."""

from collections.abc import Mapping

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.stacked.program import Program

STACK_BYTES = 24 * 2**20
"""How much of weights, optimiser state and activations a stack holds: about a processor's cache."""
GPU_STACK_BYTES = 4 * 2**30


def stack_size(program: Program, job: Job, settings: TrainingSettings, on_gpu: bool) -> int:
    kept = (
        3 if settings.optimiser == "adamw" else bool(settings.momentum) + bool(settings.clip_norm)
    )
    copies = 1 + kept + bool(job.proximal_mu) + bool(job.correction)
    size_bytes = (
        4 * copies * job.size + job.batch_width(settings.batch_size) * program.example_bytes
    )
    size = max(1, (GPU_STACK_BYTES if on_gpu else STACK_BYTES) // size_bytes)
    # With a power of two, the devices' channels fill whole vectors.
    return 1 << (size.bit_length() - 1) if program.convolves and not on_gpu else size


def split(steps: Mapping[int, int], size: int, lanes: int) -> list[list[int]]:
    """Cut jobs, longest first, into pieces of at most `size` that keep the lanes equally busy."""
    pieces: list[list[int]] = []
    left, room, share = sum(steps.values()), 0.0, 0.0
    for job in sorted(steps, key=lambda job: -steps[job]):
        if room <= 0 or len(pieces[-1]) == size:
            room = share = share if len(pieces) % lanes else left / lanes
            pieces.append([])
        pieces[-1].append(job)
        left, room = left - steps[job], room - steps[job]
    return pieces
