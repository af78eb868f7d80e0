"""Finds the errands that some orders ask for."""

from collections.abc import Sequence
from functools import partial

from dtfl_flower.training.errands.errand import Errand, Train
from dtfl_flower.training.errands.hard_examples import on_hard_examples
from dtfl_flower.training.errands.update_norm import with_update_norm
from dtfl_flower.training.trainer import Trainer
from strategies.channels.orders import Orders


def with_errands(trainer: Trainer, orders: Orders, rows: Sequence[int]) -> Train:
    """Return what trains a job for each of these rows of the orders."""
    errands: dict[str, Errand] = {
        "loss_threshold": on_hard_examples,
        "reports_norm": partial(with_update_norm, trainer.model),
    }
    train: Train = trainer.train
    for asked_by, errand in errands.items():
        if any(value is not None for value in orders.told.get(asked_by, ())):
            train = partial(errand, train, Orders.of_rows([(orders, row) for row in rows]))
    return train
