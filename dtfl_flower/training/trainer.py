"""Local training: the one update rule, for a cohort of any size."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.config.learning import TrainingSettings
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import shapes_of
from dtfl_flower.tasks.processors import (
    full_precision,
    in_lanes,
    lanes,
    processor_named,
    seeded,
)
from dtfl_flower.training.jobs import Job, Trained, batches_of
from dtfl_flower.training.stacked.chains import chain_of
from dtfl_flower.training.stacked.cohorts import (
    Batch,
    Cohort,
    Gradient,
    SingleDevice,
    StackedCohort,
    add_gradient,
)
from dtfl_flower.training.stacked.packing import Packer
from dtfl_flower.training.trials import draws_at_random, takes_channels_last
from twins.base.arrays import Floats, Ints

WIDTH_STEP = 16
OORT_BATCH_WEIGHT = 0.2

Stop = Callable[[int], bool] | None


class Sgd:
    """PyTorch's SGD with momentum and weight decay, plus FedProx's pull towards the start."""

    def __init__(
        self, weights: list[Tensor], settings: TrainingSettings, proximal_mu: float
    ) -> None:
        self._weights, self._settings, self._mu = weights, settings, proximal_mu
        self._velocities = [torch.zeros_like(w) for w in weights if settings.momentum]
        self._starts = [weight.clone() for weight in weights if proximal_mu]

    def step(self, gradients: Sequence[Gradient], devices: int) -> None:
        rate, momentum = self._settings.learning_rate, self._settings.momentum
        pull = self._settings.weight_decay + self._mu
        for index, gradient in enumerate(gradients):
            weight = self._weights[index]
            if devices < weight.shape[0]:
                weight = weight[:devices]
            # Without momentum, the terms go straight into the weights.
            target, factor = weight, -rate
            if momentum:
                target, factor = self._velocities[index][:devices].mul_(momentum), 1.0
            if pull:
                target.add_(weight, alpha=factor * pull)
            if self._mu:
                target.add_(self._starts[index][:devices], alpha=-factor * self._mu)
            add_gradient(target, gradient, factor)
            if momentum:
                weight.add_(target, alpha=-rate)


class Trainer:
    """Trains jobs of any mix of widths, data sizes and step counts."""

    def __init__(
        self, model: nn.Module, x: np.ndarray, y: np.ndarray, settings: TrainingSettings
    ) -> None:
        self.model, self.settings = model, settings
        self._processor = processor_named(settings.device)
        self._x, self._y = self._tensor(x), self._tensor(y)
        self._example = torch.from_numpy(np.resize(x[:2], (2, *x.shape[1:])))
        self._chain = chain_of(model, self._example, training=True) or []
        self._packer = Packer(self._chain, self._x, settings)
        self._shapes = shapes_of(model)

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """Return a trainer with other settings, which shares this one's model and data."""
        if not values:
            return self
        other = copy.copy(self)
        other.settings = self.settings.model_copy(update=values)
        other._packer = Packer(self._chain, self._x, other.settings)
        return other

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._processor)

    @cached_property
    def _uses_lanes(self) -> bool:
        """Dense stacks would wait for Python's lock, and lanes cannot share a global generator."""
        if self._chain:
            return self._packer.convolves
        return not draws_at_random(self.model, self._example)

    @cached_property
    def _channels_last(self) -> bool:
        return takes_channels_last(self.model, self._example)

    def train(self, jobs: Sequence[Job], stop: Stop = None) -> Iterator[Trained]:
        """Yield the cohort piece by piece. `stop(steps done)` can end training early."""
        working = {}
        for position, job in enumerate(jobs):
            if job.steps and len(job.examples):
                working[position] = job
            else:
                arrays = {name: values[None] for name, values in job.start.items()}
                yield Trained([position], arrays, np.zeros(1, int), *np.zeros((3, 1)))
        count = lanes(self._processor) if len(working) > 1 and self._uses_lanes else 1
        pieces = self._packer.pieces(working, count)
        # The trial would cost a node's single job more than it saves.
        channels_last = not self._chain and len(working) > 1 and self._channels_last

        def train_piece(piece: list[int]) -> Trained:
            own = [jobs[position] for position in piece]
            positions = self._positions(own)
            with ExitStack() as borrowed:
                if count == 1:  # Lanes would change the whole process's settings under each other.
                    borrowed.enter_context(full_precision())
                if self._chain:
                    stack = StackedCohort(self._chain, self._shapes, own, self._processor)
                    return self._descend(stack, positions, piece, own, stop)
                (job,) = own
                seed = int(job.rng.integers(2**63))
                if count == 1:
                    borrowed.enter_context(seeded(self._processor, seed))
                model = shrink(self.model, job.mask, job.scaling)
                if channels_last:
                    model.to(memory_format=torch.channels_last)
                device = SingleDevice(model, job.start, self._processor)
                return self._descend(device, positions, piece, own, stop)

        yield from in_lanes(train_piece, pieces, count)

    def _positions(self, jobs: list[Job]) -> Ints:
        """Return [step, device, example]. The devices still training are always the first."""
        batches = [batches_of(job, self.settings.batch_size) for job in jobs]
        positions = np.full((jobs[0].steps, len(jobs), max(b.shape[1] for b in batches)), -1)
        for device, own in enumerate(batches):
            positions[: len(own), device, : own.shape[1]] = own
        return positions

    @np.errstate(invalid="ignore", over="ignore")  # The server judges training that diverges.
    def _descend(
        self, cohort: Cohort, positions: Ints, piece: list[int], jobs: list[Job], stop: Stop
    ) -> Trained:
        real = positions >= 0
        counts = real.sum(2)
        shares = self._tensor((real / np.maximum(counts, 1)[..., None]).astype(np.float32))
        positions = positions.clip(0)
        rows = [job.examples[positions[:, device]] for device, job in enumerate(jobs)]
        indices = self._tensor(np.stack(rows, 1))
        labels = self._y[indices]
        for device, job in enumerate(jobs):
            if job.flip_around is not None:
                labels[:, device] = job.flip_around - labels[:, device]
        losses = torch.zeros_like(shares)
        held = [job.classes for job in jobs if job.classes is not None]
        classes = self._tensor(np.array(held)[:, None]) if held else None
        optimiser = Sgd(cohort.weights, self.settings, jobs[0].proximal_mu)
        widths = counts.max(1)
        if self._packer.convolves:  # Each new shape has its convolutions compiled anew.
            widths = (-(-widths // WIDTH_STEP) * WIDTH_STEP).clip(max=widths.max())
        extents = zip((counts > 0).sum(1).tolist(), widths.tolist(), strict=True)
        for step, (devices, width) in enumerate(extents):
            batch = step, slice(devices), slice(width)
            kept = None if classes is None else classes[:devices]
            losses[batch], gradients = cohort.gradients(
                Batch(self._x, indices[batch], labels[batch], shares[batch], kept)
            )
            optimiser.step(gradients, devices)
            if stop and stop(step + 1):
                counts[step + 1 :] = 0
                break
        per_example = losses.cpu().double().numpy() * real
        mean_losses = per_example.sum((0, 2)) / counts.sum(0)
        squares = _first_epoch_squares(per_example, counts, [len(job.examples) for job in jobs])
        first_losses = per_example[0].sum(1) / counts[0]
        steps = (counts > 0).sum(0)
        return Trained(piece, cohort.arrays(), steps, mean_losses, squares, first_losses)


def _first_epoch_squares(losses: Floats, counts: Ints, sizes: list[int]) -> Floats:
    """Return Oort's moving average, over the first epoch's batches, of the mean squared loss."""
    counted = (counts > 0) & (counts.cumsum(0) <= sizes)
    later_batches = counted.sum(0) - counted.cumsum(0)
    weights = counted * (1 - OORT_BATCH_WEIGHT) ** later_batches
    weights[1:] *= OORT_BATCH_WEIGHT
    return np.asarray((weights * np.square(losses).sum(2) / np.maximum(counts, 1)).sum(0))
