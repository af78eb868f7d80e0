"""`twin` with its defaults against tuned baselines, and its ablations. It resumes if stopped.

SCENARIOS is the folder of cork-2nn.toml and cork-cnn.toml. Baselines are tuned on one seed, and
everything is reported on three others. Each part writes a table beside its runs.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from climbing import DEADLINES_S, Runs, Values, climb, ends_of_ladders, time_to_target_s
from joblib import Parallel, delayed
from scenarios import altered_fleets, correlated_data

import dtfl_flower as dtfl

TUNING_SEED, SEEDS = 3, (0, 1, 2)
TWIN = {"strategy": "twin"}
AMPLE_S = 1500.0
FEDCS = {"strategy": "fedcs", "fedcs.fraction": 0.7, "fedcs.time-share": 0.8}
BASELINES: dict[str, Values] = {
    "fedcs": FEDCS,
    "fedcs, stopping in time": {**FEDCS, "fedcs.stop-in-time": True},
    "oort": {"strategy": "oort", "cohort-size": 10, "oort.percentile": 10.0},
    "over-selection": {
        "strategy": "over-selection",
        "cohort-size": 10,
        "over-selection.factor": 2.0,
    },
    "fedbuff": {"strategy": "fedbuff", "cohort-size": 20, "fedbuff.buffer": 10},
    "heterofl": {"strategy": "heterofl", "cohort-size": 20, "heterofl.rates": 2},
    "fedavg": {"strategy": "fedavg", "cohort-size": 20},
}
"""Where each climb starts."""


class Pace(NamedTuple):
    """Where a scenario's climbs start, and how long they follow a run. Reports follow twice that."""

    deadline_s: float
    horizon_s: float


PACES = {
    "cork-2nn": Pace(9.61, 1250),
    "cork-cnn": Pace(14.42, 1600),
    "correlated": Pace(4.27, 750),
    "links x 0.2": Pace(32.44, 4000),
    "links x 5": Pace(6.41, 1000),
    "no signal or distance": Pace(9.61, 1250),
}
ABLATIONS: dict[str, Values] = {
    "twin": {},
    "twin-paper": {"strategy": "twin-paper"},
    "no predictor": {"predictor.rule": True},
    "no pruning": {"pruning.min-width": 1.0},
    "no shares": {"twin.shares": False},
    "no per-device steps": {"twin.steps": False, "twin.stop-in-time": False},
    "no pre-training": {"predictor.pretrain": False},
    "no fine-tuning": {"predictor.fine-tune": False},
    **{f"tau {tau}": {"twin.threshold": tau} for tau in (0.5, 0.97)},
    **{f"window {length}": {"predictor.window": length} for length in (2, 16)},
    "oracle": {"strategy": "oracle"},
}


def row_of(name: str, found: list[dtfl.Run]) -> Values:
    times_s = pd.Series(map(time_to_target_s, found))
    return {
        "name": name,
        "median_s": times_s.median(),
        "times_s": " ".join(f"{time_s:.0f}" for time_s in times_s),
        "followed_s": min(run.summary["clock_s"] for run in found),
        "lost": 100 * pd.Series(run.summary["lost_share"] for run in found).mean(),
        "folders": " ".join(run.folder.name for run in found),
    }


def in_parallel(jobs: list[Callable[[], object]]) -> list:
    return Parallel(n_jobs=-1, batch_size=1)(delayed(job)() for job in jobs)


def tuned(runs: Runs, name: str, pace: Pace) -> tuple[Values, int]:
    # Those that do not pick the quickest devices start a rung higher.
    rung = DEADLINES_S.index(pace.deadline_s) + (not name.startswith("fedcs"))
    start = {**BASELINES[name], "deadline-s": DEADLINES_S[rung], "local-epochs": 2}
    return climb(runs, start, TUNING_SEED, pace.horizon_s)


def baseline_row(runs: Runs, name: str, pace: Pace) -> Values:
    best, tried = tuned(runs, name, pace)
    row = row_of(name, [runs.run(best, seed, 2 * pace.horizon_s) for seed in SEEDS])
    setting = " ".join(f"{key}={value}" for key, value in best.items() if key != "strategy")
    return row | {"setting": setting, "tried": tried, "ends": " ".join(ends_of_ladders(best))}


