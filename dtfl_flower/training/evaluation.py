"""Scores a model's weights on labelled examples."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Self

import numpy as np
import torch
from torch import nn

from dtfl_flower.tasks.models.calling import logits_of
from dtfl_flower.tasks.models.copying import copy_model
from dtfl_flower.tasks.models.state import load_arrays
from dtfl_flower.tasks.processors import full_precision, processor_named
from dtfl_flower.training.stacked.chains import Link, chain_of
from dtfl_flower.training.stacked.products import fastest_for
from twins.base.arrays import Arrays

BATCH_SIZES = {"cpu": 100, "cuda": 2500}
LARGE_TEST_SET = 2000
"""So many examples are the server's, whose shapes recur, and not some device's own."""


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    loss: float
    worst_class_accuracy: float
    class_examples: list[int] = field(default_factory=list)
    class_correct: list[int] = field(default_factory=list)
    class_losses: list[float] = field(default_factory=list)
    """By class: how many examples there were, how many were right, and their summed loss."""


class Evaluator:
    def __init__(self, model: nn.Module, device: str = "cpu") -> None:
        self._processor = processor_named(device)
        self._model = copy_model(model).to(self._processor).eval()
        self._chains: dict[tuple[int, ...], list[Link] | None] = {}

    @full_precision()
    def logits(self, x: np.ndarray) -> torch.Tensor:
        batches = torch.from_numpy(x).to(self._processor).split(BATCH_SIZES[self._processor.type])
        if (shape := x.shape[1:]) not in self._chains:
            self._chains[shape] = chain_of(
                self._model, batches[0].new_ones(2, *shape), training=False
            )
        chain = self._chains[shape]
        weights = sum(parameter.numel() for parameter in self._model.parameters())
        recurs = chain and len(x) >= LARGE_TEST_SET
        with torch.inference_mode(), fastest_for(len(x) * weights if recurs else 0):
            forward = self._along(chain) if chain else partial(logits_of, self._model)
            return torch.cat([forward(batch) for batch in batches]).cpu()

    def _along(self, chain: list[Link]) -> Callable[[torch.Tensor], torch.Tensor]:
        """Channels last is faster, but a user's own forward pass may need the default layout."""
        state = {
            name: tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
            for name, tensor in self._model.state_dict().items()
        }
        return partial(reduce, lambda x, link: link(x, *map(state.get, link.names)), chain)

    def load(self, arrays: Arrays) -> Self:
        load_arrays(self._model, arrays)
        return self

    def __call__(self, arrays: Arrays, x: np.ndarray, y: np.ndarray) -> Evaluation:
        logits = self.load(arrays).logits(x)
        correct = logits.argmax(1).numpy() == y
        losses = nn.functional.cross_entropy(logits, torch.from_numpy(y), reduction="none")
        counts, right, lost = (
            np.bincount(y, weights, logits.shape[1]) for weights in (None, correct, losses.double())
        )
        return Evaluation(
            float(correct.mean()),
            float(losses.mean()),
            float((right[counts > 0] / counts[counts > 0]).min()),
            counts.tolist(),
            right.astype(int).tolist(),
            lost.tolist(),
        )
