"""Scores a model's weights on labelled examples."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import nn

from dtfl_flower.learning.cohorts import can_stack, pooling_first
from dtfl_flower.learning.processors import full_precision, processor_named
from twins.storage import Arrays

BATCH_SIZES = {"cpu": 100, "cuda": 2500}


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    loss: float
    worst_class_accuracy: float


class Evaluator:
    def __init__(self, model: nn.Module, device: str = "cpu") -> None:
        self._processor = processor_named(device)
        self._model = copy.deepcopy(model).to(self._processor).eval()
        self._forward = self._model
        if can_stack(model):  # A user's own forward pass may need the default layout.
            self._model.to(memory_format=torch.channels_last)
            self._forward = nn.Sequential(*pooling_first(list(self._model.children())))

    @full_precision()
    @torch.inference_mode()
    def logits(self, x: np.ndarray) -> torch.Tensor:
        batches = torch.from_numpy(x).to(self._processor).split(BATCH_SIZES[self._processor.type])
        return torch.cat([self._forward(batch) for batch in batches]).cpu()

    def load(self, arrays: Arrays) -> Self:
        self._model.load_state_dict({name: torch.tensor(values) for name, values in arrays.items()})
        return self

    def __call__(self, arrays: Arrays, x: np.ndarray, y: np.ndarray) -> Evaluation:
        logits = self.load(arrays).logits(x)
        correct = logits.argmax(1).numpy() == y
        counts = np.bincount(y)
        by_class = np.bincount(y, correct)[counts > 0] / counts[counts > 0]
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(y))
        return Evaluation(float(correct.mean()), float(loss), float(by_class.min()))
