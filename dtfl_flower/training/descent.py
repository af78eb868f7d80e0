"""The steps of local training, for devices that train together."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dtfl_flower.tasks.optimisers import Gradient, Optimiser
from dtfl_flower.tasks.task import Objective
from dtfl_flower.training.batches import Feed
from twins.base.arrays import Arrays, Floats, Ints

OORT_BATCH_WEIGHT = 0.2

Stop = Callable[[int], bool] | None


class Learners(Protocol):
    """Some devices' models. Every tensor has the devices on its first axis."""

    weights: list[Tensor]
    names: list[str]
    """Of the weights."""

    def outputs(self, x: Tensor, counts: Ints) -> list[Tensor]:
        """Run the first devices on a batch each, of which `counts` examples are not padding."""

    def gradients(self, loss: Tensor) -> Sequence[Gradient]:
        """Return one for each of the weights."""

    def arrays(self) -> Arrays: ...


def descend(
    learners: Learners,
    objective: Objective,
    optimiser: Optimiser | None,
    feed: Feed,
    rows: Ints,
    width_step: int,
    stop: Stop,
) -> tuple[Floats, Ints]:
    """Return the losses, [step, device, example], and the batch sizes, [step, device].

    `rows` is from `batches_of`, and the devices that still train are always its first. Batches are
    padded to a multiple of `width_step`. Without an optimiser, the weights stay as they are."""
    x, real = feed.x, rows >= 0
    counts = real.sum(2)
    shares = torch.from_numpy(real / np.maximum(counts, 1, dtype=np.float32)[..., None]).to(
        x.device
    )
    # A device pads with an example of its own, as another's might not be finite.
    indices = torch.from_numpy(np.where(real, rows, rows[0, :, :1])).to(x.device)
    losses = torch.zeros_like(shares)
    widths = (-(-counts.max(1) // width_step) * width_step).clip(max=counts.max())
    extents = zip((counts > 0).sum(1).tolist(), widths.tolist(), strict=True)
    for step, (devices, width) in enumerate(extents):
        batch = step, slice(devices), slice(width)
        inputs, targets = feed.batch(indices[batch], counts[step, :devices])
        outputs = learners.outputs(inputs, counts[step, :devices])
        reported, minimised = objective(outputs, targets)
        losses[batch] = reported.detach()
        # Passing the shares to autograd instead would import SymPy, a second on every message.
        if optimiser is not None:
            optimiser.step(learners.gradients((minimised * shares[batch]).sum()), devices)
        if stop and stop(step + 1):
            counts[step + 1 :] = 0
            break
    return np.where(real, losses.cpu().numpy().astype(float), 0), counts


@np.errstate(invalid="ignore", over="ignore")  # The server judges training that diverges.
def summarise(
    losses: Floats, counts: Ints, sizes: list[int]
) -> tuple[Ints, Floats, Floats, Floats]:
    """Return the steps, and the mean, squared and first losses.

    The squared loss is Oort's: a moving average over the first epoch's batches."""
    counted = (counts > 0) & (counts.cumsum(0) <= sizes)
    later_batches = counted.sum(0) - counted.cumsum(0)
    weights = counted * (1 - OORT_BATCH_WEIGHT) ** later_batches
    weights[1:] *= OORT_BATCH_WEIGHT
    squares = (weights * np.square(losses).sum(2) / np.maximum(counts, 1)).sum(0)
    sums = losses.sum(2)
    return (counts > 0).sum(0), sums.sum(0) / counts.sum(0), squares, sums[0] / counts[0]
