"""Builds each of this project's strategies, under the name that the registry gives."""

from dataclasses import replace

from dtfl_flower.config.cache import cache_dir
from dtfl_flower.experiment import Experiment
from predictor.pretraining import saved_predictor
from simulation.oracle import Hindsight, OraclePlanner
from strategies.baselines.fedavg import FedAvgPlanner
from strategies.baselines.fedbalancer import FedBalancerPlanner
from strategies.baselines.fedbuff import FedBuff
from strategies.baselines.fedcs import FedCsPlanner
from strategies.baselines.federated_dropout import DropoutPlanner
from strategies.baselines.heterofl import HeteroFlPlanner, rates_of
from strategies.baselines.loss_lists import LossLists
from strategies.baselines.oort import OortPlanner
from strategies.baselines.over_selection import OverSelectionPlanner
from strategies.baselines.pisces import Pisces
from strategies.baselines.power_of_choice import PowerOfChoicePlanner
from strategies.baselines.pyramidfl import PyramidFlPlanner
from strategies.baselines.refl import Refl
from strategies.faces.faces import Faces
from strategies.hierarchy.cloud import Cloud
from strategies.hierarchy.policies import POLICIES
from strategies.hierarchy.strategy import Hierarchy
from strategies.planning.foresight import Foresight
from strategies.planning.plan import Planner
from strategies.rounds.growth import Growth
from strategies.rounds.planned import Planned
from strategies.settings import PruningSettings
from strategies.submodels.policy import SubModelPolicy
from strategies.twin.strategy import twin_planner
from twins.base.errors import InputError


def planned(
    run: Experiment, planner: Planner, policy: SubModelPolicy, growth: Growth | None = None
) -> Planned:
    kind = Faces if run.config.api == "fit" else Planned
    return kind(planner, policy, run.config.server, growth)


def twin(run: Experiment) -> Planned:
    config, policy = run.config, run.policy(run.config.pruning)
    if config.predictor.file:
        saved_predictor(config.predictor)  # Fails now, before the run has a folder.
    foresight = Foresight(run.estimator(policy), config.predictor, config.hardware, cache_dir())
    planner = twin_planner(foresight, config, config.twin)
    return planned(run, planner, policy, planner.growth)


def oracle(run: Experiment) -> Planned:
    config, policy = run.config, run.policy(run.config.pruning)
    certain = config.twin.model_copy(update={"exploration": 0.0})
    planner = OraclePlanner(Hindsight(run.estimator(policy)), Growth(policy), config, certain)
    return planned(run, planner, policy, planner.growth)


def fedavg(run: Experiment) -> Planner:
    return FedAvgPlanner(run.config)


def over_selection(run: Experiment) -> Planner:
    return OverSelectionPlanner(run.config, run.config.over_selection)


def oort(run: Experiment) -> Planned:
    policy = run.policy()
    return planned(run, OortPlanner(run.estimator(policy), run.config, run.config.oort), policy)


def pyramidfl(run: Experiment) -> Planned:
    config, policy = run.config, run.policy()
    planner = PyramidFlPlanner(run.estimator(policy), config, config.oort, config.pyramidfl)
    return planned(run, planner, policy)


def fedbalancer(run: Experiment) -> Planned:
    """It has no `configure_fit` face, whose rounds carry only the model."""
    config, policy = run.config, run.policy()
    settings, lists = (config.oort, config.fedbalancer), LossLists(config.fleet != "real")
    planner = FedBalancerPlanner(run.estimator(policy), config, *settings, lists)
    return Planned(planner, policy, config.server)


def fedcs(run: Experiment) -> Planned:
    policy = run.policy()
    return planned(run, FedCsPlanner(run.estimator(policy), run.config, run.config.fedcs), policy)


def power_of_choice(run: Experiment) -> Planned:
    config, policy = run.config, run.policy()
    return planned(run, PowerOfChoicePlanner(policy, config, config.power_of_choice), policy)


def halving(run: Experiment) -> Planned:
    config, rates = run.config, rates_of(run.config.heterofl)
    pruning = PruningSettings(
        min_width=rates[0],
        units="prefix" if config.strategy == "heterofl" else "rolling",
        scaling=config.heterofl.scaling,
    )
    policy = run.policy(pruning, rates)
    masked_loss = config.heterofl.masked_loss and bool(run.classes)
    settings = config.heterofl.model_copy(update={"masked_loss": masked_loss})
    return planned(run, HeteroFlPlanner(run.estimator(policy), config, settings), policy)


def dropout(run: Experiment) -> Planned:
    settings = run.config.federated_dropout
    pruning = PruningSettings(min_width=settings.keep, units="random", scaling=settings.scaling)
    return planned(run, DropoutPlanner(run.config, settings), run.policy(pruning))


def fedbuff(run: Experiment) -> FedBuff:
    return FedBuff(run.policy(), run.config, run.config.server, run.config.fedbuff)


def pisces(run: Experiment) -> Pisces:
    return Pisces(run.policy(), run.config, run.config.server, run.config.pisces)


def refl(run: Experiment) -> Refl:
    return Refl(run.policy(), run.config, run.config.server, run.config.refl, run.uplink)


def hierarchy(run: Experiment) -> Hierarchy:
    config, settings = run.config, run.config.hierarchy
    policy = run.policy(config.pruning if settings.guidance else None)
    estimator = replace(run.estimator(policy), full_batch=settings.full_batch)
    association, broadcasts = POLICIES[config.strategy], config.fleet != "real"
    cloud = Cloud(estimator, association, settings, config.hardware, broadcasts, config.deadline_s)
    foresight = None
    if settings.guidance:
        if config.predictor.features == "seven":
            raise InputError('hierarchy.guidance needs predictor.features = "full"')
        foresight = Foresight(estimator, config.predictor, config.hardware, cache_dir())
    return Hierarchy(cloud, config, config.server, foresight, config.twin)
