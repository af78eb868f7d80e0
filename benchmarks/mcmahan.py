"""Reproduces FedAvg's rounds to 97% on MNIST (McMahan et al., 2017). It resumes if stopped."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import dtfl_flower as dtfl
from twins.base.storage import replacing

TARGET = 0.97
PUBLISHED = {  # (partition, local epochs, batch size): rounds
    ("iid", 1, 50): 144,
    ("iid", 1, 10): 92,
    ("iid", 10, 50): 45,
    ("iid", 10, 10): 34,
    ("shards", 1, 50): 1183,
}
LEARNING_RATES = [0.0464, 0.1, 0.215, 0.464]
PATIENCE = 1.5
CONFIG = {
    "strategy": "fedavg",
    "model": "2nn",
    "standardise": False,
    "fleet": "ideal",
    "num-clients": 100,
    "cohort-size": 10,
    "deadline-s": 1e6,
    "target-accuracy": TARGET,
}


def rounds_to_target(folder: Path) -> float:
    """The paper counts to where the best accuracy so far first reaches the target."""
    rounds = dtfl.Run(folder).rounds
    return float(rounds["round"][rounds.accuracy >= TARGET].min())


def centred_copy(mnist: Path, folder: Path) -> Path:
    """Write the images in [-0.5, 0.5]. The paper does not say how it scaled them."""
    path = folder / "mnist-centred.npz"
    if not path.exists():
        with np.load(mnist) as arrays, replacing(path) as scratch:
            images = {name: arrays[name] / np.float32(255) - 0.5 for name in ("x_train", "x_test")}
            np.savez(scratch, **images, y_train=arrays["y_train"], y_test=arrays["y_test"])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="MNIST as an .npz file")
    parser.add_argument("--out", type=Path, default=Path("runs/mcmahan"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--centred", action="store_true", help="inputs in [-0.5, 0.5], not [0, 1]")
    arguments = parser.parse_args()
    data = centred_copy(arguments.mnist, arguments.out) if arguments.centred else arguments.mnist
    rows = []
    for (partition, epochs, batch_size), published in PUBLISHED.items():
        cell = {"partition": partition, "local-epochs": epochs, "batch-size": batch_size}
        limits = {"dataset": str(data), "num-server-rounds": int(PATIENCE * published)}
        sweep = {
            "config": CONFIG | cell | limits,
            "grid": {"learning-rate": LEARNING_RATES},
            "seeds": arguments.seeds,
        }
        out = arguments.out / f"{partition}-e{epochs}-b{batch_size}"
        results = dtfl.run_sweep(sweep, out=out, report=False)
        rounds = pd.Series([rounds_to_target(out / folder) for folder in results.folder])
        by_rate = rounds.fillna(float("inf")).groupby(results["learning-rate"]).median()
        ours = {"ours": by_rate.min(), "learning-rate": by_rate.idxmin()}
        rows.append(cell | {"published": published} | ours | {"ratio": by_rate.min() / published})
        print(by_rate.to_string())
    print(pd.DataFrame(rows).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
