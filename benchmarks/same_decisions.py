"""Shows that a change of the code leaves every strategy's decisions and weights as they were.

    python benchmarks/same_decisions.py BEFORE                  # in the old checkout
    python benchmarks/same_decisions.py AFTER --against BEFORE  # in the new one

Runs that a folder already holds are kept. Those on Flower's engine need `--flower`.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

import dtfl_flower as dtfl
from dtfl_flower.config.registry import FLOWER_STRATEGIES, STRATEGIES
from dtfl_flower.launch.superlink import PrivateFlower

SHARED = {"num-server-rounds": 12, "num-clients": 40, "cohort-size": 12, "partition": "dirichlet"}
SHARED |= {"model-mbit": 20.0, "deadline-s": 8.0, "batch-size": 16}
PAID = {"incentive.scheme": "marginal", "incentive.expel-after": 2, "participants.adaptation": 0.5}
PAID |= {f"participants.{name}": 0.1 for name in ("stalling", "free-riding", "mislabelling")}
UNABLE = {f"participants.cannot-{name}": 0.3 for name in ("shrink", "limit-steps", "stop-early")}
CASES: dict[str, dict[str, Any]] = {
    **{name: {"strategy": name} for name in (*STRATEGIES, *FLOWER_STRATEGIES)},
    **{f"{name}-paid": {"strategy": name, **PAID} for name in ("twin", "refl", "heterofl", "game")},
    **{f"{name}-unable": {"strategy": name, **UNABLE} for name in ("twin", "fedrolex")},
    "twin-own-deadline": {"deadline-s": 0.0, "num-server-rounds": 30},
    "twin-shards": {"deadline-s": 0.0, "partition": "shards", "num-clients": 8},
    "twin-cnn-adam": {"model": "cnn", "server.optimiser": "adam"},
    "fedbuff-yogi": {"strategy": "fedbuff", "server.optimiser": "yogi", "fedbuff.buffer": 4},
    "hierarchical-guided": {"strategy": "hierarchical", "hierarchy.guidance": True},
    "drained": {"strategy": "over-selection", "hardware.battery-wh": 0.005},
}
ON_FLOWER = {
    f"{name}-flower-{api}": {**CASES[name], "engine": "flower", "api": api, "num-server-rounds": 4}
    for api, names in (
        ("train", ("twin-unable", "refl-paid", "game", "FedAdam", "power-of-choice")),
        ("fit", ("twin-unable", "twin-paper", "heterofl-paid")),
    )
    for name in names
}
DECISIONS = ["round", "device", "outcome", "local_steps", "bytes_up", "bytes_down", "explored"]
FIGURES = ["pruning_ratio", "bandwidth_share", "started_s", "duration_s", "energy_j"]


def record(values: dict[str, Any], folder: Path) -> dtfl.Run:
    if not (folder / "summary.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        if values.get("engine") == "flower":
            with PrivateFlower() as flower:
                root, out = Path(dtfl.__file__).parents[1], folder.with_name("unfinished")
                flower.run(root, values | {"out-dir": str(out)}, values["num-clients"])
            next(out.rglob("summary.json")).parent.rename(folder)
        else:
            dtfl.run(values, out=folder, quiet=True, report=False)
    return dtfl.Run(folder)


def difference(now: dtfl.Run, then: dtfl.Run) -> str:
    try:
        columns = DECISIONS + FIGURES
        pd.testing.assert_frame_equal(now.clients[columns], then.clients[columns], rtol=1e-6)
        columns = ["clock_s", "deadline_s", "bytes_down", "energy_j", "model_width", "note"]
        pd.testing.assert_frame_equal(now.rounds[columns], then.rounds[columns], rtol=1e-6)
    except AssertionError as error:
        return f"OTHER DECISIONS: {' '.join(str(error).split())[:200]}"
    ours, theirs = (load_file(run.folder / "model.safetensors") for run in (now, then))
    largest = max(np.abs(ours[name] - theirs[name]).max() for name in theirs)
    return f"the same {len(now.clients)} decisions; weights within {largest:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--flower", action="store_true")
    given = parser.parse_args()
    for name, values in (CASES | (ON_FLOWER if given.flower else {})).items():
        run = record(SHARED | values, given.out.resolve() / name)
        verdict = difference(run, dtfl.Run(given.against / name)) if given.against else "recorded"
        print(f"{name:28} {verdict}", flush=True)


if __name__ == "__main__":
    main()
