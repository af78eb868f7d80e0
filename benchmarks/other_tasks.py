"""Regression and next-token prediction, against central baselines and a plain PyTorch loop.

    python benchmarks/other_tasks.py DATA --parts regression text speed

DATA holds parkinsons.csv.gz and shakespeare.csv.gz. Runs are kept in --out, and resume from there.
"""

import argparse
import copy
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from timing import Figures, compared, in_turns, show
from torch.nn import functional

import dtfl_flower as dtfl
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer

DISCOUNTS = (0.5, 0.75, 0.9)
COHORT = 20


def scenarios(data: Path, out: Path) -> dict[str, dict[str, Any]]:
    out.mkdir(parents=True, exist_ok=True)
    load_diabetes(scaled=False, as_frame=True).frame.to_csv(out / "diabetes.csv", index=False)
    return {
        "diabetes": {"dataset": str(out / "diabetes.csv"), "num-clients": 5},
        "parkinsons": {
            "dataset": str(data / "parkinsons.csv.gz"),
            "label-column": "total_UPDRS",
            "client-column": "subject",
            "num-server-rounds": 300,
        },
        "shakespeare": {
            "dataset": str(data / "shakespeare.csv.gz"),
            "task": "next-token",
            "client-column": "role",
            "num-server-rounds": 400,
            "evaluate-every": 50,
        },
    }


def ridge_rmse(run: dtfl.Run) -> float:
    """The penalty is chosen by leave-one-out on the training set."""
    data = run.data
    ridge = RidgeCV(np.logspace(-3, 3, 13)).fit(data.x_train.astype(float), data.y_train)
    scaled = root_mean_squared_error(data.y_test, ridge.predict(data.x_test))
    return float(scaled * data.targets[0].deviation)


def trigrams(x: np.ndarray, y: np.ndarray) -> Counter[tuple[int, ...]]:
    """The windows are joined again, so only a text's start lacks a history."""
    last, following = x[y >= 0], y[y >= 0]
    before = np.where(last == 0, 0, np.roll(last, 1))
    return Counter(zip(before.tolist(), last.tolist(), following.tolist(), strict=True))


def trigram_perplexity(run: dtfl.Run) -> float:
    """Interpolated Kneser-Ney, at the discount that is best on the test set."""
    data, size = run.data, run.data.schema.vocabulary
    counts, tested = np.zeros((2, size, size, size))
    for table, pair in (
        (counts, (data.x_train, data.y_train)),
        (tested, (data.x_test, data.y_test)),
    ):
        for trigram, count in trigrams(*pair).items():
            table[trigram] = count

    def smoothed(own: np.ndarray, discount: float, lower: np.ndarray) -> np.ndarray:
        total, kept = own.sum(-1, keepdims=True), np.maximum(own - discount, 0)
        kept = kept / np.maximum(total, 1)
        return kept + (1 - kept.sum(-1, keepdims=True)) * lower

    def perplexity(discount: float) -> float:
        pairs, chances = (counts > 0).sum(0), np.full(size, 1 / size)
        for own in ((pairs > 0).sum(0), pairs, counts):
            chances = smoothed(own, discount, chances)
        return float(np.exp(-(tested * np.log(chances)).sum() / tested.sum()))

    return min(map(perplexity, DISCOUNTS))


def quality(
    name: str, values: dict[str, Any], baseline: Callable[[dtfl.Run], float], options: Any
) -> None:
    rows = {}
    for strategy in options.strategies:
        for seed in options.seeds:
            folder, own = (
                options.out / f"{name}-{strategy}-{seed}",
                {"strategy": strategy, "seed": seed},
            )
            run = dtfl.run(values, own, out=folder, resume=True, quiet=True, report=False)
            rows[strategy, seed] = {
                run.summary["metric"]: run.summary["final_metric"],
                "central baseline": baseline(run),
                "pruned updates": (run.clients.pruning_ratio > 0).mean(),
                "clock_s": run.summary["clock_s"],
                "wall_s": run.summary["wall_s"],
            }
    show(name, pd.DataFrame(rows).T)


def plain_loss(outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if y.is_floating_point():
        return functional.mse_loss(outputs, y)
    return functional.cross_entropy(outputs.flatten(0, -2), y.flatten())


def plain_loop(experiment: dtfl.Experiment, shares: list[np.ndarray]) -> None:
    data, config, model = experiment.data, experiment.config, copy.deepcopy(experiment.model)
    x, y = torch.from_numpy(data.x_train), torch.from_numpy(data.y_train)
    start, results = experiment.model.state_dict(), []
    for rows in shares:
        model.load_state_dict(start)
        kind = torch.optim.AdamW if config.optimiser == "adamw" else torch.optim.SGD
        optimiser = kind(model.parameters(), config.learning_rate, weight_decay=0)
        for batch in torch.from_numpy(np.random.permutation(rows)).split(config.batch_size):
            optimiser.zero_grad()
            plain_loss(model(x[batch]), y[batch]).backward()
            optimiser.step()
        results.append(copy.deepcopy(model.state_dict()))


def speed(name: str, values: dict[str, Any], repeats: int) -> None:
    """Time one epoch of each of a cohort's devices, on the whole model."""
    experiment = dtfl.Experiment(dtfl.load_config(values))
    data, config, split = experiment.data, experiment.config, experiment.clients.partition
    devices = np.random.default_rng(0).permutation(np.flatnonzero(split.sizes))[:COHORT]
    shares, start = list(map(split.indices, devices)), arrays_of(experiment.model)
    trainer = Trainer(experiment.model, data.x_train, data.y_train, config, experiment.task)

    def ours() -> None:
        steps = (-(-len(rows) // config.batch_size) for rows in shares)
        pairs = zip(shares, steps, strict=True)
        list(trainer.train([Job(start, *pair, np.random.default_rng(0)) for pair in pairs]))

    def timed(work: Callable[[], None]) -> Figures:
        started_s = time.perf_counter()
        work()
        return {"seconds": time.perf_counter() - started_s}

    entrants = {"plain loop": partial(plain_loop, experiment, shares), "ours": ours}
    turns = in_turns({key: partial(timed, work) for key, work in entrants.items()}, repeats + 1)
    show(f"{name}: a cohort's training", compared(turns[1:], "seconds", "plain loop"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", default=["regression", "text", "speed"])
    parser.add_argument("--strategies", nargs="+", default=["twin", "fedavg"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("runs/other-tasks"))
    options = parser.parse_args()
    cases = scenarios(options.data.resolve(), options.out.resolve())
    if "regression" in options.parts:
        for name in ("diabetes", "parkinsons"):
            quality(name, cases[name], ridge_rmse, options)
    if "text" in options.parts:
        quality("shakespeare", cases["shakespeare"], trigram_perplexity, options)
    if "speed" in options.parts:
        for name in ("parkinsons", "shakespeare"):
            speed(name, cases[name], options.repeats)


if __name__ == "__main__":
    main()
