"""What devices do with their orders. One device on a node, or a whole cohort in one process."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.data.datasets import Dataset
from dtfl_flower.data.partitions import Partition
from dtfl_flower.tasks.models.calling import scalable_weights
from dtfl_flower.tasks.models.state import shapes_of, weights_of
from dtfl_flower.tasks.task import Task
from dtfl_flower.training.algorithms.choice import algorithm_of, require_suited
from dtfl_flower.training.algorithms.turns import Turns
from dtfl_flower.training.errands.choice import with_errands
from dtfl_flower.training.jobs import Job, Trained
from dtfl_flower.training.scoring import Scoring
from dtfl_flower.training.trainer import Trainer
from dtfl_flower.training.uploads import Uploads
from strategies.aggregation.aggregator import Updates
from strategies.aggregation.intake import Intake
from strategies.channels.orders import Orders, Reply
from strategies.protocol.contract import (
    HELD_CLASSES,
    LARGEST_REPORT,
    Hyperparameters,
    Report,
    UnusableReplyError,
)
from strategies.protocol.parcels import Parcel
from strategies.submodels.padding import Outline, Padding
from strategies.submodels.policy import SubModel
from twins.base.arrays import Arrays, Bools, Ints
from twins.base.errors import InputError
from twins.base.streams import stream


class Piece(NamedTuple):
    """Some of the orders' updates, before any codec."""

    rows: list[int]
    block: Updates
    reports: list[Report]
    parcels: list[Parcel | None]


