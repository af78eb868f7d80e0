"""Scores a model's weights on labelled examples."""

from typing import Self

import numpy as np
import torch
from torch import nn

from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.calling import in_mode
from dtfl_flower.tasks.models.copying import copy_model, has_hooks
from dtfl_flower.tasks.models.state import arrays_of, load_arrays
from dtfl_flower.tasks.processors import full_precision, processor_named
from dtfl_flower.tasks.task import Evaluation, Task
from dtfl_flower.training.stacked.products import fastest_for
from dtfl_flower.training.stacked.program import Program
from dtfl_flower.training.stacked.stack import Stack
from dtfl_flower.training.stacked.tracing import program_of
from twins.base.arrays import Arrays, Shape

BATCH_SIZES = {"cpu": 128, "cuda": 2500}
LARGE_TEST_SET = 2000
"""So many examples are the server's, whose shapes recur, and not some device's own."""


class Evaluator:
    def __init__(self, model: nn.Module, device: str = "cpu", task: Task = CLASSIFICATION) -> None:
        self._processor, self._task = processor_named(device), task
        self._model = in_mode(copy_model(model).to(self._processor), False)
        exchanged = set(task.exchanged(model))
        self._held = {name: a for name, a in arrays_of(model).items() if name not in exchanged}
        self._size = sum(parameter.numel() for parameter in model.parameters())
        self._programs: dict[Shape, Program | None] = {}

    @full_precision()
    def logits(self, x: np.ndarray) -> torch.Tensor:
        """Return the model's answers."""
        batches = torch.from_numpy(x).to(self._processor).split(BATCH_SIZES[self._processor.type])
        program = self._program(batches[0]) if len(x) else None
        recurs = program and len(x) >= LARGE_TEST_SET
        with torch.inference_mode(), fastest_for(len(x) * self._size if recurs else 0):
            # A stack has channels last, which is faster, but which a user's own pass may refuse.
            if program and program.convolves:
                stack = Stack(program, [arrays_of(self._model)], self._processor)
                answers = [stack.outputs(b[None], np.array([len(b)]))[0][0] for b in batches]
            else:
                answers = [self._task.outputs(self._model, batch)[0] for batch in batches]
            return torch.cat(answers).cpu()

    def _program(self, batch: torch.Tensor) -> Program | None:
        if (shape := tuple(batch.shape[1:])) not in self._programs and not has_hooks(self._model):
            trials = [batch[[0] * size] for size in (1, 2, BATCH_SIZES["cpu"])]
            self._programs[shape] = program_of(copy_model(self._model), self._task, trials)
        return self._programs.get(shape)

    def load(self, arrays: Arrays) -> Self:
        load_arrays(self._model, self._held | arrays)
        return self

    def __call__(self, arrays: Arrays, x: np.ndarray, y: np.ndarray) -> Evaluation:
        return self._task.metrics(self.load(arrays).logits(x), y)
