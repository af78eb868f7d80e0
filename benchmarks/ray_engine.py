"""Times a FedAvg round on a local Ray cluster of two one-core nodes, and on the batched engine.

The batched engine gets one core, as each actor does, and then both. The overhead is what a round on
Ray takes beyond half of that on one core.
"""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
from ray.cluster_utils import Cluster
from timing import Figures, in_turns, show, timed_run

COHORTS = {"2nn": (2, 20, 100, 500), "cnn": (2, 20, 100)}


def on_one_core(values: dict[str, Any]) -> Figures:
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        return timed_run(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--repeats", type=int, default=3)
    given, node, rows = parser.parse_args(), {"num_cpus": 1}, {}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    os.environ["RAY_ADDRESS"] = cluster.address
    shared = {"dataset": "fashion-mnist", "data-dir": given.data_dir.resolve(), "fleet": "ideal"}
    shared |= {"strategy": "fedavg", "partition": "sampled", "samples-per-client": 128}
    shared |= {"num-clients": 1000, "num-server-rounds": 8, "evaluate-every": 100}
    try:
        for model, cohorts in COHORTS.items():
            for cohort in cohorts:
                values = shared | {"model": model, "cohort-size": cohort}
                entrants = {
                    "one core": partial(on_one_core, values),
                    "two cores": partial(timed_run, values),
                    "ray": partial(timed_run, values | {"engine": "ray"}),
                }
                rows[model, cohort] = in_turns(entrants, given.repeats)["round_s"].median()
    finally:
        cluster.shutdown()
    table = pd.DataFrame(rows).T
    show("Seconds a round", table.assign(overhead=table["ray"] - table["one core"] / 2))


if __name__ == "__main__":
    main()
