"""A user's own task: an object whose methods replace some parts of a built-in one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtfl_flower.tasks.classification import class_objective
from dtfl_flower.tasks.optimisers import own_optimiser
from dtfl_flower.tasks.scores import ClassScores, OwnScores
from dtfl_flower.tasks.task import Task, objective_of
from twins.base.arrays import Ints
from twins.base.errors import InputError, users_code

HOOKS = ("batches", "augment", "loss", "metrics", "optimiser")
ROUNDING = 1e-5


def with_own_parts(base: Task, own: Any, reference: str) -> Task:
    given = [name for name in HOOKS if hasattr(own, name)]
    for name in (name for name in dir(own) if name[0] != "_" and name not in HOOKS):
        close = get_close_matches(name, set(HOOKS).difference(given), n=1, cutoff=0.7)
        if close and callable(getattr(own, name)):
            raise InputError(f"task: {reference!r} has {name}; did you mean {close[0]}?")
    if not given:
        raise InputError(f"task: what {reference!r} returns has none of {', '.join(HOOKS)}")
    hooks, parts = _Hooks(own, reference), dict[str, Any]()
    parts |= {name: getattr(hooks, name) for name in ("batches", "augment") if name in given}
    if "optimiser" in given:
        parts["optimiser"] = own_optimiser(hooks.optimiser)
    if "loss" in given:
        of_classes, loss = isinstance(base.scores, ClassScores), hooks.stacked_loss
        parts["objective"] = partial(class_objective, loss) if of_classes else objective_of(loss)
    if {"loss", "metrics"}.intersection(given):
        parts["scores"] = OwnScores(
            base.scores,
            hooks.metrics if "metrics" in given else None,
            hooks.lower_is_better,
            loss=hooks.loss if "loss" in given else None,
        )
    return replace(base, **parts)


@dataclass
class _Hooks:
    """Calls the user's methods, and checks what they return."""

    own: Any
    reference: str
    is_loss_tried: bool = False

    def _call(self, hook: str, *arguments: Any, then: Callable[[Any], Any] = lambda x: x) -> Any:
        with users_code(f"task: the {hook} method of {self.reference!r}"):
            return then(getattr(self.own, hook)(*arguments))

    def _fault(self, hook: str, cause: str) -> InputError:
        return InputError(f"task: the {hook} method of {self.reference!r} {cause}")

    @property
    def lower_is_better(self) -> list[str]:
        names = getattr(self.own, "lower_is_better", ())
        return [names] if isinstance(names, str) else list(names)

    def batches(self, y: np.ndarray, size: int, rng: np.random.Generator) -> list[Ints]:
        # An endless sampler is welcome: no epoch needs more batches than it has examples.
        found: list[Ints] = self._call(
            "batches",
            y,
            size,
            rng,
            then=lambda own: [np.asarray(each) for each, _ in zip(own, y, strict=False)],
        )
        for batch in found or [np.zeros(0, np.int64)]:
            fits = batch.ndim == 1 and 0 < len(batch) <= size and batch.dtype.kind in "iu"
            if not (fits and batch.min() >= 0 and batch.max() < len(y)):
                raise self._fault("batches", f"must give batches of 1 to {size} positions in y")
        return found

    def augment(self, x: Tensor, y: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        match self._call("augment", x, y, rng):
            case (Tensor() as new_x, Tensor() as new_y) if (
                new_x.shape == x.shape and new_y.shape[:1] == y.shape[:1]
            ):
                if (new_y.shape, new_y.dtype) != (y.shape, y.dtype) and not hasattr(
                    self.own, "loss"
                ):
                    raise self._fault("augment", "changes the form of y, so it needs a loss too")
                return new_x.to(x.dtype), new_y
        raise self._fault("augment", "must return the tensors x and y, with x in the same shape")

    def loss(self, answers: Tensor, y: Tensor) -> Tensor:
        found = self._call("loss", answers, y)
        if not isinstance(found, Tensor) or found.shape[:1] != answers.shape[:1]:
            raise self._fault("loss", 'must return one for each example, as reduction="none" does')
        found = found.reshape(len(found), -1).mean(1)
        if (found < -ROUNDING).any():  # Strategies rank devices by their losses.
            raise self._fault("loss", "must not be negative; add a constant")
        return found

    def stacked_loss(self, answers: Tensor, y: Tensor) -> Tensor:
        """Many devices' batches go through the loss as one, so it must not mix their examples."""
        flat_answers, flat_y = answers.flatten(0, 1), y.flatten(0, 1)
        found = self.loss(flat_answers, flat_y)
        if answers.requires_grad and not found.requires_grad:
            raise self._fault("loss", "must have a gradient")
        if not self.is_loss_tried and len(found) > 1:
            self.is_loss_tried = True
            alone = torch.cat([self.loss(flat_answers[[at]], flat_y[[at]]) for at in (0, -1)])
            if not torch.allclose(alone, found[[0, -1]], rtol=1e-3, atol=1e-5, equal_nan=True):
                raise self._fault("loss", "must depend on each example alone, and not on its batch")
        return found.unflatten(0, answers.shape[:2])

    def metrics(self, answers: Tensor, y: Tensor) -> dict[str, float]:
        def as_numbers(found: Mapping[str, Any]) -> dict[str, float]:
            return {str(name): float(value) for name, value in found.items()}

        return self._call("metrics", answers, y, then=as_numbers)

    def optimiser(self, parameters: list[Tensor], learning_rate: float) -> torch.optim.Optimizer:
        found = self._call("optimiser", parameters, learning_rate)
        if not isinstance(found, torch.optim.Optimizer) or isinstance(found, torch.optim.LBFGS):
            raise self._fault(
                "optimiser", "must return a torch.optim.Optimizer that needs no closure"
            )
        return found
