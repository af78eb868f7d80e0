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
from climbing import Runs, Values, accuracy_at, climb, ends_of_ladders, moved, time_to_target_s
from joblib import Parallel, delayed
from scenarios import altered_fleets, correlated_data

import dtfl_flower as dtfl

TUNING_SEED, SEEDS = 3, (0, 1, 2)
TWIN = {"strategy": "twin"}
GROWTH = {"start-width": 0.25}
CORRELATED_TARGET = 0.8
AMPLE_S, IDEAL_S = 1000.0, 100.0
ENDLESS = {"target-accuracy": 0.0, "num-server-rounds": 10**6}


def _start(strategy: str, deadline_s: float, epochs: int, values: Values) -> Values:
    return {"strategy": strategy, **values, "deadline-s": deadline_s, "local-epochs": epochs}


STOPPING = {"fedcs.fraction": 0.2, "fedcs.time-share": 0.8, "fedcs.stop-in-time": True}
BASELINES: dict[str, Values] = {
    "heterofl": _start("heterofl", 6.41, 2, {"cohort-size": 10, "heterofl.rates": 3}),
    "fedcs, stopping in time": _start("fedcs", 9.61, 4, STOPPING),
    "fedcs": _start("fedcs", 9.61, 2, {"fedcs.fraction": 0.4, "fedcs.time-share": 0.65}),
    "oort": _start("oort", 14.42, 8, {"cohort-size": 10, "oort.percentile": 10.0}),
    "fedbuff": _start("fedbuff", 21.62, 4, {"cohort-size": 10, "fedbuff.buffer": 5}),
    "over-selection": _start(
        "over-selection", 14.42, 2, {"cohort-size": 10, "over-selection.factor": 2.0}
    ),
    "fedavg": _start("fedavg", 14.42, 2, {"cohort-size": 40}),
}
"""Where each climb on cork-2nn starts: at the end of a longer climb, which it thus checks.
The other scenarios start near there."""


class Pace(NamedTuple):
    horizon_s: float
    """How long a run is followed in tuning."""
    patience_s: float
    """The same in reporting. The two leading baselines are followed three times as long."""
    longer: int = 0
    """The rungs by which a climb's first deadline differs from that on cork-2nn."""
    more_work: int = 0


PACES = {
    "cork-2nn": Pace(1250, 2500),
    "cork-cnn": Pace(800, 1200, longer=1, more_work=-1),
    "correlated": Pace(400, AMPLE_S, longer=-2),
    "links x 0.2": Pace(4000, 8000, longer=3),
    "links x 5": Pace(1000, 2000, longer=-1),
    "no signal or distance": Pace(1250, 2500),
    "cork-2nn with growth": Pace(700, 1400, longer=-2),
}
ABLATIONS: dict[str, Values] = {
    "twin": {},
    "twin-paper": {"strategy": "twin-paper"},
    "no predictor": {"predictor.rule": True},
    "no pruning": {"pruning.min-width": 1.0},
    "no growth": {"start-width": 1.0},
    "no haste": {"twin.hasty-rounds": 0},
    "no shares": {"twin.shares": False},
    "no per-device steps": {"twin.steps": False, "twin.stop-in-time": False},
    "no pre-training": {"predictor.pretrain": False},
    "no fine-tuning": {"predictor.fine-tune": False},
    **{f"tau {tau}": {"twin.threshold": tau} for tau in (0.5, 0.97)},
    **{f"window {length}": {"predictor.window": length} for length in (2, 16)},
    "oracle": {"strategy": "oracle"},
    "link sensor": {"link-sensor": True},
    **{f"delay {delay_s}": {"latency-s": delay_s} for delay_s in (0.1, 10.0)},
}


def row_of(found: list[dtfl.Run], until_s: float) -> Values:
    """The accuracy is that at `until_s`, or at the target if that came first."""
    times_s = pd.Series(map(time_to_target_s, found))
    return {
        "median_s": times_s.median(),
        "times_s": " ".join(f"{time_s:.0f}" for time_s in times_s),
        "accuracy": 100 * pd.Series(accuracy_at(run, until_s) for run in found).median(),
        "lost": 100 * pd.Series(run.summary["lost_share"] for run in found).mean(),
        "folders": " ".join(run.folder.name for run in found),
    }


def written(entrants: dict[str, Values]) -> list[str]:
    return [" ".join(f"{k}={v}" for k, v in each.items()) for each in entrants.values()]


def in_parallel(jobs: list[Callable[[], object]]) -> list:
    return Parallel(n_jobs=-1, batch_size=1)(delayed(job)() for job in jobs)


def on_seeds(runs: Runs, entrants: dict[str, Values], until_s: float) -> dict[str, list[dtfl.Run]]:
    jobs = [partial(runs.run, each, seed, until_s) for each in entrants.values() for seed in SEEDS]
    found = iter(in_parallel(jobs))
    return {name: [next(found) for _ in SEEDS] for name in entrants}


def results(runs: Runs, entrants: dict[str, Values], until_s: float) -> pd.DataFrame:
    found = on_seeds(runs, entrants, until_s)
    return pd.DataFrame([row_of(own, until_s) for own in found.values()], list(found))


