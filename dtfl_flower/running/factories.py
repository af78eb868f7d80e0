"""Builds the strategy that a config names."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import flwr.serverapp.strategy as flower

from dtfl_flower.config.cache import cache_dir
from dtfl_flower.config.references import load_callable
from dtfl_flower.config.registry import FLOWER_STRATEGIES, flower_arguments
from dtfl_flower.experiment import Experiment
from dtfl_flower.node.replies import invitation_of
from dtfl_flower.running.evaluators import judge_for
from dtfl_flower.tasks.models.state import arrays_of
from predictor.pretraining import saved_predictor
from simulation.oracle import Hindsight, OraclePlanner
from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.baselines.fedavg import FedAvgPlanner
from strategies.baselines.fedbuff import FedBuff
from strategies.baselines.fedcs import FedCsPlanner
from strategies.baselines.federated_dropout import DropoutPlanner
from strategies.baselines.heterofl import HeteroFlPlanner, rates_of
from strategies.baselines.oort import OortPlanner
from strategies.baselines.over_selection import OverSelectionPlanner
from strategies.baselines.power_of_choice import PowerOfChoicePlanner
from strategies.baselines.refl import Refl
from strategies.faces.fit_face import FitFace, FitLoop
from strategies.faces.flower_adapter import FlowerAdapter
from strategies.hierarchy.cloud import Cloud
from strategies.hierarchy.policies import POLICIES, Policy
from strategies.hierarchy.strategy import Hierarchy
from strategies.incentives.layer import Incentives
from strategies.planning.foresight import Foresight
from strategies.planning.plan import Planner
from strategies.rounds.loop import RoundStrategy
from strategies.rounds.planned import PlannedStrategy
from strategies.rounds.stale import StaleStrategy
from strategies.settings import PruningSettings
from strategies.twin.strategy import TwinStrategy
from twins.base.errors import InputError

Factory = Callable[[Experiment], Any]
"""Returns one of our strategies, one of Flower's, or a planner whose devices train everything."""
SAMPLING_ARGUMENTS = {"fraction_train", "min_train_nodes", "min_available_nodes"}


def _twin(run: Experiment) -> TwinStrategy:
    config = run.config
    if config.predictor.file:
        saved_predictor(config.predictor)  # Fails now, before the run has a folder.
    return TwinStrategy(
        run.layout_for(config.pruning),
        local_epochs=config.local_epochs,
        batch_size=config.batch_size,
        uplink=run.uplink,
        rounds=config,
        twin=run.twin_settings,
        pruning=config.pruning,
        predictor=config.predictor,
        hardware=config.hardware,
        server=config.server,
        cache_dir=cache_dir(),
        new_weights=arrays_of(run.model),
    )


def _oracle(run: Experiment) -> FitFace:
    config, policy = run.config, run.policy(run.config.pruning)
    certain = run.twin_settings.model_copy(update={"exploration": 0.0})
    planner = OraclePlanner(Hindsight(run.estimator(policy)), config, certain)
    return FitFace(planner, policy, config.server)


def _halving(units: Literal["prefix", "rolling"], run: Experiment) -> FitFace:
    config, rates = run.config, rates_of(run.config.heterofl)
    pruning = PruningSettings(min_width=rates[0], units=units, scaling=config.heterofl.scaling)
    policy = run.policy(pruning, rates)
    planner = HeteroFlPlanner(run.estimator(policy), config, config.heterofl)
    return FitFace(planner, policy, config.server)


def _dropout(run: Experiment) -> FitFace:
    settings = run.config.federated_dropout
    pruning = PruningSettings(min_width=settings.keep, units="random", scaling=settings.scaling)
    return FitFace(DropoutPlanner(run.config, settings), run.policy(pruning), run.config.server)


def _optimiser(run: Experiment) -> ServerOptimiser:
    return ServerOptimiser(run.layout, run.config.server)


def _hierarchy(association: Policy, run: Experiment) -> Hierarchy:
    config, settings = run.config, run.config.hierarchy
    policy = run.policy(config.pruning if settings.guidance else None)
    estimator = replace(run.estimator(policy), full_batch=settings.full_batch)
    simulated = config.fleet != "real"
    cloud = Cloud(estimator, association, settings, config.hardware, simulated, config.deadline_s)
    foresight = None
    if settings.guidance:
        if config.predictor.features == "seven":
            raise InputError('hierarchy.guidance needs predictor.features = "full"')
        foresight = Foresight(estimator, config.predictor, config.hardware, cache_dir())
    return Hierarchy(cloud, config, _optimiser(run), foresight, config.twin)


FACTORIES: dict[str, Factory] = {
    "twin": _twin,
    "twin-paper": _twin,
    "fedavg": lambda run: FedAvgPlanner(run.config),
    "over-selection": lambda run: OverSelectionPlanner(run.config, run.config.over_selection),
    "oort": lambda run: OortPlanner(run.estimator(run.policy()), run.config, run.config.oort),
    "fedcs": lambda run: FedCsPlanner(run.estimator(run.policy()), run.config, run.config.fedcs),
    "power-of-choice": lambda run: PowerOfChoicePlanner(run.config, run.config.power_of_choice),
    "refl": lambda run: Refl(run.layout, run.config, _optimiser(run), run.config.refl, run.uplink),
    "oracle": _oracle,
    "heterofl": partial(_halving, "prefix"),
    "fedrolex": partial(_halving, "rolling"),
    "federated-dropout": _dropout,
    "fedbuff": lambda run: FedBuff(run.layout, run.config, _optimiser(run), run.config.fedbuff),
    **{name: partial(_hierarchy, policy) for name, policy in POLICIES.items()},
}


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
    if name in FACTORIES:
        return FACTORIES[name]
    found: Any = (
        getattr(flower, name) if name in FLOWER_STRATEGIES else load_callable("strategy", name)
    )
    if isinstance(found, type) and issubclass(found, flower.Strategy):
        return partial(_flower_class, found)
    return found if inspect.signature(found).parameters else lambda run: found()


def build_strategy(run: Experiment) -> RoundStrategy:
    config = run.config
    built = _factory(config.strategy)(run)
    if isinstance(built, Planner):
        built = FitFace(built, run.policy(config.pruning if built.prunes else None), config.server)
    elif isinstance(built, flower.Strategy) and not isinstance(built, RoundStrategy):
        if (config.server.optimiser, config.server.rate) != ("sgd", 1):
            raise InputError(
                f"server.optimiser: Flower's {config.strategy} takes no other optimiser"
            )
        built = FlowerAdapter(built, run.layout, config, partial(invitation_of, device=0))
    if not isinstance(built, RoundStrategy):
        raise InputError(f"strategy: {config.strategy!r} returned neither a Strategy nor a Planner")
    if config.incentive.scheme != "none":
        if not isinstance(built, PlannedStrategy | StaleStrategy | Hierarchy):
            raise InputError(
                f"incentive.scheme: {config.strategy} aggregates by itself, so its updates cannot "
                "be screened; use one of our strategies, such as fedavg"
            )
        built.incentives = Incentives(judge_for(run))
    if config.api == "train":
        return built
    if not isinstance(built, FitFace):
        raise InputError(f'api: {config.strategy!r} has no configure_fit face; use api = "train"')
    return FitLoop(built)
