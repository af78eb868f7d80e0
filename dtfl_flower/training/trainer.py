"""Local training for a cohort of any size: cuts it into pieces, and chooses how each trains."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.calling import in_mode
from dtfl_flower.tasks.models.copying import copy_model, has_hooks
from dtfl_flower.tasks.models.frozen import Frozen
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.processors import (
    full_precision,
    in_lanes,
    lanes,
    processor_named,
    seeded,
)
from dtfl_flower.tasks.task import Task
from dtfl_flower.training.algorithms.correction import Corrected
from dtfl_flower.training.batches import Feed, batches_of
from dtfl_flower.training.descent import Learners, Stop, descend, summarise
from dtfl_flower.training.jobs import Job, Trained
from dtfl_flower.training.single import SingleDevice
from dtfl_flower.training.stacked import packing
from dtfl_flower.training.stacked.products import fastest_for
from dtfl_flower.training.stacked.program import Program
from dtfl_flower.training.stacked.stack import Stack
from dtfl_flower.training.stacked.tracing import program_of
from dtfl_flower.training.trials import draws_at_random, takes_channels_last

WIDTH_STEP = 16
"""Each new shape has its convolutions compiled anew, so batches are padded to such steps."""


@dataclass(frozen=True)
class _Piece:
    positions: list[int]
    program: Program | None
    """Without one, it is a single job."""


class Trainer:
    """Trains jobs of any mix of widths, data sizes and step counts."""

    def __init__(
        self,
        model: nn.Module,
        x: np.ndarray,
        y: np.ndarray,
        settings: TrainingSettings,
        task: Task = CLASSIFICATION,
    ) -> None:
        self.model, self.settings, self.task = model, settings, task
        self._processor = processor_named(settings.device)
        self._data = (
            torch.from_numpy(x).to(self._processor),
            torch.from_numpy(y).to(self._processor),
        )
        self._x, self._y, self.frozen = x, y, Frozen(model, task.exchanged(model))
        self._programs: dict[object, Program | None] = {}

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """Return a trainer with other settings, which shares this one's model and data."""
        if not values:
            return self
        other = copy.copy(self)
        other.settings = self.settings.model_copy(update=values)
        return other

    def train(self, jobs: Sequence[Job], stop: Stop = None) -> Iterator[Trained]:
        """Yield the cohort piece by piece. `stop(steps done)` can end training early.

        A job gets back the tensors that it starts from. Frozen ones that it lacks are the model's.
        """
        asked, jobs = jobs, [self._with_scoring_steps(job) for job in self._with_cut_frozen(jobs)]
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for position, job in enumerate(jobs):
            if job.steps and len(job.examples):
                own = tuple(job.start) if self.frozen.tensors else ()
                groups[job.proximal_mu, job.only_scores, _form_of(job), own].append(position)
            else:
                arrays = {name: values[None] for name, values in asked[position].start.items()}
                yield Trained([position], arrays, np.zeros(1, int), *np.zeros((3, 1)))
        alike = [_Piece(group, self._program(jobs[group[0]])) for group in groups.values()]
        several, stacked = sum(map(len, groups.values())) > 1, all(each.program for each in alike)
        # Lanes cannot share the global generator. A single job would not repay the trials.
        count = lanes(self._processor) if several and (stacked or not self._draws) else 1
        channels_last = several and not stacked and self._channels_last
        pieces = self._pieces(alike, jobs, count)

        def train_piece(piece: _Piece) -> Trained:
            own = [jobs[position] for position in piece.positions]
            trained = self._train(piece, own, stop, channels_last, alone=count == 1)
            self.frozen.require_unchanged()
            names = asked[piece.positions[0]].start
            return replace(trained, arrays={name: trained.arrays[name] for name in names})

        with fastest_for(self._multiply_adds(pieces, jobs)):
            yield from in_lanes(train_piece, pieces, count)

    def _with_scoring_steps(self, job: Job) -> Job:
        if not (job.only_scores and job.steps and len(job.examples)):
            return job
        width = job.batch_width(self.settings.batch_size)
        return replace(job, steps=math.ceil(len(job.examples) / width))

    def _with_cut_frozen(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """What a mask leaves of a frozen tensor is that job's own, and takes room in its stack."""
        if not self.frozen.tensors:
            return jobs
        cut_by, starts = cache(self.frozen.cut_by), {id(job.start): job.start for job in jobs}
        start_of = cache(lambda key, mask: cut_by(mask) | starts[key])
        return [
            replace(job, start=start_of(id(job.start), job.mask)) if job.mask else job
            for job in jobs
        ]

    def _multiply_adds(self, pieces: list[_Piece], jobs: Sequence[Job]) -> int:
        """Return about how large the products of a stack's step are."""
        firsts = [(len(p.positions), jobs[p.positions[0]]) for p in pieces if p.program]
        return sum(
            devices
            * job.batch_width(self.settings.batch_size)
            * (job.size + self._shared_size(job))
            for devices, job in firsts
        ) // max(len(pieces), 1)

    def _shared_size(self, job: Job) -> int:
        return sum(t.numel() for name, t in self.frozen.tensors.items() if name not in job.start)

    def _examples(self, count: int) -> Tensor:
        return torch.from_numpy(np.resize(self._x[:count], (count, *self._x.shape[1:])))

    def _program(self, job: Job) -> Program | None:
        """The whole model is watched on batches of several sizes, and a sub-model on one."""
        size = self.settings.batch_size
        if size not in self._programs:
            batches = [self._examples(each) for each in {1, 2, size}]
            whole, hooked = in_mode(copy_model(self.model), True), has_hooks(self.model)
            self._programs[size] = None if hooked else program_of(whole, self.task, batches)
        if not (job.mask and self._programs[size]):
            return self._programs[size]
        if (form := _form_of(job)) not in self._programs:
            narrow = in_mode(shrink(self.model, job.mask, job.scaling), True)
            self._programs[form] = program_of(narrow, self.task, [self._examples(2)])
        return self._programs[form]

    @cached_property
    def _draws(self) -> bool:
        return draws_at_random(self.model, self.task, self._examples(2))

    @cached_property
    def _channels_last(self) -> bool:
        return takes_channels_last(self.model, self.task, self._examples(2))

    def _pieces(self, groups: list[_Piece], jobs: Sequence[Job], lanes: int) -> list[_Piece]:
        """The pieces, and the jobs in each, are longest first."""
        pieces, on_gpu = [], self._processor.type == "cuda"
        all_steps = sum(jobs[at].steps for group in groups for at in group.positions)
        for group in groups:
            size, steps = 1, {at: jobs[at].steps for at in group.positions}
            if group.program:
                widest = max((jobs[at] for at in steps), key=lambda job: len(job.examples))
                size = packing.stack_size(group.program, widest, self.settings, on_gpu)
            own_lanes = math.ceil(lanes * sum(steps.values()) / all_steps)
            pieces += [_Piece(own, group.program) for own in packing.split(steps, size, own_lanes)]
        return sorted(pieces, key=lambda piece: -sum(jobs[at].steps for at in piece.positions))

    def _train(
        self, piece: _Piece, jobs: list[Job], stop: Stop, channels_last: bool, alone: bool
    ) -> Trained:
        rows, first = (
            batches_of(jobs, self.settings.batch_size, self.task.batches, self._y),
            jobs[0],
        )
        starts = [job.start for job in jobs]
        turned = channels_last and not piece.program
        layout = torch.channels_last if turned else torch.preserve_format
        shared = self.frozen.shared(self._processor, first.start, layout)
        learners: Learners
        with ExitStack() as borrowed:
            if alone:  # Lanes would change the whole process's settings under each other.
                borrowed.enter_context(full_precision())
            if piece.program:
                rngs = [job.rng for job in jobs]
                learners = Stack(piece.program, starts, self._processor, rngs, shared)
            else:
                seed = int(first.rng.integers(2**63))
                if alone:
                    borrowed.enter_context(seeded(self._processor, seed))
                model = shrink(self.model, first.mask, first.scaling, shared=shared)
                if channels_last:
                    model.to(memory_format=torch.channels_last)
                learners = SingleDevice(model, self.task, starts[0], self._processor)
            objective = self.task.objective(jobs, self._processor)
            optimiser = self.task.optimiser(learners.weights, self.settings, first.proximal_mu)
            if any(corrections := [job.correction for job in jobs]):
                optimiser = Corrected(optimiser, learners, corrections)
            width_step = WIDTH_STEP if piece.program and piece.program.convolves else 1
            feed = Feed(*self._data, self.task.augment, [job.rng for job in jobs])
            if first.only_scores:
                borrowed.enter_context(torch.no_grad())
            stepper = None if first.only_scores else optimiser
            done = descend(learners, objective, stepper, feed, rows, width_step, stop)
        figures = summarise(*done, [len(job.examples) for job in jobs])
        return Trained(piece.positions, learners.arrays(), *figures, seen=(rows, done[0]))


def _form_of(job: Job) -> object:
    """Jobs of the same form run the same sub-model, though they may keep other units."""
    return job.mask and (job.scaling, *job.mask.shapes.values())