def race(runs: Runs, names: list[str], pace: Pace) -> pd.DataFrame:
    rows = in_parallel([partial(baseline_row, runs, name, pace) for name in names])
    ours = in_parallel([partial(runs.run, TWIN, seed) for seed in SEEDS])
    table = pd.DataFrame([row_of("twin", ours), *rows])
    return table.assign(ratio=table.median_s / table.median_s[0])


def quality(runs: Runs, entrants: dict[str, Values], until_s: float) -> pd.DataFrame:
    """Accuracy is the mean of the evaluations in the last tenth of the time."""
    cells = [(name, seed) for name in entrants for seed in SEEDS]
    endless = {"target-accuracy": 0.0, "num-server-rounds": 10**6}
    found = in_parallel([partial(runs.run, entrants[n] | endless, s, until_s) for n, s in cells])
    last = {
        cell: run.rounds.query("clock_s > 0.9 * @until_s")
        for cell, run in zip(cells, found, strict=True)
    }
    means = pd.concat(last, names=["name", "seed"]).groupby(["name", "seed"], sort=False)
    columns = ["accuracy", "worst_class_accuracy"]
    return (100 * means[columns].mean().groupby("name", sort=False).mean()).reset_index()


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.scenarios, self.out = arguments.scenarios, arguments.out
        self.data_dir, self.names = arguments.data_dir.resolve(), arguments.baselines

    def runs(self, scenario: str, **shared: object) -> Runs:
        values = {"data-dir": str(self.data_dir), "predictor.explain-rounds": 0, **shared}
        return Runs(self.scenarios / f"{scenario}.toml", values, self.out / scenario)

    def cork(self, scenario: str, hopeless_gap: float = 1.0) -> pd.DataFrame:
        runs = replace(self.runs(scenario), hopeless_gap=hopeless_gap)
        table = race(runs, self.names, PACES[scenario])
        folders = [runs.folder / name for names in table.folders for name in names.split()]
        dtfl.write_report(folders, self.out / f"{scenario}-report")
        return table

    def correlated(self) -> pd.DataFrame:
        data = correlated_data(self.data_dir, self.out.resolve() / "correlated.npz")
        shared = {"dataset": str(data), "predictor.explain-rounds": 0}
        runs = Runs(Path(__file__).with_name("correlated.toml"), shared, self.out / "correlated")
        table = race(runs, self.names, pace := PACES["correlated"])
        entrants = {"twin": TWIN} | {name: tuned(runs, name, pace)[0] for name in self.names}
        entrants["fedavg, waiting 60 s"] = {"strategy": "fedavg"}
        return table.merge(quality(runs, entrants, AMPLE_S), "right")

    def ideal(self) -> pd.DataFrame:
        entrants = {"twin": TWIN, "fedavg": {"strategy": "fedavg"}}
        return quality(self.runs("cork-2nn", fleet="ideal"), entrants, 200.0)

    def ablation(self) -> pd.DataFrame:
        runs = self.runs("cork-2nn")
        cells = [TWIN | values for values in ABLATIONS.values()]
        found = in_parallel([partial(runs.run, cell, seed) for cell in cells for seed in SEEDS])
        return pd.DataFrame(
            row_of(name, found[len(SEEDS) * row :][: len(SEEDS)])
            for row, name in enumerate(ABLATIONS)
        )

    def fleets(self) -> pd.DataFrame:
        fleet = Path(dtfl.load_config(self.scenarios / "cork-2nn.toml").fleet)
        return pd.concat(
            race(self.runs("cork-2nn", fleet=str(path)), ["fedcs"], PACES[name]).assign(fleet=name)
            for name, path in altered_fleets(fleet, self.out.resolve()).items()
        )


PARTS: dict[str, Callable[[Study], pd.DataFrame]] = {
    "cork-2nn": lambda study: study.cork("cork-2nn"),
    "correlated": Study.correlated,
    "ideal": Study.ideal,
    "ablation": Study.ablation,
    "fleets": Study.fleets,
    "cork-cnn": lambda study: study.cork("cork-cnn", hopeless_gap=0.005),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", type=Path)
    parser.add_argument("data_dir", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--out", type=Path, default=Path("runs", "time-to-target"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        table = PARTS[part](Study(arguments))
        table.to_csv(arguments.out / f"{part}.csv", index=False)
        print(part, table.drop(columns="folders", errors="ignore").round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
