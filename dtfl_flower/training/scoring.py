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
from dtfl_flower.tasks.scores.scores import Sums, added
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
        if not asked.held_out:
            return self._on_training_examples(evaluator, device, asked)
        x, y = self.data.x_test, self.data.y_test
        if len(y) < self._task.scores.fewest_to_send:
            return {"num-examples": 0}
        sums = self._sums(evaluator, x, y, asked.metric or "")
        return self._reply(len(y), sums, sums)

    def _on_training_examples(
        self, evaluator: Evaluator, device: int, asked: Instruction
    ) -> dict[str, Any]:
        labels = self.data.y_train[rows := self.partition.indices(device)]
        if not len(rows):
            return {"num-examples": 0}
        if steps := asked.local_steps:
            rng = stream(self._seed, "scoring", asked.server_round, device)
            order = _class_by_class(labels, rng) if labels.ndim == 1 else rng.permutation(len(rows))
            rows = rows[order[: steps * self._settings.batch_size]]
        sums = self._sums(evaluator, self.data.x_train[rows], self.data.y_train[rows])
        if by_class := {name: sums[name] for name in CLASS_METRICS if name in sums}:
            # A sample has the classes in other proportions than the device's data.
            scored = by_class[EXAMPLES]
            weights = np.bincount(labels, minlength=len(scored)) / np.maximum(scored, 1)
            sums |= {name: weights * values for name, values in by_class.items()}
        return self._reply(len(rows), sums, by_class)

    def _sums(self, evaluator: Evaluator, x: np.ndarray, y: np.ndarray, metric: str = "") -> Sums:
        return added(self._task.scores.sums(*piece, metric) for piece in evaluator.pieces(x, y))

    def _reply(self, examples: int, sums: Sums, sent: Sums) -> dict[str, Any]:
        # Without the histograms, so that a node need not import scikit-learn.
        figures = self._task.scores.figures({n: each for n, each in sums.items() if n != RANKS})
        means: dict[str, float] = {
            name: figures[name] for name in ("loss", "accuracy") if name in figures
        }
        return {"num-examples": examples, **means, **{n: each.tolist() for n, each in sent.items()}}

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
