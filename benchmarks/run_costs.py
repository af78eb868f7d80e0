"""Measures what a run costs beside training: starting, `twin`'s own work, and a large fleet."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
from timing import DTFL, Figures, compared, in_turns, show, timed, timed_run

import dtfl_flower as dtfl
from dtfl_flower.training.evaluation import Evaluator
from dtfl_flower.training.scoring import Scoring
from dtfl_flower.training.trainer import Trainer

FIRST_ROUND = """
import os, sys
from dtfl_flower import cli
from dtfl_flower.running import progress
unwanted = {"flwr_datasets", "torchvision"}
progress.RunProgress.show = lambda *_: os._exit(bool(unwanted & set(sys.modules)))
cli.main()
"""
"""Ends the command as its first round ends, and fails if it has imported what it does not need."""
IMPORTS = "import os, torch, flwr.app, flwr.serverapp; os._exit(0)"
FLEETS = ((1000, 30), (10_000, 30), (100_000, 30), (100_000, 600), (100_000, 1200))
OVERHEAD_ROUNDS = 40


def first_round() -> Figures:
    with tempfile.TemporaryDirectory() as out:
        return timed([sys.executable, "-c", FIRST_ROUND, "run", f"--out={out}"])


def start_up(arguments: argparse.Namespace) -> pd.DataFrame:
    timed_run({})  # Fills the cache.
    entrants = {
        "importing torch and flwr": partial(timed, [sys.executable, "-c", IMPORTS]),
        "dtfl --help": partial(timed, [*DTFL, "--help"]),
        "a config error": partial(timed, [*DTFL, "run", "--set=strategee=twin"], status=2),
        "the first round": first_round,
        "the default run": partial(timed_run, {}),
    }
    turns = in_turns(entrants, arguments.repeats)
    return compared(turns, "total_s", "importing torch and flwr")[["total_s", "ratio"]]


def split_rounds(scenario: Path, values: dict[str, Any]) -> Figures:
    """Return the seconds in a round that go on training and testing, and on all else."""
    spent_s: list[float] = []
    scoring_s: list[float] = []

    def clocked(function: Callable[..., Any], times_s: list[float] = spent_s) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start_s, result = time.perf_counter(), function(*arguments)
            times_s.append(time.perf_counter() - start_s)
            return result

        return call

    train, score = Trainer.train, Scoring.__call__
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Trainer, "train", clocked(lambda *given: list(train(*given)))),
        mock.patch.object(
            Scoring, "__call__", clocked(lambda *given: list(score(*given)), scoring_s)
        ),
        mock.patch.object(Evaluator, "__call__", clocked(Evaluator.__call__)),
    ):
        rounds = dtfl.run(scenario, values, out=Path(out), quiet=True, report=False).rounds
    work_s, scouts_s = sum(spent_s) / len(rounds), sum(scoring_s) / len(rounds)
    else_s = rounds.wall_s.iloc[-1] / len(rounds) - work_s
    return {"work_s": work_s, "else_s": else_s, "of_which_scoring_s": scouts_s}


def overhead(arguments: argparse.Namespace) -> pd.DataFrame:
    """`added` compares a round with one of the same work, and `fedavg`'s time for all else."""
    shared = {"data-dir": str(arguments.data_dir), "num-server-rounds": OVERHEAD_ROUNDS}
    settings: dict[str, dict[str, Any]] = {
        "fedavg": {"strategy": "fedavg"},
        "twin": {"strategy": "twin"},
        "twin, no growth": {"strategy": "twin", "start-width": 1.0},
    }
    scenario = arguments.scenarios / "cork-cnn.toml"
    entrants = {
        name: partial(split_rounds, scenario, shared | own) for name, own in settings.items()
    }
    turns = in_turns(entrants, arguments.repeats)
    as_fedavg = turns["work_s"].add(turns["else_s"]["fedavg"], axis=0)
    added = (turns["work_s"] + turns["else_s"]) / as_fedavg - 1
    return turns.median().unstack(0).assign(added=added.median())


def scale(arguments: argparse.Namespace) -> pd.DataFrame:
    values = {"dataset": "fashion-mnist", "data-dir": arguments.data_dir, "model": "mlp"}
    values |= {"strategy": "twin", "partition": "sampled", "samples-per-client": 64}
    entrants = {
        f"{devices:,} devices, {rounds} rounds": partial(
            timed_run,
            values | {"cohort-size": 100, "num-clients": devices, "num-server-rounds": rounds},
        )
        for devices, rounds in FLEETS
    }
    return in_turns(entrants, 1).median().unstack(0).loc[list(entrants)]


def cohorts(arguments: argparse.Namespace) -> pd.DataFrame:
    values = {"dataset": "fashion-mnist", "data-dir": arguments.data_dir, "model": "2nn"}
    values |= {"partition": "sampled", "samples-per-client": 64, "num-clients": 3000}
    values |= {"strategy": "fedavg", "fleet": "ideal", "num-server-rounds": 5}
    values |= {"uplink": "independent"}
    entrants = {
        f"a cohort of {size:,}": partial(timed_run, values | {"cohort-size": size})
        for size in (100, 3000)
    }
    return in_turns(entrants, 1).median().unstack(0)


def main() -> None:
    # A command's peak memory is at least this process's, so the runs within it come last.
    parts = {"start-up": start_up, "scale": scale, "cohorts": cohorts, "overhead": overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", type=Path, help="the folder of cork-cnn.toml")
    parser.add_argument("data_dir", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arguments.data_dir = arguments.data_dir.resolve()
    for part in arguments.parts:
        show(part, parts[part](arguments))


if __name__ == "__main__":
    main()
