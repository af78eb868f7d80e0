"""Reproduces NIID-Bench's FedAvg on Fashion-MNIST under Dirichlet 0.5. It resumes if stopped."""

import argparse
import statistics
from pathlib import Path

import dtfl_flower as dtfl

PUBLISHED = "88.09 +- 0.29"  # As reproduced in Flower's baselines.
CONFIG = {
    "strategy": "fedavg",
    "dataset": "fashion-mnist",
    "standardise": False,
    "model": "lenet",
    "partition": "dirichlet",
    "dirichlet-alpha": 0.5,
    "dirichlet-balance": True,
    "fleet": "ideal",
    "deadline-s": 1e6,
    "num-clients": 10,
    "cohort-size": 10,
    "num-server-rounds": 50,
    "local-epochs": 10,
    "batch-size": 64,
    "learning-rate": 0.01,
    "momentum": 0.9,
    "weight-decay": 1e-5,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--out", type=Path, default=Path("runs/niid-bench"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    sweep = {"config": CONFIG | {"data-dir": str(arguments.data_dir)}, "seeds": arguments.seeds}
    results = dtfl.run_sweep(sweep, out=arguments.out, report=False)
    best = [100 * dtfl.Run(arguments.out / cell).rounds.accuracy.max() for cell in results.folder]
    print("Best accuracy by seed:", ", ".join(f"{accuracy:.2f}" for accuracy in best))
    print(
        f"Ours {statistics.mean(best):.2f} +- {statistics.pstdev(best):.2f}; published {PUBLISHED}"
    )


if __name__ == "__main__":
    main()
