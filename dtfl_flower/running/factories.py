"""Builds the strategy that a config names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import flwr.serverapp.strategy as flower

from dtfl_flower.config.conflicts import require_strategy_fit
from dtfl_flower.config.references import load_callable
from dtfl_flower.config.registry import FLOWER_STRATEGIES, STRATEGIES, flower_arguments
from dtfl_flower.config.schema import Config
from dtfl_flower.experiment import Experiment
from dtfl_flower.node.instructions import instruction_in
from dtfl_flower.running import catalogue
from dtfl_flower.running.evaluators import judge_for
from dtfl_flower.training.algorithms.choice import algorithm_of, require_suited
from strategies.channels.channel import Channel
from strategies.faces.faces import Faces
from strategies.faces.flower_adapter import FlowerAdapter
from strategies.incentives.layer import Incentives
from strategies.planning.plan import Planner
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.averaging import Averaging
from strategies.rounds.client_states import ClientStates
from strategies.rounds.levers import Levers, SameSteps
from strategies.rounds.stopping import Stopping
from strategies.settings import CompressionSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.errors import InputError

Factory = Callable[[Experiment], Any]
"""Returns one of our strategies, one of Flower's, or a planner."""
SAMPLING_ARGUMENTS = {"fraction_train", "min_train_nodes", "min_available_nodes"}


def _flower_class(kind: type[flower.Strategy], run: Experiment) -> flower.Strategy:
    arguments = flower_arguments(run.config.flower.arguments)
    if issubclass(kind, flower.FedAvg) and (overridden := SAMPLING_ARGUMENTS & set(arguments)):
        raise InputError(f"flower.arguments: set cohort-size in place of {min(overridden)}")
    if arguments.get("eta_l", run.config.learning_rate) != run.config.learning_rate:
        raise InputError("flower.arguments: set learning-rate in place of eta_l, which is not sent")
    if "client_learning_rate" in inspect.signature(kind).parameters:
        arguments.setdefault("client_learning_rate", run.config.learning_rate)
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"flower.arguments: {error}") from error


def _factory(name: str) -> Factory:
    if name in STRATEGIES:
        own: Factory = getattr(catalogue, STRATEGIES[name][0])
        return own
    found: Any = (
        getattr(flower, name) if name in FLOWER_STRATEGIES else load_callable("strategy", name)
    )
    if isinstance(found, type) and issubclass(found, flower.Strategy):
        return partial(_flower_class, found)
    return found if inspect.signature(found).parameters else lambda run: found()


def _require_parcels(built: Algorithm, config: Config) -> None:
    if not built.carries_parcels:
        other = 'api = "fit"' if config.api == "fit" else f'strategy = "{config.strategy}"'
        raise InputError(
            f'client = "{config.client}" cannot go with {other}, whose rounds carry only the model'
        )


def _levers(run: Experiment, policy: SubModelPolicy) -> Levers:
    config = run.config
    return Levers(
        SameSteps(config.local_steps) if config.local_steps else None,
        Stopping(run.estimator(policy), config.wait_s) if config.stop_in_time else None,
        Averaging(config.averaging) if config.averaging else None,
    )


def build_strategy(run: Experiment, channel: Channel) -> Algorithm:
    require_strategy_fit(config := run.config)
    built = _factory(config.strategy)(run)
    if isinstance(built, Planner):
        built = catalogue.planned(run, built, run.policy(config.pruning if built.prunes else None))
    elif isinstance(built, flower.Strategy) and not isinstance(built, Algorithm):
        if (config.server.optimiser, config.server.rate) != ("sgd", 1):
            raise InputError(
                f"server.optimiser: Flower's {config.strategy} takes no other optimiser"
            )
        built = FlowerAdapter(built, run.policy(), config, instruction_in)
    if not isinstance(built, Algorithm):
        raise InputError(f"strategy: {config.strategy!r} returned neither a Strategy nor a Planner")
    if config.compression not in (built.policy.compression, CompressionSettings()):
        raise InputError(f"compression: {config.strategy} builds its own; pass it compression=...")
    built.levers = _levers(run, built.policy)
    if config.incentive.scheme != "none":
        if isinstance(built, FlowerAdapter):
            raise InputError(
                f"incentive.scheme: {config.strategy} aggregates by itself, so its updates cannot "
                "be screened; use one of our strategies, such as fedavg"
            )
        built.incentives = Incentives(judge_for(run), channel)
    if algorithm := algorithm_of(config):
        require_suited(algorithm, config, run.task)
        _require_parcels(built, config)
        built.client_states = ClientStates(algorithm, run.layout, channel, config.fleet != "real")
    if isinstance(built, Faces):
        built.api = config.api
    elif config.api == "fit":
        raise InputError(f'api: {config.strategy!r} has no configure_fit face; use api = "train"')
    return built
