"""`dtfl predictor train` and `dtfl predictor evaluate`."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from rich.console import Console

from dtfl_flower.config.cache import cache_dir
from dtfl_flower.config.schema import Config
from dtfl_flower.experiment import Experiment
from predictor.evaluation import score
from predictor.features import Inputs
from predictor.pretraining import examples_of, pretrain, starting_predictor
from twins.base.errors import InputError
from twins.base.streams import stream
from twins.rollouts import play_rounds

SCORED_INVITATIONS = 10_000
MOST_DEVICES = 1000


def train(config: Config, out: Path, console: Console) -> None:
    pretrain(config.predictor.features, config.predictor.window, seed=config.seed).save(out)
    console.print(f"Saved the predictor to {out.resolve()}")


def evaluate(config: Config, console: Console) -> None:
    if config.fleet == "real":
        raise InputError("fleet: scoring needs a simulated fleet or a fleet file")
    experiment = Experiment(config)
    devices = min(len(experiment.fleet.names), MOST_DEVICES)
    predictor = starting_predictor(config.predictor, cache_dir())
    trials = list(
        play_rounds(
            experiment.fleet.process,
            devices,
            experiment.uplink,
            config.hardware,
            window=predictor.window,
            rounds=min(SCORED_INVITATIONS // devices, 200),
            rng=stream(config.seed, "predictor evaluation"),
            delay_s=config.latency_s,
            link_sensor=config.link_sensor,
        )
    )
    if not trials:
        raise InputError(f"fleet: no device of {config.fleet} was online to be scored")
    sequences, finished = examples_of(trials, predictor.feature_set, config.hardware)
    probability = predictor.probabilities(Inputs(*np.split(sequences, [-1], axis=1)))[:, 0]
    for name, value in asdict(score(probability, finished > 0, config.twin.threshold)).items():
        console.print(f"{name:<18} {round(value, 4)}")
