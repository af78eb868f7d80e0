"""Rounds and simulated time to a target on Fashion-MNIST, where each device holds few classes.

Each client algorithm's learning rate is tuned on other seeds than those reported.
"""

import argparse
import tempfile
from typing import Any

import numpy as np
import pandas as pd
from timing import show

import dtfl_flower as dtfl

CONFIG: dict[str, Any] = {
    "dataset": "fashion-mnist",
    "partition": "shards",
    "num-clients": 100,
    "cohort-size": 20,
}
MOST_ROUNDS = 200
CASES: dict[str, dict[str, Any]] = {
    "two-classes": {"local-epochs": 2, "target-accuracy": 0.82},
    "one-class": {
        "shards-per-client": 1,
        "samples-per-client": 100,
        "local-epochs": 5,
        "batch-size": 20,
        "target-accuracy": 0.75,
    },
}
LEARNING_RATES = {
    "two-classes": [0.005, 0.01, 0.02, 0.05, 0.1, 0.2],
    "one-class": [0.01, 0.03, 0.1, 0.2, 0.3],
}
TUNING_SEEDS, SEEDS = [10, 11], [0, 1, 2]


def to_target(values: dict[str, Any]) -> dict[str, float]:
    """A run that misses the target takes for ever."""
    with tempfile.TemporaryDirectory() as out:
        summary = dtfl.run(CONFIG | values, out=out, quiet=True, report=False).summary
    figures = {
        "rounds": summary["rounds"],
        "time_s": summary["time_to_target_s"],
        "megabytes": (summary["bytes_up"] + summary["bytes_down"]) / 1e6,
    }
    return dict.fromkeys(figures, np.inf) if figures["time_s"] is None else figures


def tuned(values: dict[str, Any], rates: list[float]) -> float:
    """A rate is given up once it has taken more rounds than the best so far."""
    best, fewest = rates[0], np.inf
    for rate in sorted(rates, key=lambda rate: abs(np.log(rate / np.median(rates)))):
        total = 0.0
        for seed in TUNING_SEEDS:
            most = int(min(MOST_ROUNDS, fewest - total))
            limit = {"learning-rate": rate, "seed": seed, "num-server-rounds": max(most, 1)}
            total += to_target(values | limit)["rounds"]
            if total == np.inf:
                break
        outcome = "given up" if total == np.inf else f"{total / len(TUNING_SEEDS):g} rounds"
        print(f"{values['client']} at {rate:g}: {outcome}", flush=True)
        if total < fewest:
            best, fewest = rate, total
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="", help="holds Fashion-MNIST's files")
    parser.add_argument("--case", choices=list(CASES), default="one-class")
    parser.add_argument("--rates", type=float, nargs="+", help="to tune over")
    parser.add_argument("--clients", nargs="+", default=["scaffold", "plain"])
    arguments = parser.parse_args()
    rows = {}
    for client in arguments.clients:
        values = {"client": client, "strategy": "fedavg", "data-dir": arguments.data_dir}
        values |= CASES[arguments.case] | {"num-server-rounds": MOST_ROUNDS}
        rate = values["learning-rate"] = tuned(
            values, arguments.rates or LEARNING_RATES[arguments.case]
        )
        for seed in SEEDS:
            rows[client, rate, seed] = to_target(values | {"seed": seed})
    table = pd.DataFrame(rows).T.rename_axis(["client", "learning rate", "seed"])
    show(f"To {CASES[arguments.case]['target-accuracy']:.0%}", table)
    show("Means", table.groupby(["client", "learning rate"]).mean())


if __name__ == "__main__":
    main()
