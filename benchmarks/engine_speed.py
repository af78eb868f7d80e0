"""Times local training alone: one change at a time from an even cohort, and against a plain loop.

With `--device cuda`, the loop runs on the GPU too, and the weights are compared with the CPU's.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import models
import numpy as np
import pandas as pd
import torch
from models import CLASSES, SHAPE, TEXT_SHAPE, TOKENS
from sensor_net import WINDOW_SHAPE, sensor
from timing import Figures, compared, in_turns, show
from torch import nn

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.running.memory import steady_memory
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.training.batches import batches_of
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer

EXAMPLES = 60_000
Y = np.random.default_rng(0).integers(CLASSES, size=EXAMPLES)
OWN_MODELS: dict[str, Callable[[], nn.Module]] = {
    "handwritten": models.Handwritten,
    "with dropout": partial(models.Handwritten, 0.25),
    "sensor": sensor,
    "residual": models.Residual,
    "normalised": models.normalised,
    "words": models.Words,
    "frozen": models.frozen,
    "with channel dropout": models.Noisy,
    "recurrent": models.Recurrent,
    "unstackable": models.unstackable,
}
SHAPES = {"sensor": WINDOW_SHAPE, "words": TEXT_SHAPE}
LOOPED_CLIENTS = 50


@cache
def inputs_of(shape: tuple[int, ...]) -> np.ndarray:
    rng, size = np.random.default_rng(0), (EXAMPLES, *shape)
    return rng.integers(TOKENS, size=size) if shape == TEXT_SHAPE else rng.random(size, np.float32)


@dataclass(frozen=True)
class Case:
    model: str
    clients: int
    device: str
    examples: int = 512
    batch_size: int = 32
    momentum: float = 0.0
    unequal: bool = False
    mixed: bool = False


class Work:
    def __init__(self, case: Case) -> None:
        own, rng = OWN_MODELS.get(case.model), np.random.default_rng(0)
        torch.manual_seed(0)
        self.x = inputs_of(SHAPES.get(case.model, SHAPE))
        self.model = own() if own else build_model(case.model, SHAPE, CLASSES, 0)
        self.settings = TrainingSettings.model_validate(
            {key: getattr(case, key) for key in ("batch_size", "momentum", "device")}
        )
        self.trainer = Trainer(self.model, self.x, Y, self.settings)
        layout = describe_model(self.model, self.x.shape[1:], prunable=case.mixed)
        whole = {name: tensor.numpy().copy() for name, tensor in self.model.state_dict().items()}
        masks = [layout.mask(width) for width in (1.0, 0.75, 0.5)[: 3 if case.mixed else 1]]
        starts = [mask.slice(whole) if mask else whole for mask in masks]
        self.jobs, self.gflop = [], 0.0
        for client in range(case.clients):
            size = round(case.examples * (rng.lognormal(-0.32, 0.8) if case.unequal else 1))
            epochs = rng.uniform(0.25, 2) if case.mixed else 1
            steps, kind = math.ceil(epochs * math.ceil(size / case.batch_size)), client % len(masks)
            rows = rng.choice(EXAMPLES, size, replace=False)
            job = Job(starts[kind], rows, steps, np.random.default_rng(client), masks[kind])
            self.jobs.append(job)
            trained = (batches_of([job], case.batch_size) >= 0).sum()
            uses = (layout.tensors[name].uses * values.size for name, values in job.start.items())
            self.gflop += 6 * trained * sum(uses) / 1e9

    def weights(self) -> np.ndarray:
        jobs = [replace(job, rng=np.random.default_rng(0)) for job in self.jobs[:4]]
        trained = {
            position: np.concatenate([values[place].ravel() for values in piece.arrays.values()])
            for piece in self.trainer.train(jobs)
            for place, position in enumerate(piece.positions)
        }
        return np.concatenate([trained[position] for position in sorted(trained)])

    def on_engine(self) -> Figures:
        start_s = time.perf_counter()
        for _ in self.trainer.train(self.jobs):
            pass
        time_s = time.perf_counter() - start_s
        return {"time_s": time_s, "ms_per_gflop": 1000 * time_s / self.gflop}

    def in_a_loop(self) -> Figures:
        """A large cohort's time is extrapolated from its first clients."""
        device, jobs = self.settings.device, self.jobs[:LOOPED_CLIENTS]
        model = copy.deepcopy(self.model).to(device)
        x, y = torch.from_numpy(self.x).to(device), torch.from_numpy(Y).to(device)
        start, start_s = copy.deepcopy(model.state_dict()), time.perf_counter()
        for job in jobs:
            model.load_state_dict(start)
            optimiser = torch.optim.SGD(model.parameters(), self.settings.learning_rate)
            order = torch.from_numpy(job.rng.permutation(job.examples)).to(device)
            size = self.settings.batch_size
            for images, labels in zip(x[order].split(size), y[order].split(size), strict=True):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimiser.step()
            for tensor in model.state_dict().values():
                tensor.to("cpu", copy=True)
        return {"time_s": (time.perf_counter() - start_s) * len(self.jobs) / len(jobs)}


def variations(even: Case, larger: str, repeats: int) -> pd.DataFrame:
    cases = {
        "even": even,
        "unequal sizes": replace(even, unequal=True),
        "momentum": replace(even, momentum=0.9),
        "mixed widths and steps": replace(even, mixed=True),
        "batches of 10": replace(even, batch_size=10),
        "batches of 128": replace(even, batch_size=128),
        larger: replace(even, model=larger),
    }
    turns = in_turns({name: Work(case).on_engine for name, case in cases.items()}, repeats + 1)
    return compared(turns[1:], "ms_per_gflop", "even")


def against_a_loop(case: Case, repeats: int) -> pd.Series:
    work = Work(case)
    turns = in_turns({"engine": work.on_engine, "loop": work.in_a_loop}, repeats + 1)
    row = compared(turns[1:], "time_s", "engine").loc["loop"].drop("ms_per_gflop")
    if case.device == "cuda" and case.model != "with channel dropout":
        on_cpu = Work(replace(case, device="cpu")).weights()
        row["off_cpu_by_millionths"] = 1e6 * np.abs(work.weights() - on_cpu).max()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=5)
    parts = ["mlp", "lenet", "loop"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    even = Case("mlp", arguments.clients, arguments.device)
    with steady_memory():
        for model, larger in (("mlp", "2nn"), ("lenet", "cnn")):
            if model in arguments.parts:
                show(model, variations(replace(even, model=model), larger, arguments.repeats))
        if "loop" in arguments.parts:
            cases = [replace(even, model=model) for model in ("mlp", "lenet")]
            cases += [replace(even, model=model, clients=10) for model in OWN_MODELS]
            cases.append(replace(even, model="resnet18", clients=4, examples=64))
            rows = {case.model: against_a_loop(case, arguments.repeats) for case in cases}
            show("A plain loop's time, and its ratio to the engine's", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()
