"""Local training: the one update rule, for a cohort of any size."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.learning.cohorts import (
    Batch,
    Cohort,
    Gradient,
    SingleDevice,
    StackedCohort,
    add_gradient,
    can_stack,
)
from dtfl_flower.learning.dual import DualLayer, gram_cache, pays_off
from dtfl_flower.learning.processors import full_precision, in_lanes, lanes, processor_named, seeded
from dtfl_flower.learning.settings import TrainingSettings
from dtfl_flower.learning.shrinking import shrink
from strategies.masks import Mask
from twins.state import Bools, Floats, Ints
from twins.storage import Arrays

STACK_BYTES = 16 * 2**20
"""How much of weights, optimiser state and inputs one stack holds: about a processor's cache."""
MOST_CONVOLVED = 16
WIDTH_STEP = 16
GPU_STACK_BYTES = 2 * 2**30
GPU_ACTIVATION_FACTOR = 32
"""About how many times the size of their input a convolutional net's activations take."""
OORT_BATCH_WEIGHT = 0.2


@dataclass(frozen=True)
class Job:
    """One device's training."""

    start: Arrays
    examples: Ints
    """Its rows of the training set."""
    steps: int
    rng: np.random.Generator
    mask: Mask | None = None
    scaling: float = 0.0
    proximal_mu: float = 0.0
    classes: Bools | None = None
    """If set, the loss sees only these classes' logits."""
    full_batch: bool = False
    flip_around: int | None = None
    """If set, it trains on this less each label."""

    def batch_width(self, batch_size: int) -> int:
        return len(self.examples) if self.full_batch else min(batch_size, len(self.examples))


@dataclass(frozen=True)
class Trained:
    arrays: Arrays
    steps: int
    loss: float
    """The mean over all the examples trained on."""
    squared_loss: float
    first_loss: float


