"""Times whole rounds of AdamW, clipping and SCAFFOLD against a plain PyTorch loop, in turns.

Ours also plans the round and runs the simulated clock. Neither evaluates.
"""

import argparse
import copy
import time
from typing import Any

import pandas as pd
import torch
from timing import Figures, compared, in_turns, show
from torch import Tensor, nn

import dtfl_flower as dtfl
from dtfl_flower.running.engines import simulated_channel
from dtfl_flower.running.factories import build_strategy
from dtfl_flower.running.memory import steady_memory
from dtfl_flower.tasks.models.state import arrays_of
from strategies.rounds.loop import play_rounds
from strategies.rounds.part import Horizon

CONFIG = {"dataset": "fashion-mnist", "strategy": "fedavg", "fleet": "ideal", "deadline-s": 1e6}
CONFIG |= {"samples-per-client": 512, "device": "cpu"}
CASES: dict[str, dict[str, Any]] = {
    "sgd": {},
    "adamw": {"optimiser": "adamw"},
    "clipping": {"clip-norm": 1.0},
    "scaffold": {"client": "scaffold"},
}


class Ours:
    def __init__(self, run: dtfl.Experiment) -> None:
        channel = simulated_channel(run, run.clients.work)
        start = {name: own.copy() for name, own in arrays_of(run.model, run.layout.sent).items()}
        self._rounds = play_rounds(build_strategy(run, channel), channel, start, Horizon(10**6))

    def __call__(self) -> Figures:
        start_s = time.perf_counter()
        next(self._rounds)
        return {"time_s": time.perf_counter() - start_s}


class Loop:
    """It has PyTorch's fastest kernels: the fused AdamW, and those for lists of tensors."""

    def __init__(self, run: dtfl.Experiment) -> None:
        self._config, self._model = run.config, copy.deepcopy(run.model)
        self._weights = list(self._model.parameters())
        self._x, self._y = torch.tensor(run.data.x_train), torch.tensor(run.data.y_train)
        split = run.clients.partition
        self._rows = [torch.tensor(split.indices(device)) for device in range(run.num_clients)]
        self._control, self._controls = self._zeros(), [self._zeros() for _ in self._rows]

    def _zeros(self) -> list[Tensor]:
        return [torch.zeros_like(weight) for weight in self._weights]

    def __call__(self) -> Figures:
        start_s, share = time.perf_counter(), 1 / len(self._rows)
        start = [weight.detach().clone() for weight in self._weights]
        mean, control = self._zeros(), [each.clone() for each in self._control]
        for rows, own in zip(self._rows, self._controls, strict=True):
            with torch.no_grad():
                torch._foreach_copy_(self._weights, start)
            scaffold = self._config.client == "scaffold"
            steps = self._train(rows, torch._foreach_sub(control, own) if scaffold else None)
            with torch.no_grad():
                torch._foreach_add_(mean, self._weights, alpha=share)
                if scaffold:
                    change = torch._foreach_sub(start, self._weights)
                    torch._foreach_div_(change, steps * self._config.learning_rate)
                    torch._foreach_sub_(change, control)
                    torch._foreach_add_(own, change)
                    torch._foreach_add_(self._control, change, alpha=share)
        with torch.no_grad():
            torch._foreach_copy_(self._weights, mean)
        return {"time_s": time.perf_counter() - start_s}

    def _train(self, rows: Tensor, correction: Any) -> int:
        config, weights = self._config, self._weights
        optimiser: torch.optim.Optimizer = (
            torch.optim.AdamW(weights, config.learning_rate, weight_decay=0, fused=True)
            if config.optimiser == "adamw"
            else torch.optim.SGD(weights, config.learning_rate)
        )
        batches = rows[torch.randperm(len(rows))].split(config.batch_size)
        for batch in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(self._model(self._x[batch]), self._y[batch]).backward()
            if correction:
                torch._foreach_add_([weight.grad for weight in weights], correction)  # type: ignore[misc]
            if config.clip_norm:
                nn.utils.clip_grad_norm_(weights, config.clip_norm, foreach=True)
            optimiser.step()
        return len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="", help="holds Fashion-MNIST's files")
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument(
        "--models", nargs="+", default=["mlp", "2nn", "lenet", "models:Noisy", "models:unstackable"]
    )
    arguments = parser.parse_args()
    values = CONFIG | dict.fromkeys(("num-clients", "cohort-size"), arguments.clients)
    values["data-dir"], rows = arguments.data_dir, {}
    with steady_memory():
        for model in arguments.models:
            for name, keys in CASES.items():
                run = dtfl.Experiment(dtfl.load_config(values | keys | {"model": model}))
                turns = in_turns({"ours": Ours(run), "loop": Loop(run)}, arguments.repeats + 1)
                rows[model, name] = compared(turns[1:], "time_s", "ours").loc["loop"]
    show("A plain loop's round, and its ratio to ours", pd.DataFrame(rows).T)


if __name__ == "__main__":
    main()
