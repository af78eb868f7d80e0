"""The hierarchy's paper on MNIST: four strategies, two budgets, three seeds. It resumes if stopped.

`--part v` sweeps V, and `--part guidance` compares runs with and without the twins' guidance.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import dtfl_flower as dtfl

SETTING = Path(__file__).parents[1] / "examples" / "hierarchy.toml"
BUDGETS_J = [0.02, 0.05]


def measures(folder: Path) -> dict[str, float]:
    run = dtfl.Run(folder)
    rows, rho = run.hierarchy, run.config["hierarchy.rho"]
    attached, rounds = rows.edge.notna(), rows["round"]
    energy_j = rows.groupby("device").energy_j.mean() / run.config["hierarchy.edge-rounds"]
    latency_s = rows.groupby("round").latency_s.first().mean()
    return {
        "accuracy": 100 * run.rounds.accuracy.tail(10).mean(),
        "loss": run.rounds.loss.tail(10).mean(),
        "latency_s": latency_s,
        "energy_j": energy_j.mean(),
        "most_energy_j": energy_j.max(),
        "attached": 100 * attached.mean(),
        "objective": rho * rows.importance[attached].groupby(rounds).sum().mean()
        - (1 - rho) * latency_s,
    }


def measured(sweep: dict[str, Any], out: Path) -> pd.DataFrame:
    cells = dtfl.run_sweep({"base": str(SETTING), **sweep}, out=out).drop(columns="energy_j")
    return cells.join(pd.DataFrame([measures(out / folder) for folder in cells.folder]))


def paper(data: str, out: Path, quick: bool) -> None:
    own = {"hierarchy.budget-j": BUDGETS_J}
    sweep = {
        "config": {"dataset": data, "num-server-rounds": 20 if quick else 100},
        # hierfavg never looks at the budget, so one run serves both.
        "strategies": {"hierarchical": own, "game": own, "dacm": own, "hierfavg": {}},
        "seeds": [0] if quick else [0, 1, 2],
    }
    cells = measured(sweep, out)
    columns = ["accuracy", "loss", "latency_s", "energy_j", "most_energy_j", "attached"]
    keys = ["hierarchy.budget-j", "strategy"]
    print(cells[[*keys, "seed", *columns]].round(4).to_string(index=False))
    table = cells.groupby(keys)[columns].mean()
    table["most_energy_j"] = cells.groupby(keys).most_energy_j.max()
    print(table.round(4).to_string())


def sweep_v(data: str, out: Path, quick: bool) -> None:
    config = {"dataset": data, "num-server-rounds": 20, "hierarchy.budget-j": 0.01}
    cells = measured({"config": config, "grid": {"hierarchy.v": [1e-3, 1e-2, 0.1, 1]}}, out)
    columns = ["hierarchy.v", "objective", "energy_j", "most_energy_j", "attached", "latency_s"]
    print(cells[columns].round(4).to_string(index=False))


def guidance(data: str, out: Path, quick: bool) -> None:
    """The synthetic fleet, whose links fade and whose devices come and go."""
    sweep = {
        "config": {
            "dataset": data,
            "partition": "labels",
            "samples-per-client": 200,
            "hierarchy.edge-rounds": 4,
            "target-accuracy": 0.88,
            "num-server-rounds": 100,
        },
        "grid": {"hierarchy.guidance": [False, True]},
        "strategies": {"hierarchical": {"hierarchy.patience": [1.0, 1.2, 1.5, 2.0]}},
        "tuning": {"seeds": [3]},
        "seeds": [0] if quick else [0, 1, 2],
    }
    cells = dtfl.run_sweep(sweep, out=out).query("phase == 'report'")
    keys = ["hierarchy.guidance", "hierarchy.patience"]
    print(cells[[*keys, "seed", "time_to_target_s", "lost_share", "energy_j"]].to_string())
    plain_s, guided_s = cells.groupby("hierarchy.guidance").time_to_target_s.median()
    print(f"Ratio of the medians: {plain_s / guided_s:.2f}")


PARTS = {"paper": paper, "v": sweep_v, "guidance": guidance}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="an .npz file")
    parser.add_argument("--part", choices=PARTS, default="paper")
    parser.add_argument("--quick", action="store_true", help="one seed and 20 rounds")
    parser.add_argument("--out", type=Path, default=Path("runs", "hierarchy"))
    arguments = parser.parse_args()
    out = arguments.out / (arguments.part + "-quick" * arguments.quick)
    PARTS[arguments.part](str(arguments.mnist.resolve()), out, arguments.quick)


if __name__ == "__main__":
    main()
