"""Scores the predictor and its rivals on devices and times held out. It resumes if stopped."""

import argparse
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import predictor_rivals as rivals
import torch
from predictor_split import Part, halves

import dtfl_flower as dtfl
from dtfl_flower.tasks.models.built_in import build_model
from predictor.evaluation import score
from predictor.model import Predictor
from predictor.network import CompletionNetwork
from predictor.online import OnlineLearner
from predictor.pretraining import PEAK_RATE, RECIPE, WORLDS, Task, examples_of, fit
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Arrays
from twins.base.storage import cached_arrays
from twins.base.streams import stream
from twins.rollouts import PlanSampler, Trial, any_plans, play_rounds, rollouts

STUDY = 1  # Part of every stored result's key: raise it when the method or a rival changes.
DEFAULTS = dtfl.load_config()
WINDOW, COHORT = DEFAULTS.predictor.window, DEFAULTS.cohort_size
TUNING_ROUNDS = 150
SCORED = 10_000
TASK_DEADLINES_S = (2.0, 3.0, 4.5, 6.5, 9.0, 13.0, 20.0, 30.0, 60.0)
TASK_FINISHING = 0.55
"""The task's deadline is the one that lets nearest to this share of the early half finish."""

OURS, UNTUNED, SEVEN = "Predictor", "Before fine-tuning", "Seven features alone"
LOGISTIC, BOOSTING = "Logistic rule", "Gradient boosting"
NETWORKS = {
    "LSTM": (rivals.Lstm, (PEAK_RATE / 2, PEAK_RATE * 1.5)),
    "MLP": (rivals.Mlp, (PEAK_RATE / 3, PEAK_RATE)),
    "No feature attention": (rivals.NoFeatureAttention, (PEAK_RATE,)),
    "No temporal attention": (rivals.NoTemporalAttention, (PEAK_RATE,)),
    "No concatenation with z": (rivals.NoConcatenation, (PEAK_RATE,)),
}
MODELS = {
    "any work": (OURS, UNTUNED, LOGISTIC, BOOSTING, *NETWORKS, SEVEN),
    "one task": (OURS, UNTUNED, LOGISTIC, BOOSTING, SEVEN),
}


@cache
def rollout_examples(seed: int, feature_set: str, task_of: "Cell | None") -> rivals.Examples:
    plans = task_of.task.sample_plans if task_of else any_plans
    return examples_of(rollouts(seed, WORLDS, WINDOW, plans), feature_set, DEFAULTS.hardware)


