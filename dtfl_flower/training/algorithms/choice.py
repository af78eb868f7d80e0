"""Finds the client algorithm that the settings name."""

from dtfl_flower.config.references import called
from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.optimisers import local_optimiser
from dtfl_flower.tasks.task import Task
from dtfl_flower.training.algorithms.scaffold import Scaffold
from strategies.protocol.client_algorithm import ClientAlgorithm
from twins.base.errors import InputError


def algorithm_of(settings: TrainingSettings) -> ClientAlgorithm | None:
    """Return None for `plain`, which needs none of the machinery."""
    if (name := settings.client) == "plain":
        return None
    found = Scaffold() if name == "scaffold" else called("client", name)
    if not isinstance(found, ClientAlgorithm):
        raise InputError(f"client: {name!r} returned {type(found).__name__}, not a ClientAlgorithm")
    for field in ("keeps", "receives", "sends"):
        names = getattr(found, field)
        if not (isinstance(names, tuple | list) and all(isinstance(n, str) and n for n in names)):
            raise InputError(f"client: {field} is a tuple of names, such as ('a',), not {names!r}")
        if len(set(names)) < len(names):
            raise InputError(f"client: {field} has a name twice")
    if not (isinstance(found.proximal_mu, int | float) and found.proximal_mu >= 0):
        raise InputError(f"client: proximal_mu is at least 0, not {found.proximal_mu!r}")
    return found


def require_suited(algorithm: ClientAlgorithm, settings: TrainingSettings, task: Task) -> None:
    others = {
        "the optimiser of the user's own task": task.optimiser is not local_optimiser,
        f'optimiser = "{settings.optimiser}"': settings.optimiser != "sgd",
        f"momentum = {settings.momentum:g}": settings.momentum,
    }
    if algorithm.needs_plain_sgd and (other := next(filter(others.get, others), None)):
        raise InputError(
            f'client = "{settings.client}" cannot go with {other}: it reads gradients from how the '
            'weights moved, which needs optimiser = "sgd" and momentum = 0'
        )
