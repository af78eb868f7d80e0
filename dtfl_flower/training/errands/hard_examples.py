"""A device's side of FedBalancer: it keeps a loss for each example, and trains on the hardest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dtfl_flower.training.descent import Stop
from dtfl_flower.training.errands.errand import Train
from dtfl_flower.training.jobs import Job, Trained
from strategies.baselines.loss_lists import LOSS_LIST
from strategies.channels.orders import Orders
from strategies.protocol.client_algorithm import Vector
from strategies.protocol.parcels import Parcel
from twins.base.arrays import Arrays, Floats, Ints

HIGH_PERCENTILE = 80


def chosen(
    losses: Vector, threshold: float, fitting: int, hard_share: float, rng: np.random.Generator
) -> Ints:
    """Return the positions of as many examples as fit, or as are hard if that is more.

    `hard_share` of them (p) are drawn from those at or above the threshold, while those last."""
    hard, easy = np.flatnonzero(losses >= threshold), np.flatnonzero(losses < threshold)
    count = min(max(fitting, len(hard)), len(losses))
    from_hard = max(min(len(hard), round(hard_share * count)), count - len(easy))
    drawn = rng.permutation(hard)[:from_hard], rng.permutation(easy)[: count - from_hard]
    return np.sort(np.concatenate(drawn))


def on_hard_examples(
    train: Train, orders: Orders, jobs: Sequence[Job], stop: Stop
) -> Iterator[Trained]:
    lists = _lists(train, orders, jobs)
    thresholds = orders.column("loss_threshold")
    asked = orders.column("fitting_examples", 1), orders.column("hard_share", 1.0)
    narrowed = [
        replace(job, examples=job.examples[chosen(losses, threshold, fitting, share, job.rng)])
        for job, losses, threshold, fitting, share in zip(
            jobs, lists, thresholds, *asked, strict=True
        )
    ]
    for trained in train(narrowed, stop):
        for place, at in enumerate(trained.positions):
            _refresh(losses := lists[at], jobs[at].examples, *trained.losses_of(place))
            trained.parcels[place] = Parcel({}, {LOSS_LIST: losses})
            if len(losses):
                trained.says(
                    place,
                    least_loss=float(losses.min()),
                    high_loss=float(np.percentile(losses, HIGH_PERCENTILE)),
                    hard_examples=int((losses >= thresholds[at]).sum()),
                )
        yield trained


def _lists(train: Train, orders: Orders, jobs: Sequence[Job]) -> list[Vector]:
    """A device without a list of its examples makes one, in a forward pass over them all."""
    states: list[Arrays] = [parcel.state for parcel in orders.parcels] or [{}] * len(jobs)
    lists = [np.array(state.get(LOSS_LIST, ()), np.float32) for state in states]
    new = [at for at, job in enumerate(jobs) if lists[at].shape != job.examples.shape]
    for at in new:
        lists[at] = np.zeros(len(jobs[at].examples), np.float32)
    passes = [replace(jobs[at], steps=min(jobs[at].steps, 1), only_scores=True) for at in new]
    for scored in train(passes, None) if passes else ():
        for place, position in enumerate(scored.positions):
            _refresh(lists[new[position]], passes[position].examples, *scored.losses_of(place))
    return lists


def _refresh(losses: Vector, examples: Ints, rows: Ints, found: Floats) -> None:
    """Give each of the device's `examples` that is among `rows` the last loss found for it."""
    rows, last = np.unique(rows[::-1], return_index=True)
    seen = np.isin(examples, rows)
    losses[seen] = np.nan_to_num(found[::-1][last], posinf=0, neginf=0)[
        np.searchsorted(rows, examples[seen])
    ]
