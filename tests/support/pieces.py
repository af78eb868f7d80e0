"""Takes a trainer's pieces apart."""

from types import SimpleNamespace

import numpy as np

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer

FIGURES = ("steps", "loss", "squared_loss", "first_loss")


def by_job(pieces):
    """Return each job's arrays and figures, in the order of the jobs."""
    found = {
        position: SimpleNamespace(
            arrays=piece.arrays_of(place), **{key: getattr(piece, key)[place] for key in FIGURES}
        )
        for piece in pieces
        for place, position in enumerate(piece.positions)
    }
    return [found[position] for position in range(len(found))]


def stacks(model, x, y, mask=None):
    """Say whether several devices train this model in one piece."""
    start = mask.slice(arrays_of(model)) if mask else arrays_of(model)
    jobs = [Job(start, np.arange(2), 1, np.random.default_rng(0), mask) for _ in range(8)]
    return len(next(Trainer(model, x, y, TrainingSettings()).train(jobs)).positions) > 1
