"""Scores a model's weights on labelled examples."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import nn

from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.calling import in_mode
from dtfl_flower.tasks.models.copying import copy_model, has_hooks
from dtfl_flower.tasks.models.frozen import Frozen
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import arrays_of, load_arrays, tensors_of
from dtfl_flower.tasks.processors import full_precision, processor_named
from dtfl_flower.tasks.scores import Evaluation
from dtfl_flower.tasks.task import Task
from dtfl_flower.training.stacked.products import fastest_for
from dtfl_flower.training.stacked.program import Program
from dtfl_flower.training.stacked.stack import Stack
from dtfl_flower.training.stacked.tracing import program_of
from twins.base.arrays import Arrays, Shape

BATCH_SIZES = {"cpu": 128, "cuda": 2500}
LARGE_TEST_SET = 2000
"""So many examples are the server's, whose shapes recur, and not some device's own."""
MOST_LOGITS = {"cpu": 2**22, "cuda": 2**27}
"""In one piece of a test set whose answers are too many to hold."""


class Evaluator:
    def __init__(self, model: nn.Module, device: str = "cpu", task: Task = CLASSIFICATION) -> None:
        self._processor, self._task = processor_named(device), task
        self._frozen = Frozen(model, task.exchanged(model))
        self._shared: dict[str, torch.Tensor] = {}
        self._copy: nn.Module | None = None
        self._size = sum(parameter.numel() for parameter in model.parameters())
        self._programs: dict[Shape, Program | None] = {}

    @property
    def _model(self) -> nn.Module:
        return self._sharing(but={}) if self._copy is None else self._copy

    def _sharing(self, but: Arrays) -> nn.Module:
        """Return our copy of the model, which shares the frozen tensors that are not given."""
        shared = self._frozen.shared(self._processor, but)
        if self._copy is None or shared.keys() != self._shared.keys():
            copy = shrink(self._frozen.model, None, shared=shared).to(self._processor)
            self._copy, self._shared = in_mode(copy, False), shared
        return self._copy

    @full_precision()
    def logits(self, x: np.ndarray) -> torch.Tensor:
        """Return the model's answers."""
        model = self._model
        batches = torch.from_numpy(x).to(self._processor).split(BATCH_SIZES[self._processor.type])
        program = self._program(batches[0]) if len(x) else None
        recurs = program and len(x) >= LARGE_TEST_SET
        with torch.inference_mode(), fastest_for(len(x) * self._size if recurs else 0):
            # A stack has channels last, which is faster, but which a user's own pass may refuse.
            if program and program.convolves:
                own = arrays_of(model, tensors_of(model).keys() - self._shared.keys())
                stack = Stack(program, [own], self._processor, shared=self._shared)
                answers = [stack.outputs(b[None], np.array([len(b)]))[0][0] for b in batches]
            else:
                answers = [self._task.outputs(model, batch)[0] for batch in batches]
            return torch.cat(answers).cpu()

    def _program(self, batch: torch.Tensor) -> Program | None:
        if (shape := tuple(batch.shape[1:])) not in self._programs and not has_hooks(self._model):
            trials = [batch[[0] * size] for size in (1, 2, BATCH_SIZES["cpu"])]
            self._programs[shape] = program_of(copy_model(self._model), self._task, trials)
        return self._programs.get(shape)

    def load(self, arrays: Arrays) -> Self:
        model = self._sharing(but=arrays)
        load_arrays(model, arrays, held=self._shared)
        return self

    def pieces(self, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield answers and their targets: all at once, unless the task's scores say otherwise."""
        if not self._task.scores.in_pieces:
            yield self.logits(x), torch.from_numpy(y)
            return
        each = self._plain_answers(x[:1]).numel()
        size = max(1, MOST_LOGITS[self._processor.type] // each)
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            yield self._plain_answers(x[rows]), torch.from_numpy(y[rows])

    @full_precision()
    def _plain_answers(self, x: np.ndarray) -> torch.Tensor:
        """They stay on the processor, and the model is not traced, which takes a large batch."""
        model = self._model
        batches = torch.from_numpy(x).to(self._processor).split(BATCH_SIZES[self._processor.type])
        with torch.inference_mode():
            answers = [self._task.outputs(model, batch)[0] for batch in batches]
            return torch.cat(answers) if len(answers) > 1 else answers[0]

    def __call__(
        self, arrays: Arrays, x: np.ndarray, y: np.ndarray, metric: str = ""
    ) -> Evaluation:
        """`metric` is the watched one, which is computed even if that is slow."""
        return self._task.scores.evaluate(self.load(arrays).pieces(x, y), metric)
