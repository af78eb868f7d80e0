"""What devices do when they are asked how well a model fits their examples."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from dtfl_flower.data.datasets import Dataset
from dtfl_flower.data.partitions import Partition
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import shapes_of
from dtfl_flower.tasks.scores.classes import EXAMPLES, RANKS
from dtfl_flower.tasks.scores.scores import added
from dtfl_flower.training.evaluation import Evaluator
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer
from strategies.channels.orders import Orders
from strategies.channels.scoring import CLASS_METRICS
from strategies.protocol.contract import (
    Instruction,
)
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Ints
from twins.base.streams import stream


class Scoring:
    def __init__(self, trainer: Trainer, data: Dataset, partition: Partition, seed: int) -> None:
        self._trainer, self.data, self.partition, self._seed = trainer, data, partition, seed
        self.model, self._settings, self._task = trainer.model, trainer.settings, trainer.task
        self._narrow_evaluator = lru_cache(1)(self._evaluator_under)

    def __call__(self, orders: Orders) -> Iterator[dict[str, Any]]:
        """Yield the metrics of the model that was sent, on each device's examples."""
        for model, rows in groupby(range(len(orders.devices)), orders.models.__getitem__):
            evaluator = self._narrow_evaluator(model.mask.packed) if model.mask else self.evaluator
            evaluator.load(model.arrays)
            for row in rows:
                device, asked = int(orders.devices[row]), orders.instruction(row)
                if asked.held_out and asked.local_steps and not model.mask:
                    ((_, tuned),) = self.fine_tuned(model.arrays, [device], asked.local_steps)
                    evaluator.load(tuned)
                    metrics = self._metrics(evaluator, device, asked)
                    evaluator.load(model.arrays)
                    yield metrics
                else:
                    yield self._metrics(evaluator, device, asked)

    def fine_tuned(
        self, arrays: Arrays, devices: Sequence[int], steps: int
    ) -> Iterator[tuple[int, Arrays]]:
        """Yield each device with a copy of the model that it has trained, in no set order. No
        client algorithm takes part, so no device's state changes."""
        jobs = [
            Job(arrays, self.partition.indices(d), steps, stream(self._seed, "fine-tuning", d))
            for d in devices
        ]
        for trained in self._trainer.train(jobs):
            for place, position in enumerate(trained.positions):
                yield devices[position], trained.arrays_of(place)

    def _metrics(self, evaluator: Evaluator, device: int, asked: Instruction) -> dict[str, Any]:
        if asked.held_out:
            x, y = self.data.x_test, self.data.y_test
            return self._reply(evaluator, x, y, asked.metric or "")
        labels = self.data.y_train[rows := self.partition.indices(device)]
        has_classes = labels.ndim == 1 and labels.dtype.kind == "i"
        if steps := asked.local_steps:
            rng = stream(self._seed, "scoring", asked.server_round, device)
            order = _class_by_class(labels, rng) if has_classes else rng.permutation(len(rows))
            rows = rows[order[: steps * self._settings.batch_size]]
        x, y = self.data.x_train[rows], self.data.y_train[rows]
        return self._reply(evaluator, x, y, stands_for=labels if has_classes else None)

    def _reply(
        self,
        evaluator: Evaluator,
        x: np.ndarray,
        y: np.ndarray,
        metric: str = "",
        stands_for: Ints | None = None,
    ) -> dict[str, Any]:
        """A sample has the classes in other proportions than the labels that it `stands_for`."""
        if not len(y):
            return {"num-examples": 0}
        scores = self._task.scores
        sums = weighted = added(scores.sums(*piece, metric) for piece in evaluator.pieces(x, y))
        if stands_for is not None and (scored := sums.get(EXAMPLES)) is not None:
            weights = np.bincount(stands_for, minlength=len(scored)) / np.maximum(scored, 1)
            weighted = sums | {name: weights * sums[name] for name in CLASS_METRICS}
        figures = scores.figures({name: each for name, each in weighted.items() if name != RANKS})
        return {
            "num-examples": len(y),
            **{name: figures[name] for name in ("loss", "accuracy") if name in figures},
            **{name: values.tolist() for name, values in sums.items()},
        }

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.model, self._settings.device, self._task)

    def _evaluator_under(self, packed: bytes) -> Evaluator:
        shared = {name: tensor.detach() for name, tensor in self._trainer.frozen.tensors.items()}
        narrow = shrink(self.model, Mask.unpack(packed, shapes_of(self.model)), shared=shared)
        return Evaluator(narrow, self._settings.device, self._task)


def _class_by_class(labels: Ints, rng: np.random.Generator) -> Ints:
    """Shuffle so that the classes take turns, and the first few examples hold even a rare one."""
    order = np.lexsort((chance := rng.random(len(labels)), labels))
    turns = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return order[np.lexsort((chance[order], turns))]
