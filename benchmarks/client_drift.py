"""Rounds and simulated time to a target on Fashion-MNIST, where each device holds two classes.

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
    "local-epochs": 2,
    "num-server-rounds": 200,
}
LEARNING_RATES = [0.01, 0.02, 0.05, 0.1, 0.2]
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
            most = int(min(CONFIG["num-server-rounds"], fewest - total))
            limit = {"learning-rate": rate, "seed": seed, "num-server-rounds": max(most, 1)}
            total += to_target(values | limit)["rounds"]
            if total == np.inf:
                break
        print(f"{values['client']} at {rate:g}: {total / len(TUNING_SEEDS):g} rounds", flush=True)
        if total < fewest:
            best, fewest = rate, total
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="", help="holds Fashion-MNIST's files")
    parser.add_argument("--target", type=float, default=0.82)
    parser.add_argument("--rates", type=float, nargs="+", default=LEARNING_RATES)
    parser.add_argument("--clients", nargs="+", default=["scaffold", "plain"])
    arguments = parser.parse_args()
    rows = {}
    for client in arguments.clients:
        values = {"client": client, "strategy": "fedavg", "data-dir": arguments.data_dir}
        values["target-accuracy"] = arguments.target
        rate = values["learning-rate"] = tuned(values, arguments.rates)
        for seed in SEEDS:
            rows[client, rate, seed] = to_target(values | {"seed": seed})
    table = pd.DataFrame(rows).T.rename_axis(["client", "learning rate", "seed"])
    show(f"To {arguments.target:.0%}", table)
    show("Means", table.groupby(["client", "learning rate"]).mean())


if __name__ == "__main__":
    main()
