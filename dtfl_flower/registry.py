"""Strategies by name. Imports are inside the factories, so that a wrong name fails quickly."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dtfl_flower.cache import cache_dir
from dtfl_flower.config import suggestion
from dtfl_flower.references import is_reference, load_callable
from twins.errors import InputError

if TYPE_CHECKING:
    from dtfl_flower.experiment import Experiment
    from strategies.loop import RoundStrategy

Factory = Callable[["Experiment"], Any]
"""Returns a strategy, or a planner whose devices train the whole model."""


def _twin(experiment: "Experiment") -> "RoundStrategy":
    from predictor.pretraining import saved_predictor
    from strategies.twin import TwinStrategy

    config = experiment.config
    if config.predictor.file:
        saved_predictor(config.predictor)  # Fails now, before the run has a folder.
    return TwinStrategy(
        experiment.layout_for(config.pruning),
        local_epochs=config.local_epochs,
        batch_size=config.batch_size,
        uplink=experiment.uplink,
        rounds=config,
        twin=config.twin,
        pruning=config.pruning,
        predictor=config.predictor,
        hardware=config.hardware,
        cache_dir=cache_dir(),
    )


def _selector(reference: str) -> Factory:
    """Make the factory of a planner that needs only the config."""
    return lambda experiment: load_callable("strategy", reference)(experiment.config)


STRATEGIES: dict[str, Factory] = {
    "twin": _twin,
    "twin-paper": _twin,
    "fedavg": _selector("strategies.fedavg:FedAvgPlanner"),
}


def find_factory(name: str) -> Factory:
    if name in STRATEGIES:
        return STRATEGIES[name]
    if is_reference(name):
        return load_callable("strategy", name)
    raise InputError(
        f"strategy: unknown name {name!r}{suggestion(name, STRATEGIES) or '.'} "
        f"Choose from {', '.join(STRATEGIES)} or module:callable"
    )


def build_strategy(experiment: "Experiment") -> "RoundStrategy":
    from strategies.fit_face import FitFace, FitLoop
    from strategies.loop import RoundStrategy

    config = experiment.config
    built = find_factory(config.strategy)(experiment)
    if hasattr(built, "plan"):
        built = FitFace(built, experiment.policy())
    if not isinstance(built, RoundStrategy):
        raise InputError(f"strategy: {config.strategy!r} returned neither a strategy nor a planner")
    if config.api == "train":
        return built
    if not isinstance(built, FitFace):
        raise InputError(f'api: {config.strategy!r} has no configure_fit face; use api = "train"')
    return FitLoop(built)
