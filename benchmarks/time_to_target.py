"""Compares `twin` with `fedavg` waiting up to 60 s, on a scenario file. It resumes if stopped."""

import argparse
from pathlib import Path

import dtfl_flower as dtfl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", type=Path, help="a config with a target accuracy")
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    sweep = {
        "base": str(arguments.scenario),
        "config": {"data-dir": str(arguments.data_dir)},
        "strategies": {"twin": {}, "fedavg": {"deadline-s": 60}},
        "seeds": arguments.seeds,
    }
    results = dtfl.run_sweep(sweep, out=arguments.out or Path("runs", arguments.scenario.stem))
    columns = ["strategy", "seed", "time_to_target_s", "rounds", "lost_share", "energy_j"]
    print(results[[*columns, "fairness", "worst_class_accuracy"]].round(3).to_string(index=False))


if __name__ == "__main__":
    main()
