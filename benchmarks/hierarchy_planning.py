"""How often the association search finds the optimum, and how long planning a round takes."""

import itertools
import time
from pathlib import Path

import numpy as np
from hierarchy_cases import random_problem

import dtfl_flower as dtfl
from dtfl_flower.running.engines import simulated_channel
from dtfl_flower.running.factories import build_strategy
from strategies.hierarchy.problem import DETACHED
from strategies.hierarchy.search import search

SETTING = Path(__file__).parents[1] / "examples" / "hierarchy.toml"


def hits() -> tuple[int, int]:
    everything = np.array(list(itertools.product([DETACHED, 0, 1], repeat=6)))
    found = np.zeros(2, int)
    for seed in range(200):
        problem = random_problem(np.random.default_rng(seed), 6, 2)
        objective = problem.solve(np.stack([search(problem), problem.strongest])).objective
        found += objective >= problem.solve(everything).objective.max() - 1e-12
    return int(found[0]), int(found[1])


def planning_s(devices: int, edges: int, seed: int, most_queue_j: float) -> float:
    """Time the cloud's whole plan, its poll included, with calibrated twins and random queues."""
    values = {"dataset": "digits", "partition": "sampled", "num-clients": devices, "seed": seed}
    experiment = dtfl.Experiment(dtfl.load_config(SETTING, {**values, "hierarchy.edges": edges}))
    channel = simulated_channel(experiment, experiment.clients.work)
    cloud, rng = build_strategy(experiment, channel).cloud, np.random.default_rng(seed)
    twins, everyone = cloud.estimator.twins, np.arange(devices)
    twins.make_room(everyone)
    gflops = experiment.fleet.process.states_at(everyone, np.zeros((devices, 1))).gflops
    twins.table["log_gflops"] = np.log(gflops[:, 0])
    cloud.queues_j = dict(enumerate(rng.uniform(0, most_queue_j, devices).tolist()))
    cloud.losses = dict(enumerate(rng.uniform(0.1, 1.5, devices).tolist()))
    started_s = time.perf_counter()
    cloud.plan(2, channel)
    return time.perf_counter() - started_s


def main() -> None:
    print("Optimum found in 200 cases: {} by the search, {} by the strongest edge".format(*hits()))
    for devices, edges, seeds in ((50, 5, 10), (1000, 20, 3)):
        cases = itertools.product(range(seeds), (0.001, 0.03, 0.3))
        times_ms = [1000 * planning_s(devices, edges, *case) for case in cases]
        print(
            f"{devices} devices: median {np.median(times_ms):.0f} ms, most {max(times_ms):.0f} ms"
        )


if __name__ == "__main__":
    main()
