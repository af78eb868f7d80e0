"""Classification: logits, cross-entropy and accuracy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dtfl_flower.config.schema import Config
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.calling import heads_of
from dtfl_flower.tasks.models.frozen import frozen_names
from dtfl_flower.tasks.models.state import tensors_of
from dtfl_flower.tasks.optimisers import Sgd
from dtfl_flower.tasks.task import Evaluation, Labelling, Objective, Task
from twins.base.arrays import Shape

SIDE_HEAD_WEIGHT = 0.3
"""In the loss, as GoogLeNet was trained."""


class Classification:
    optimiser = Sgd

    def build_model(self, name: str, input_shape: Shape, outputs: int, seed: int) -> nn.Module:
        return build_model(name, input_shape, outputs, seed)

    def exchanged(self, model: nn.Module) -> list[str]:
        frozen = set(frozen_names(model))
        return [name for name in tensors_of(model) if name not in frozen]

    def outputs(self, model: nn.Module, x: Tensor) -> list[Tensor]:
        return heads_of(model, x)

    def objective(self, devices: Sequence[Labelling], processor: torch.device) -> Objective:
        """The logits of classes that a device lacks become 0, if it names those that it holds."""
        kept = flips = None
        if held := [each.classes for each in devices if each.classes is not None]:
            every = np.ones_like(held[0])
            rows = [every if each.classes is None else each.classes for each in devices]
            kept = torch.from_numpy(np.array(rows)[:, None]).to(processor)
        if any(each.flip_around is not None for each in devices):
            # The magnitude of 0 less a label is that label.
            flips = torch.tensor([[each.flip_around or 0] for each in devices], device=processor)

        def losses(heads: Sequence[Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
            if flips is not None:
                y = (flips[: len(y)] - y).abs()
            if kept is not None:
                heads = [head * kept[: len(y)] for head in heads]
            main, *side = (_cross_entropy(head, y) for head in heads)
            return main, (main + SIDE_HEAD_WEIGHT * sum(side) if side else main)

        return losses

    def metrics(self, answers: Tensor, y: np.ndarray) -> Evaluation:
        correct = answers.argmax(1).numpy() == y
        losses = functional.cross_entropy(answers, torch.from_numpy(y), reduction="none")
        counts, right, lost = (
            np.bincount(y, each, answers.shape[1]) for each in (None, correct, losses.double())
        )
        return Evaluation(
            float(correct.mean()),
            float(losses.mean()),
            float((right[counts > 0] / counts[counts > 0]).min()),
            counts.tolist(),
            right.astype(int).tolist(),
            lost.tolist(),
        )


def _cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    # Examples go last, as there are too few classes to vectorise over.
    return functional.cross_entropy(logits.mT, y, reduction="none")


CLASSIFICATION: Task = Classification()


def task_of(config: Config) -> Task:
    """Classification is the only kind so far."""
    return CLASSIFICATION
