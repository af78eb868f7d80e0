"""Which examples devices train on in each step, and in what form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from dtfl_flower.tasks.task import Augmenter, Batcher
from dtfl_flower.training.jobs import Job
from twins.base.arrays import Ints


def batches_of(
    jobs: Sequence[Job], batch_size: int, own: Batcher | None = None, y: np.ndarray | None = None
) -> Ints:
    """Return rows of the training set, [step, device, example], padded with -1.

    Each epoch is a fresh shuffle, unless it is a single batch or the task has its `own` batches."""
    widths = [job.batch_width(batch_size) for job in jobs]
    rows = np.full((max(job.steps for job in jobs), len(jobs), max(widths)), -1)
    for device, (job, width) in enumerate(zip(jobs, widths, strict=True)):
        if own and y is not None:
            for step, batch in enumerate(islice(_epochs(own, job, width, y), job.steps)):
                rows[step, device, : len(batch)] = job.examples[batch]
            continue
        count = len(job.examples)
        per_epoch = -(-count // width)
        epochs = np.empty((-(-job.steps // per_epoch), per_epoch * width), int)
        epochs[:, :count], epochs[:, count:] = job.examples, -1
        for epoch in range(len(epochs) if per_epoch > 1 else 0):
            job.rng.shuffle(epochs[epoch, :count])
        rows[: job.steps, device, :width] = epochs.reshape(-1, width)[: job.steps]
    return rows


def _epochs(own: Batcher, job: Job, width: int, y: np.ndarray) -> Iterator[Ints]:
    targets = y[job.examples]
    while True:
        yield from own(targets, width, job.rng)


@dataclass(frozen=True)
class Feed:
    """The training set, for devices that train together."""

    x: Tensor
    y: Tensor
    augment: Augmenter | None = None
    rngs: Sequence[np.random.Generator] = ()

    def batch(self, indices: Tensor, counts: Ints) -> tuple[Tensor, Tensor]:
        """Return inputs and targets, [device, example, ...]. After `counts` comes padding."""
        rows = indices.flatten()
        x, y = (each.index_select(0, rows).unflatten(0, indices.shape) for each in (self.x, self.y))
        if not self.augment:
            return x, y
        inputs, targets = [], []
        for device, count in enumerate(counts.tolist()):
            own_x, own_y = self.augment(x[device, :count], y[device, :count], self.rngs[device])
            padded = torch.arange(x.shape[1], device=x.device).clamp(max=count - 1)
            inputs.append(own_x[padded])
            targets.append(own_y[padded])
        return torch.stack(inputs), torch.stack(targets)