def quality(runs: Runs, entrants: dict[str, Values], until_s: float, target: float) -> pd.DataFrame:
    """Accuracy is the mean of the evaluations in the last fifth of the time."""
    found = on_seeds(runs, entrants, until_s)

    def means(run: dtfl.Run) -> pd.Series:
        late = run.rounds[run.rounds.clock_s > 0.8 * until_s]
        return 100 * late[["accuracy", "worst_class_accuracy"]].mean()

    table = pd.DataFrame({name: sum(map(means, own)) / len(own) for name, own in found.items()}).T
    times_s = [pd.Series(time_to_target_s(run, target) for run in own) for own in found.values()]
    return table.assign(
        median_s=[each.median() for each in times_s],
        lost=[row_of(own, until_s)["lost"] for own in found.values()],
    )


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.scenarios, self.out = arguments.scenarios, arguments.out
        self.data_dir, self.names = arguments.data_dir.resolve(), arguments.baselines

    def runs(self, scenario: str, **shared: object) -> Runs:
        values = {"data-dir": str(self.data_dir), "predictor.explain-rounds": 0, **shared}
        return Runs(self.scenarios / f"{scenario}.toml", values, self.out / scenario)

    def tuned(self, runs: Runs, name: str, scenario: str) -> tuple[Values, int]:
        pace, start = PACES[scenario], BASELINES[name]
        start = moved(moved(start, "deadline-s", pace.longer), "local-epochs", pace.more_work)
        return climb(runs, start, TUNING_SEED, pace.horizon_s)

    def race(self, runs: Runs, names: list[str], scenario: str) -> pd.DataFrame:
        climbs = in_parallel([partial(self.tuned, runs, name, scenario) for name in names])
        settings = {"twin": TWIN} | {n: best for n, (best, _) in zip(names, climbs, strict=True)}
        patience_s = PACES[scenario].patience_s
        table = results(runs, settings, patience_s)
        ranked = table[1:].sort_values(["median_s", "accuracy"], ascending=[True, False]).index
        further = {name: settings[name] for name in ("twin", *ranked[:2])}
        table.update(results(runs, further, 3 * patience_s).drop(columns="accuracy"))
        return table.assign(
            ratio=table.median_s / table.median_s["twin"],
            tried=[0, *(tried for _, tried in climbs)],
            ends=[" ".join(ends_of_ladders(values)) for values in settings.values()],
            setting=written(settings),
        )

    def cork(self, scenario: str, hopeless_gap: float = 1.0) -> pd.DataFrame:
        return self.reported(replace(self.runs(scenario), hopeless_gap=hopeless_gap), scenario)

    def reported(self, runs: Runs, scenario: str) -> pd.DataFrame:
        table = self.race(runs, self.names, scenario)
        drawn = table.sort_values(["median_s", "accuracy"], ascending=[True, False]).folders[:5]
        folders = [runs.folder / name for names in drawn for name in names.split()]
        dtfl.write_report(folders, self.out / f"{scenario}-report")
        return table

    def correlated(self) -> pd.DataFrame:
        data = correlated_data(self.data_dir, self.out.resolve() / "correlated.npz")
        shared = {"dataset": str(data), "predictor.explain-rounds": 0}
        runs = Runs(Path(__file__).with_name("correlated.toml"), shared, self.out / "correlated")
        climbs = in_parallel([partial(self.tuned, runs, name, "correlated") for name in self.names])
        tuned = {name: best for name, (best, _) in zip(self.names, climbs, strict=True)}
        entrants = {"twin": TWIN, **tuned, "fedavg, waiting 60 s": {"strategy": "fedavg"}}
        # With no target to end them, the same runs give both the time and the final quality.
        runs = replace(runs, shared=shared | ENDLESS)
        return quality(runs, entrants, AMPLE_S, CORRELATED_TARGET).assign(setting=written(entrants))

    def ideal(self) -> pd.DataFrame:
        runs = self.runs("cork-2nn", fleet="ideal", **ENDLESS)
        return quality(runs, {"twin": TWIN, "fedavg": {"strategy": "fedavg"}}, IDEAL_S, 0.82)

    def ablation(self) -> pd.DataFrame:
        entrants = {name: TWIN | values for name, values in ABLATIONS.items()}
        return results(self.runs("cork-2nn"), entrants, PACES["cork-2nn"].patience_s)

    def growing(self) -> pd.DataFrame:
        """Let the baselines grow from the width at which `twin` starts."""
        return self.reported(self.runs("cork-2nn", **GROWTH), "cork-2nn with growth")

    def growth(self) -> pd.DataFrame:
        entrants = {name: TWIN | ABLATIONS[name] for name in ("twin", "no growth")}
        return results(self.runs("cork-cnn"), entrants, 3 * PACES["cork-cnn"].patience_s)

    def fleets(self) -> pd.DataFrame:
        fleet = Path(dtfl.load_config(self.scenarios / "cork-2nn.toml").fleet)
        return pd.concat(
            self.race(self.runs("cork-2nn", fleet=str(path)), ["fedcs"], name).assign(fleet=name)
            for name, path in altered_fleets(fleet, self.out.resolve()).items()
        )


PARTS: dict[str, Callable[[Study], pd.DataFrame]] = {
    "growing": Study.growing,
    "cork-2nn": lambda study: study.cork("cork-2nn"),
    "correlated": Study.correlated,
    "ideal": Study.ideal,
    "ablation": Study.ablation,
    "fleets": Study.fleets,
    "cork-cnn": lambda study: study.cork("cork-cnn", hopeless_gap=0.005),
    "cnn-growth": Study.growth,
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
        table.to_csv(arguments.out / f"{part}.csv", index_label="name")
        print(part, table.drop(columns="folders", errors="ignore").round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
