"""A device's side of PyramidFL: it reports how far all of its weights moved, sent or not."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from dtfl_flower.training.descent import Stop
from dtfl_flower.training.errands.errand import Train
from dtfl_flower.training.jobs import Job, Trained
from strategies.channels.orders import Orders


def with_update_norm(
    model: nn.Module, train: Train, orders: Orders, jobs: Sequence[Job], stop: Stop
) -> Iterator[Trained]:
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    for trained in train(jobs, stop):
        for place, position in enumerate(trained.positions):
            start = jobs[position].start
            with np.errstate(invalid="ignore", over="ignore"):  # The server judges what diverges.
                norms = [np.linalg.norm(trained.arrays[n][place] - start[n]) for n in names]
                trained.says(place, update_norm=float(np.linalg.norm(norms)))
        yield trained
