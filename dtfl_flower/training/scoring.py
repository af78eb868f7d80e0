"""What devices do when they are asked how well a model fits their examples."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from dtfl_flower.data.datasets import Dataset
from dtfl_flower.data.partitions import Partition
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import shapes_of
from dtfl_flower.training.evaluation import Evaluator
from dtfl_flower.training.trainer import Trainer
from strategies.channels.orders import Orders
from strategies.protocol.contract import (
    Instruction,
)
from strategies.submodels.masks import Mask
from twins.base.arrays import Ints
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
                yield self._metrics(evaluator, int(orders.devices[row]), orders.instruction(row))

    def _metrics(self, evaluator: Evaluator, device: int, asked: Instruction) -> dict[str, Any]:
        x, y, labels = self.data.x_test, self.data.y_test, self.data.y_test
        if not asked.held_out:
            labels = self.data.y_train[rows := self.partition.indices(device)]
            if steps := asked.local_steps:
                rng = stream(self._seed, "scoring", asked.server_round, device)
                rows = rows[_class_by_class(labels, rng)[: steps * self._settings.batch_size]]
            x, y = self.data.x_train[rows], self.data.y_train[rows]
        if not len(y):
            return {"num-examples": 0}
        scores = self._task.scores.evaluate(evaluator.logits(x), y)
        # A sample has the classes in other proportions than the device's data.
        scored = np.array(scores.class_examples)
        weights = np.bincount(labels, minlength=len(scored)) / np.maximum(scored, 1)
        return {
            "num-examples": len(y),
            "loss": float(weights @ scores.class_losses / (weights @ scored)),
            "accuracy": float(weights @ scores.class_correct / (weights @ scored)),
            "class-examples": scores.class_examples,
            "class-correct": scores.class_correct,
            "class-losses": scores.class_losses,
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
