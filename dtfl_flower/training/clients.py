"""What devices do with an invitation. One device on a node, or a whole cohort in one process."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from torch import nn

from dtfl_flower.config.learning import TrainingSettings
from dtfl_flower.data.datasets import Dataset
from dtfl_flower.data.partitions import Partition
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import shapes_of
from dtfl_flower.tasks.task import Evaluation
from dtfl_flower.training.evaluation import Evaluator
from dtfl_flower.training.jobs import Job, Trained
from dtfl_flower.training.trainer import Trainer
from strategies.protocol.contract import HELD_CLASSES, LARGEST_REPORT, Instruction, Report, Update
from strategies.protocol.magnitude import keep_largest
from strategies.protocol.wire import from_record, to_record
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Bools, Ints
from twins.base.streams import stream


@dataclass(frozen=True)
class Invitation:
    device: int
    arrays: ArrayRecord
    instruction: Instruction


class Clients:
    """Holds no state between calls: a reply depends on its invitation alone."""

    def __init__(
        self,
        model: nn.Module,
        data: Dataset,
        partition: Partition,
        settings: TrainingSettings,
        seed: int,
    ) -> None:
        self.model, self.data, self.partition = model, data, partition
        self._settings, self._seed = settings, seed
        self._trainer = Trainer(model, data.x_train, data.y_train, settings)
        self.shapes = shapes_of(model)
        self._weight_names = [name for name, p in model.named_parameters() if p.requires_grad]
        self._mask = lru_cache(64)(lambda packed: Mask.unpack(packed, self.shapes))
        self._narrow_evaluator = lru_cache(1)(
            lambda packed: Evaluator(shrink(model, self._mask(packed)), settings.device)
        )

    def train(
        self,
        invitations: Sequence[Invitation],
        stop: Callable[[int], bool] | None = None,
        local: bool = False,
    ) -> list[Update]:
        """`local` says that the updates stay in this process."""
        distinct = {id(invitation.arrays): invitation.arrays for invitation in invitations}
        starts = {key: from_record(record) for key, record in distinct.items()}
        jobs = [self._job(each, starts[id(each.arrays)]) for each in invitations]
        alike: defaultdict[tuple[tuple[str, Any], ...], list[int]] = defaultdict(list)
        for position, invitation in enumerate(invitations):
            alike[invitation.instruction.overrides()].append(position)
        updates = {}
        for overrides, positions in alike.items():
            trainer = self._trainer.overridden(dict(overrides))
            for piece in trainer.train([jobs[position] for position in positions], stop):
                for place, position in enumerate(piece.positions):
                    at = positions[position]
                    instruction = invitations[at].instruction
                    updates[at] = self._update(instruction, jobs[at], piece, place, local)
        return [updates[position] for position in range(len(jobs))]

    def evaluate(self, invitation: Invitation) -> tuple[Evaluation, int]:
        """Score the model that was sent on a device's examples, and count those."""
        x, y = self.data.x_test, self.data.y_test
        if not invitation.instruction.held_out:
            rows = self.partition.indices(invitation.device)
            if steps := invitation.instruction.local_steps:
                rng = stream(
                    self._seed, "scoring", invitation.instruction.server_round, invitation.device
                )
                rows = rng.permutation(rows)[: steps * self._settings.batch_size]
            x, y = self.data.x_train[rows], self.data.y_train[rows]
        if not len(y):
            return Evaluation(0.0, 0.0, 0.0), 0
        packed = invitation.instruction.mask
        evaluator = self._narrow_evaluator(packed) if packed else self.evaluator
        return evaluator(from_record(invitation.arrays), x, y), len(y)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.model, self._settings.device)

    def _job(self, invitation: Invitation, start: Arrays) -> Job:
        instruction = invitation.instruction
        mask = self._mask(instruction.mask) if instruction.mask else None
        shapes = mask.shapes if mask else self.shapes
        if "0" in start:  # Flower's older API numbers the tensors.
            start = dict(zip(shapes, start.values(), strict=False))
        if {name: values.shape for name, values in start.items()} != shapes:
            raise ValueError(
                "the arrays that were sent do not fit this device's model and the mask"
            )
        examples = self.partition.indices(invitation.device)
        epoch = math.ceil(len(examples) / (instruction.batch_size or self._settings.batch_size))
        epochs = instruction.local_epochs or self._settings.local_epochs
        steps = instruction.local_steps
        return Job(
            {name: start[name] for name in shapes},
            examples,
            epochs * epoch if steps is None else steps,
            stream(self._seed, "batches", instruction.server_round, invitation.device),
            mask,
            instruction.activation_scaling or 0.0,
            instruction.proximal_mu or 0.0,
            self._classes(examples) if instruction.own_classes_only else None,
            bool(instruction.full_batch),
            self._num_classes - 1 if instruction.flipped_labels else None,
        )

    @cached_property
    def _num_classes(self) -> int:
        """Ask the model: a node's own data need not hold every class."""
        example = np.ones((1, *self.data.input_shape), self.data.x_train.dtype)
        return int(self.evaluator.logits(example).shape[1])

    def _classes(self, examples: Ints) -> Bools:
        return np.bincount(self.data.y_train[examples], minlength=self._num_classes) > 0

    def _update(
        self, instruction: Instruction, job: Job, trained: Trained, place: int, local: bool
    ) -> Update:
        arrays = trained.arrays_of(place)
        if deviation := instruction.added_noise:
            arrays = arrays | {
                name: job.rng.normal(arrays[name], deviation).astype(arrays[name].dtype)
                for name in self._weight_names
            }
        if instruction.pruning_ratio:
            arrays = keep_largest(arrays, self._weight_names, instruction.pruning_ratio)
        if job.classes is not None:
            arrays = {**arrays, HELD_CLASSES: job.classes}
        # Training that has diverged reports no loss; the server then judges the arrays.
        losses = {
            key: float(getattr(trained, key)[place])
            for key in ("loss", "squared_loss", "first_loss")
        }
        sound = all(loss < LARGEST_REPORT for loss in losses.values())
        report = Report(int(trained.steps[place]), **(losses if sound else {}))
        return Update(to_record(arrays, local), len(job.examples), report)