@dataclass(frozen=True)
class Cell:
    """One fleet, kind of plan and seed. The seed sets the split, the plans and all training."""

    fleet: str
    plans: str
    seed: int
    out: Path

    @cached_property
    def experiment(self) -> dtfl.Experiment:
        size = {"num-clients": 200} if self.fleet == "synthetic" else {}
        return dtfl.Experiment(dtfl.load_config({"fleet": self.fleet, "seed": self.seed, **size}))

    @cached_property
    def task(self) -> Task:
        """An epoch of `cnn` on 300 small images, at any width, with no stopping early."""
        shape = (1, 28, 28)
        layout = dtfl.describe_model(build_model("cnn", shape, 10, 0), shape)
        policy = SubModelPolicy(layout, DEFAULTS.pruning, 32, 0)
        job = {"samples": 300, "batch_size": 32, "steps": 10, "budget_s": np.inf}
        options = tuple(asdict(policy.cost(width)) | job for width in policy.widths)
        early, _ = halves(self.experiment.fleet, self.seed)

        def imbalance(task: Task) -> float:
            trials = self._play(early, 500, task.sample_plans)
            return abs(np.concatenate([t.finished for t in trials]).mean() - TASK_FINISHING)

        return min(
            (
                Task(s, self.experiment.uplink, options, DEFAULTS.latency_s, False)
                for s in TASK_DEADLINES_S
            ),
            key=imbalance,
        )

    @cached_property
    def trials(self) -> tuple[list[Trial], list[Trial]]:
        """Those to fine-tune on, and those to score."""
        early, late = halves(self.experiment.fleet, self.seed)
        plans = self.task.sample_plans if self.plans == "one task" else any_plans
        return self._play(early, TUNING_ROUNDS * COHORT, plans), self._play(late, SCORED, plans)

    def _play(self, part: Part, count: int, plans: PlanSampler) -> list[Trial]:
        """Go through the part again and again, each time with new twins, times and plans."""
        rng = stream(self.seed, f"study from {part.from_s}")
        trials: list[Trial] = []
        for _ in range(count):
            trials += play_rounds(
                part,
                len(part.devices),
                self.experiment.uplink,
                DEFAULTS.hardware,
                window=WINDOW,
                rounds=20,
                rng=rng,
                sample_plans=plans,
                delay_s=DEFAULTS.latency_s,
                link_sensor=DEFAULTS.link_sensor,
            )
            if sum(len(trial.finished) for trial in trials) >= count:
                return trials
        raise SystemExit(f"Too few devices of {self.fleet} are online.")

    def examples(self, feature_set: str) -> tuple[rivals.Examples, rivals.Examples]:
        early, late = (examples_of(t, feature_set, DEFAULTS.hardware) for t in self.trials)
        count = TUNING_ROUNDS * COHORT
        return (early[0][:count], early[1][:count]), (late[0][:SCORED], late[1][:SCORED])

    def pretrained(self, kind: type[CompletionNetwork], feature_set: str, rate: float) -> Predictor:
        # As in a run, the seven features are pre-trained on the task, if there is one.
        task_of = self if (feature_set, self.plans) == ("seven", "one task") else None
        blank = Predictor.untrained(feature_set, WINDOW)
        torch.manual_seed(self.seed)
        blank = replace(blank, network=kind(len(blank.network.mean)))

        def build() -> Arrays:
            examples = rollout_examples(self.seed, feature_set, task_of)
            return fit(blank, *examples, self.seed, peak_rate=rate).to_arrays()

        task = task_of and asdict(self.task)
        key = [STUDY, RECIPE, self.seed, kind.__name__, feature_set, rate, task]
        arrays = cached_arrays(self.out, "network", key, build)
        replay = {name: arrays.pop(name) for name in ("replay_sequences", "replay_finished")}
        blank.network.load_state_dict({name: torch.tensor(a) for name, a in arrays.items()})
        return replace(blank, **replay)

    def attempts(self, model: str) -> rivals.Attempts:
        feature_set = "seven" if model == SEVEN else "full"
        outcomes, (unseen, _) = self.examples(feature_set)
        if model in (LOGISTIC, BOOSTING):
            learn = rivals.logistic if model == LOGISTIC else rivals.boosting
            yield from learn(rollout_examples(self.seed, "full", None), outcomes, unseen)
            return
        kind, rates = NETWORKS.get(model, (CompletionNetwork, (PEAK_RATE,)))
        for rate in rates:
            learner = OnlineLearner(self.pretrained(kind, feature_set, rate), self.seed)
            for index in range(0 if model == UNTUNED else TUNING_ROUNDS):
                cohort = slice(index * COHORT, (index + 1) * COHORT)
                learner.learn(index + 1, outcomes[0][cohort], outcomes[1][cohort] > 0)
            with torch.inference_mode():
                logits = learner.predictor.network(torch.from_numpy(unseen))
            yield f"rate {rate:.3g}", logits.double().sigmoid().numpy()

    def row(self, model: str) -> dict[str, object]:
        """Score a model at its best setting. Choosing it on the scored data favours the rivals."""
        source = b"" if self.fleet == "synthetic" else Path(self.fleet).read_bytes()
        key = [STUDY, RECIPE, hashlib.sha256(source).hexdigest(), self.plans, self.seed, model]

        def build() -> Arrays:
            return dict(self.attempts(model), finished=self.examples("seven")[1][1] > 0)

        tried = cached_arrays(self.out, "predictions", key, build)
        finished = tried.pop("finished")
        scores = {name: score(p, finished, DEFAULTS.twin.threshold) for name, p in tried.items()}
        best = min(scores, key=lambda name: scores[name].brier)
        names = {"fleet": Path(self.fleet).name, "plans": self.plans, "model": model}
        return {**names, "seed": self.seed, "setting": best, **asdict(scores[best])}


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    """Print the means over seeds. Return, and write to scores.csv, a row for each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleets", nargs="*", metavar="FLEET", help="besides the synthetic fleet")
    parser.add_argument("--out", type=Path, default=Path("runs", "predictor-study"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args(argv)
    fleets = dict.fromkeys([*arguments.fleets, "synthetic"])
    for fleet in fleets:
        dtfl.load_config({"fleet": fleet})  # A wrong name should fail before any training.
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for seed in arguments.seeds:
        for fleet in fleets:
            for plans, models in MODELS.items():
                rows += map(Cell(fleet, plans, seed, arguments.out).row, models)
        rollout_examples.cache_clear()
    table = pd.DataFrame(rows)
    table.to_csv(arguments.out / "scores.csv", index=False)
    for (fleet, plans), part in table.groupby(["fleet", "plans"], sort=False):
        means = part.groupby("model", sort=False).mean(numeric_only=True)
        print(f"\n{fleet}, {plans}: {part.finished_share.mean():.0%} finish")
        print(means.loc[:, "auroc":].round(4).to_string())
        print("Logistic rule:", "; ".join(part.setting[part.model == LOGISTIC]))
        ours = means.loc[OURS]
        targets = {
            "AUROC at least 0.94": ours.auroc >= 0.94,
            "Calibration error at most 0.03": ours.calibration_error <= 0.03,
            "Brier score below the logistic rule's": ours.brier < means.brier[LOGISTIC],
        }
        for target, met in targets.items():
            print(f"{target}: {'met' if met else 'MISSED'}")
    return table


if __name__ == "__main__":
    main()