class Clients:
    """Holds no state between calls: a reply depends on its order alone."""

    def __init__(
        self,
        model: nn.Module,
        data: Dataset,
        partition: Partition,
        settings: TrainingSettings,
        seed: int,
        task: Task,
    ) -> None:
        self.model, self.data, self.partition = model, data, partition
        self._settings, self._seed, self._task = settings, seed, task
        self._trainer = Trainer(model, data.x_train, data.y_train, settings, task)
        self.shapes, self.frozen = shapes_of(model), self._trainer.frozen
        self.weights = weights_of(model)
        self._weight_names = list(self.weights.dtypes)
        self.algorithm = algorithm_of(settings)
        self.score = Scoring(self._trainer, data, partition, seed)

    def work(self, orders: Orders, intake: Intake | None) -> list[Reply]:
        """Be a simulated fleet's workers. Each piece is folded in before the next is trained."""
        devices, replies = orders.devices.tolist(), {}
        if not (orders.trains and intake):
            scores = self.score(orders.on_devices())
            return [Reply(d, metrics=own) for d, own in zip(devices, scores, strict=True)]
        uploads = Uploads(orders, intake)
        for rows, block, reports, parcels in self.train(orders):
            counts, faults = block.weights.tolist(), _faults(orders, rows, parcels)
            faults |= uploads.deliver(rows, block, but=faults)
            for row, count, report, parcel in zip(rows, counts, reports, parcels, strict=True):
                fault = faults.get(device := devices[row])
                replies[row] = Reply(device, int(count), report, rejection=fault, parcel=parcel)
                replies[row].content = uploads.content(row, replies[row])
        return [replies[row] for row in range(len(devices))]

    def train(self, orders: Orders, stop: Callable[[int], bool] | None = None) -> Iterator[Piece]:
        orders = orders.on_devices()
        paddings = [
            self._padding(model) if padded else None
            for model, padded in zip(orders.models, orders.column("padded"), strict=True)
        ]
        jobs, noises = list(self._jobs(orders, paddings)), orders.column("added_noise")
        turns = self._turns(orders)
        for group, trainer in self._alike(orders):
            if turns:
                for row in group:
                    given = orders.models[row], orders.parcels[row], paddings[row]
                    jobs[row] = turns.begin(row, jobs[row], *given, trainer.settings.learning_rate)
            train = with_errands(trainer, orders, group)
            for trained in train([jobs[row] for row in group], stop):
                rows, reports = [group[at] for at in trained.positions], _reports(trained)
                models = [orders.models[row] for row in rows]
                counts = np.array([len(jobs[row].examples) for row in rows], float)
                arrays = dict(trained.arrays)
                if jobs[rows[0]].classes is not None:
                    arrays[HELD_CLASSES] = np.array([jobs[row].classes for row in rows])
                block = Updates(orders.devices[rows], arrays, counts, models[0].mask)
                plain = all(each.mask is block.mask for each in models)
                if plain and not any(paddings[row] or noises[row] for row in rows):
                    steps = trained.steps.tolist()
                    parcels = [
                        turns.finish(row, trained.arrays_of(at), steps[at])
                        if turns
                        else trained.parcels.get(at)
                        for at, row in enumerate(rows)
                    ]
                    yield Piece(rows, block, reports, parcels)
                    continue
                for at, (row, model, own, report) in enumerate(
                    zip(rows, models, block.singly(), reports, strict=True)
                ):
                    arrays = self._noised(own.first, jobs[row], noises[row])
                    if padding := paddings[row]:
                        unsent = self.frozen.tensors.keys() - model.arrays.keys()
                        arrays = {n: a for n, a in padding.cut(arrays).items() if n not in unsent}
                    parcel = (
                        turns.finish(row, arrays, report.local_steps or 0)
                        if turns
                        else trained.parcels.get(at)
                    )
                    sent = Updates.of_one(own.devices[0], arrays, own.weights[0], model.mask)
                    yield Piece([row], sent, [report], [parcel])

    def _turns(self, orders: Orders) -> Turns | None:
        for_errand = any(each is not None for each in orders.column("loss_threshold"))
        if bool(self.algorithm) != (bool(orders.parcels) and not for_errand):
            raise InputError(
                f'client = "{self._settings.client}" is not the algorithm that the strategy follows'
            )
        return Turns(self.algorithm, self.shapes, self._weight_names) if self.algorithm else None

    def _alike(self, orders: Orders) -> Iterator[tuple[list[int], Trainer]]:
        """Yield the rows that have the same hyperparameters, with a trainer for them."""
        told = {n: orders.told[n] for n in Hyperparameters.__annotations__ if n in orders.told}
        if self._settings.schedule != "constant":
            told["learning_rate"] = self._scheduled_rates(orders)
        alike: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        for row in range(len(orders.devices)):
            alike[tuple(column[row] for column in told.values())].append(row)
        for values, rows in alike.items():
            overrides = {n: v for n, v in zip(told, values, strict=True) if v is not None}
            trainer = self._trainer.overridden(overrides)
            if self.algorithm:
                require_suited(self.algorithm, trainer.settings, self._task)
            yield rows, trainer

    def _scheduled_rates(self, orders: Orders) -> list[float]:
        """A schedule scales a strategy's own rate too."""
        columns = (
            orders.column("learning_rate", self._settings.learning_rate),
            orders.column("schedule_round"),
            orders.column("server_round", 0),
        )
        share = self._settings.rate_share
        return [rate * share(own or usual) for rate, own, usual in zip(*columns, strict=True)]

    def _padding(self, model: SubModel) -> Padding | None:
        """The frozen tensors that the mask cuts are padded too."""
        if not (mask := model.mask):
            return None
        return Padding(self._outline, mask, model.scaling, self.frozen.cut_by(mask))

    @cached_property
    def _outline(self) -> Outline:
        scaled, unsent = scalable_weights(self.model), frozenset(self.frozen.tensors)
        return Outline(self.shapes, self._weight_names, scaled, unsent)

    def _jobs(self, orders: Orders, paddings: list[Padding | None]) -> Iterator[Job]:
        columns = (
            orders.devices.tolist(),
            orders.models,
            paddings,
            orders.column("server_round", 0),
            orders.column("local_steps"),
            orders.column("local_epochs", self._settings.local_epochs),
            orders.column("batch_size", self._settings.batch_size),
            orders.column("proximal_mu", 0.0),
            orders.column("own_classes_only"),
            orders.column("full_batch", False),
            orders.column("flipped_labels"),
        )
        for device, model, padding, number, steps, epochs, size, mu, own, full, flips in zip(
            *columns, strict=True
        ):
            examples = self.partition.indices(device)
            yield Job(
                padding.expand(model.arrays) if padding else model.arrays,
                examples,
                epochs * math.ceil(len(examples) / size) if steps is None else steps,
                stream(self._seed, "batches", number, device),
                None if padding else model.mask,
                0.0 if padding else model.scaling,
                mu,
                self._classes(examples) if own else None,
                full,
                self.data.num_classes - 1 if flips else None,
            )

    def _classes(self, examples: Ints) -> Bools:
        return np.bincount(self.data.y_train[examples], minlength=self.data.num_classes) > 0

    def _noised(self, arrays: Arrays, job: Job, deviation: float | None) -> Arrays:
        return arrays | {
            name: job.rng.normal(arrays[name], deviation).astype(arrays[name].dtype)
            for name in self._weight_names
            if deviation
        }


def _faults(orders: Orders, rows: list[int], parcels: list[Parcel | None]) -> dict[int, str]:
    """Judge a client algorithm's records as the server would, had they come in a message."""
    faults = {}
    for row, parcel in zip(rows, parcels, strict=True) if orders.parcels else ():
        try:
            orders.parcels[row].check(parcel)
        except UnusableReplyError as error:
            faults[int(orders.devices[row])] = str(error)
    return faults


def _reports(trained: Trained) -> list[Report]:
    """Training that has diverged reports no loss; the server then judges the arrays."""
    losses = np.array([trained.loss, trained.squared_loss, trained.first_loss])
    columns = trained.steps, (losses < LARGEST_REPORT).all(0), *losses
    reports = [
        Report(steps, loss, squared, first_loss=first) if sound else Report(steps)
        for steps, sound, loss, squared, first in zip(*(c.tolist() for c in columns), strict=True)
    ]
    for place, figures in trained.said.items():
        vars(reports[place]).update(figures)
    return reports
