"""The seam for what a strategy asks of a device besides training, in the order itself."""

from collections.abc import Callable, Iterator, Sequence

from dtfl_flower.training.descent import Stop
from dtfl_flower.training.jobs import Job, Trained
from strategies.channels.orders import Orders

Train = Callable[[Sequence[Job], Stop], Iterator[Trained]]
"""As `Trainer.train`."""
Errand = Callable[[Train, Orders, Sequence[Job], Stop], Iterator[Trained]]
"""Trains a job for each of the orders. It may change the jobs, and adds to what comes of them."""
