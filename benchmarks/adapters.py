"""Fine-tuning with adapters: time to a scenario's target, and the speed of local training.

Started again with the same `--out`, it goes on from where it was stopped."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peft
import torch
import transformers
from timing import compared, in_turns, show

import dtfl_flower as dtfl
from dtfl_flower.experiment import Experiment
from dtfl_flower.tasks.adapters.hub import folder_of
from dtfl_flower.tasks.adapters.low_rank import ALPHA, LowRank
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.batches import batches_of
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer

COMPARED_EXAMPLES = 64


def entrants(depths: list[int], deadlines_s: list[float]) -> Iterator[tuple[str, dict[str, Any]]]:
    """`fedavg` gets a choice of deadlines and optimisers, and `twin` its defaults."""
    yield "twin", {"strategy": "twin"}
    kinds: dict[str, dict[str, Any]] = {"all layers": {}, "growth": {"start-width": 0.25}}
    kinds |= {f"{depth} layers": {"lora.layers": depth} for depth in depths}
    kinds["SGD"] = {"optimiser": "sgd", "learning-rate": 0.2}
    kinds["lower rate"] = {"learning-rate": 0.0015}
    for deadline_s in deadlines_s:
        for kind, keys in kinds.items():
            own = {"strategy": "fedavg", "deadline-s": deadline_s, **keys}
            yield f"fedavg, {kind}, {deadline_s:g} s", own


def base_model(name: str, classes: int) -> Any:
    """From its folder, since by its name transformers would wait for the Hub."""
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(folder_of(name), num_labels=classes)


def peft_difference(run: dtfl.Run) -> float:
    """Return the most that a class's probability differs when peft alone loads the export."""
    x = torch.from_numpy(Experiment(dtfl.load_config(run.config)).data.x_test[:COMPARED_EXAMPLES])
    labels = json.loads((run.folder / "adapter" / "labels.json").read_text())
    theirs = peft.PeftModel.from_pretrained(
        base_model(str(run.config["model"]), len(labels)), run.folder / "adapter"
    )
    with torch.no_grad():
        logits = theirs(input_ids=x.clamp(min=0), attention_mask=(x >= 0).long()).logits
        return float((logits.softmax(1) - run.model()(x).softmax(1)).abs().max())


def to_target(arguments: argparse.Namespace) -> None:
    rows = []
    for seed in arguments.seeds:
        for name, keys in entrants(arguments.depths, arguments.deadlines_s):
            if arguments.only and not any(part in name for part in arguments.only):
                continue
            folder = arguments.out / name.replace(", ", "_").replace(" ", "-") / f"seed-{seed}"
            if not (folder / "summary.json").exists():
                own = keys | {"seed": seed}
                dtfl.run(arguments.scenario, own, out=folder, resume=True, quiet=True, report=False)
            run = dtfl.Run(folder)
            shown = ("time_to_target_s", "rounds", "final_accuracy", "wall_s")
            figures = {key: run.summary[key] for key in shown}
            figures["most_upload_mb"] = float(run.clients.bytes_up.max()) / 1e6
            rows.append({"entrant": name, "seed": seed, **figures})
            print(rows[-1], flush=True)
            if len(rows) == 1:
                print(f"peft alone differs by {peft_difference(run):.1e}", flush=True)
    table = pd.DataFrame(rows).set_index(["entrant", "seed"]).astype(float)
    show("Means over the seeds; a miss is NaN", table.groupby("entrant").mean(skipna=False))


def speed(arguments: argparse.Namespace, layers: int) -> None:
    """A cohort's local epoch. Every turn has new examples, so no kept output is used again."""
    config = dtfl.load_config(arguments.scenario, {"lora.layers": layers, "device": "cpu"})
    experiment = Experiment(config)
    model, data, split = experiment.model, experiment.data, experiment.clients.partition
    start = arrays_of(model, experiment.layout.sent)
    trainer = Trainer(model, data.x_train, data.y_train, config, experiment.task)
    base = base_model(config.model, len(experiment.classes))
    inner = model.get_submodule("inner")
    targets = [name for name, each in inner.named_modules() if isinstance(each, LowRank)]
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", r=config.lora.rank, lora_alpha=ALPHA, target_modules=targets
    )
    plain = peft.get_peft_model(base, lora).eval()  # No dropout, and so the same work as ours.
    for name, weight in plain.named_parameters():
        weight.requires_grad &= "lora_A" not in name
    weights = [each for each in plain.parameters() if each.requires_grad]

    def cohorts() -> Iterator[list[Job]]:
        for first in range(0, experiment.num_clients, config.cohort_size):
            held = [split.indices(first + each) for each in range(config.cohort_size)]
            steps = [-(-len(rows) // config.batch_size) for rows in held]
            yield [
                Job(start, rows, own, np.random.default_rng(0))
                for rows, own in zip(held, steps, strict=True)
            ]

    def plain_loop(jobs: list[Job]) -> None:
        for job in jobs:
            optimiser = torch.optim.AdamW(weights, config.learning_rate)
            for (rows,) in batches_of([job], config.batch_size):
                x, y = (torch.from_numpy(a[rows[rows >= 0]]) for a in (data.x_train, data.y_train))
                x = x[:, : int((x >= 0).sum(1).max())]
                loss = plain(x.clamp(min=0), attention_mask=(x >= 0).long(), labels=y).loss
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()

    def timed(train: Any) -> Any:
        waiting = cohorts()

        def turn() -> dict[str, float]:
            jobs, began_s = next(waiting), time.perf_counter()
            train(jobs)
            return {"cohort_s": time.perf_counter() - began_s}

        return turn

    loops = {"peft": timed(plain_loop), "ours": timed(lambda jobs: [*trainer.train(jobs)])}
    turns = in_turns(loops, 1 + arguments.repeats)[1:]
    show(f"Adapters in {layers or 'all'} layers", compared(turns, "cohort_s", "peft"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", type=Path, help="a config with an hf: model and a target")
    parser.add_argument("--out", type=Path, help="for the runs; without it, only speed is timed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--depths", type=int, nargs="+", default=[2, 4, 1])
    parser.add_argument("--deadlines-s", type=float, nargs="+", default=[600.0, 300.0])
    parser.add_argument("--only", nargs="+", help="parts of the entrants' names")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.out:
        to_target(arguments)
    else:
        for layers in (0, arguments.depths[0]):
            speed(arguments, layers)


if __name__ == "__main__":
    main()