def batches_of(job: Job, batch_size: int) -> Ints:
    """Return positions in its examples, [step, example], padded with -1.

    Each epoch is a fresh shuffle, unless it is a single batch."""
    count = len(job.examples)
    width = job.batch_width(batch_size)
    per_epoch = -(-count // width)
    positions = np.full((-(-job.steps // per_epoch), per_epoch * width), -1)
    for epoch in positions:
        epoch[:count] = job.rng.permutation(count) if per_epoch > 1 else np.arange(count)
    return positions.reshape(-1, width)[: job.steps]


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
            weight = self._weights[index][:devices]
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
        self._stacks = can_stack(model)
        self._convolves = any(isinstance(m, nn.Conv2d | nn.MaxPool2d) for m in model.modules())
        self._grams = gram_cache(self._x)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._processor)

    def train(
        self, jobs: Sequence[Job], stop: Callable[[int], bool] | None = None
    ) -> Iterator[tuple[int, Trained]]:
        """Yield each job's position and result. `stop(steps done)` can end training early."""
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for position, job in enumerate(jobs):
            if job.steps and len(job.examples):
                shapes = tuple(values.shape for values in job.start.values())
                rule = job.scaling, job.proximal_mu, job.classes is None
                alike[shapes, rule, not stop and self._goes_dual(job)].append(position)
            else:
                yield position, Trained(job.start, 0, 0.0, 0.0, 0.0)
        count = lanes(self._processor) if self._stacks else 1
        pieces: list[list[int]] = []
        for positions in alike.values():
            # Longest first, so that the devices still training are always the first of a stack.
            positions.sort(key=lambda position: -jobs[position].steps)
            size = self._stack_size(jobs[positions[0]])
            splits = min(math.ceil(len(positions) / size / count) * count, len(positions))
            pieces += [piece.tolist() for piece in np.array_split(positions, splits)]
        pieces.sort(key=lambda piece: -sum(jobs[position].steps for position in piece))
        with full_precision():
            done = list(
                in_lanes(
                    lambda piece: self._train_piece([jobs[p] for p in piece], stop), pieces, count
                )
            )
        for piece, results in zip(pieces, done, strict=True):
            yield from zip(piece, results, strict=True)

    def _goes_dual(self, job: Job) -> bool:
        """Weight decay would take the first layer out of the span of the examples."""
        dense = self._stacks and not self._convolves and not self.settings.weight_decay
        count = len(job.examples)
        return dense and pays_off(
            count, self._x[0].numel(), job.steps * job.batch_width(self.settings.batch_size) / count
        )

    def _stack_size(self, job: Job) -> int:
        if not self._stacks:
            return 1
        copies = 1 + bool(self.settings.momentum) + bool(job.proximal_mu)
        held = (
            len(job.examples) if self._goes_dual(job) else job.batch_width(self.settings.batch_size)
        )
        batch_bytes = held * self._x[0].nbytes
        size_bytes = copies * sum(values.nbytes for values in job.start.values()) + batch_bytes
        if self._processor.type == "cuda":
            return max(
                1,
                GPU_STACK_BYTES
                // (size_bytes + self._convolves * GPU_ACTIVATION_FACTOR * batch_bytes),
            )
        size = max(2, STACK_BYTES // size_bytes)
        return min(size, MOST_CONVOLVED) if self._convolves else size

    def _train_piece(self, jobs: list[Job], stop: Callable[[int], bool] | None) -> list[Trained]:
        batches = [batches_of(job, self.settings.batch_size) for job in jobs]
        positions = np.full((jobs[0].steps, len(jobs), max(b.shape[1] for b in batches)), -1)
        for device, own in enumerate(batches):
            positions[: len(own), device, : own.shape[1]] = own
        first = jobs[0]
        if self._stacks:
            dual = None
            if not stop and self._goes_dual(first):
                dual = DualLayer(self._x, [job.examples for job in jobs], self._grams)
            starts = [job.start for job in jobs]
            cohort = StackedCohort(self.model, starts, first.scaling, self._processor, dual)
            return self._descend(cohort, positions, jobs, stop)
        with seeded(self._processor, int(first.rng.integers(2**63))):
            model = shrink(self.model, first.mask, first.scaling)
            return self._descend(
                SingleDevice(model, first.start, self._processor), positions, jobs, stop
            )

    @np.errstate(invalid="ignore", over="ignore")  # The server judges training that diverges.
    def _descend(
        self, cohort: Cohort, positions: Ints, jobs: list[Job], stop: Callable[[int], bool] | None
    ) -> list[Trained]:
        real = positions >= 0
        counts = real.sum(2)
        shares = self._tensor((real / np.maximum(counts, 1)[..., None]).astype(np.float32))
        positions = positions.clip(0)
        rows = [job.examples[positions[:, device]] for device, job in enumerate(jobs)]
        indices, places = self._tensor(np.stack(rows, 1)), self._tensor(positions)
        labels = self._y[indices]
        for device, job in enumerate(jobs):
            if job.flip_around is not None:
                labels[:, device] = job.flip_around - labels[:, device]
        losses = torch.zeros_like(shares)
        held = [job.classes for job in jobs if job.classes is not None]
        classes = self._tensor(np.array(held)[:, None]) if held else None
        optimiser = Sgd(cohort.weights, self.settings, jobs[0].proximal_mu)
        widths = counts.max(1)
        if self._stacks and self._convolves:  # Each new shape has its convolutions compiled anew.
            widths = (-(-widths // WIDTH_STEP) * WIDTH_STEP).clip(max=widths.max())
        extents = zip((counts > 0).sum(1).tolist(), widths.tolist(), strict=True)
        for step, (devices, width) in enumerate(extents):
            batch = step, slice(devices), slice(width)
            kept = None if classes is None else classes[:devices]
            losses[batch], gradients = cohort.gradients(
                Batch(self._x, indices[batch], places[batch], labels[batch], shares[batch], kept)
            )
            optimiser.step(gradients, devices)
            if stop and stop(step + 1):
                counts[step + 1 :] = 0
                break
        per_example = losses.cpu().double().numpy() * real
        mean_losses = per_example.sum((0, 2)) / counts.sum(0)
        squares = _first_epoch_squares(per_example, counts, [len(job.examples) for job in jobs])
        columns = (
            cohort.arrays(),
            (counts > 0).sum(0).tolist(),
            mean_losses.tolist(),
            squares.tolist(),
            (per_example[0].sum(1) / counts[0]).tolist(),
        )
        return [Trained(*values) for values in zip(*columns, strict=True)]


def _first_epoch_squares(losses: Floats, counts: Ints, sizes: list[int]) -> Floats:
    """Return Oort's moving average, over the first epoch's batches, of the mean squared loss."""
    counted = (counts > 0) & (counts.cumsum(0) <= sizes)
    later_batches = counted.sum(0) - counted.cumsum(0)
    weights = counted * (1 - OORT_BATCH_WEIGHT) ** later_batches
    weights[1:] *= OORT_BATCH_WEIGHT
    return np.asarray((weights * np.square(losses).sum(2) / np.maximum(counts, 1)).sum(0))
