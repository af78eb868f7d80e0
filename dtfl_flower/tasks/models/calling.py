"""Calls any model: gives it inputs of its own type, and finds the logits in what it returns."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from dtfl_flower.tasks.models.copying import copy_model

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NOTES = "_dtfl_notes"
"""The attribute that holds a model's `Notes`, so that its copies have them too."""


class Notes(TypedDict, total=False):
    """What `study` found. It is plain data, so a model that holds it needs nothing of ours."""

    input_type: torch.dtype
    classes: int
    heads: int
    """How many of its outputs in evaluation have the shape of the logits."""
    scalable: list[str]
    moving: list[str]
    """The weights that have no gradient, but that a training pass changes."""


def notes_of(model: nn.Module) -> Notes:
    notes: Notes = vars(model).get(NOTES, {})
    return notes


def in_mode(model: nn.Module, training: bool) -> nn.Module:
    """A user's own `train` need not return the model."""
    model.train(training)
    return model


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in any nest of sequences and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


def heads_in(output: Any, classes: int | None = None) -> list[Tensor]:
    """Return the outputs of shape [example, class], or else those of shape [example, position,
    class]. One that is called `logits` comes first."""
    if isinstance(output, Tensor):
        return [output.reshape(-1, 1) if classes == 1 and output.ndim < 2 else output]
    if not isinstance(output, Mapping):
        output = getattr(output, "_asdict", lambda: getattr(output, "__dict__", output))()
    named = output.get("logits") if isinstance(output, Mapping) else None
    found = dict.fromkeys(tensors_in([named, output]))
    tables = [each for each in found if each.ndim == 2 and each.is_floating_point()]
    heads = [each for each in tables if each.shape[1] == (classes or tables[0].shape[1])]
    return heads or [each for each in found if each.ndim == 3 and each.shape[2] == classes][:1]


def heads_of(model: nn.Module, x: Tensor) -> list[Tensor]:
    """Return the logits for a batch, and then those of side heads that answer only in training."""
    notes = notes_of(model)
    x = x.to(notes.get("input_type", x.dtype), copy=True)  # A model may work on it in place.
    heads = heads_in(model(x), notes.get("classes"))
    heads = [heads[0], *heads[notes.get("heads", len(heads)) :]]
    # A model that ends in `squeeze()` drops the axis of a single example.
    heads = [head if head.ndim > 1 else head[None] for head in heads]
    return [head.to(torch.promote_types(head.dtype, torch.float32)) for head in heads]


def logits_of(model: nn.Module, x: Tensor) -> Tensor:
    return heads_of(model, x)[0]


def scalable_weights(model: nn.Module) -> list[str]:
    """Name the weights that may make up for lost inputs, by scaling the rest.

    A gain before a norm with running statistics would go into those, and the whole model, which
    has no gain, would then be normalised wrongly. In training, that norm makes up for the loss.
    """
    if "scalable" in (notes := notes_of(model)):
        return notes["scalable"]
    return [] if _norms(model) else list(_weights(model).values())


def _weights(model: nn.Module) -> dict[nn.Module, str]:
    return {
        layer: f"{name}.weight".lstrip(".")
        for name, layer in model.named_modules()
        if isinstance(layer, (nn.Linear, *CONVOLUTIONS))
        and "weight" in dict(layer.named_parameters(recurse=False))
    }


def _norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]


def study(model: nn.Module, example: Tensor, classes: int | None = None) -> Any:
    """Run a copy of `model` in evaluation, take its notes, and return its output."""
    trial = in_mode(copy_model(model, {each: each.detach() for each in model.parameters()}), False)
    weights, norms = _weights(trial), _norms(trial)
    called: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad():
        for layer in [*weights, *norms] if weights and norms else ():
            hooks.enter_context(layer.register_forward_hook(lambda own, *_: called.append(own)))
        output = trial(example.clone())
    last_norm = max((at for at, layer in enumerate(called) if layer in norms), default=0)
    classes = classes or notes_of(model).get("classes")
    notes = Notes(
        heads=len(heads_in(output, classes)),
        scalable=[name for layer, name in weights.items() if layer not in called[:last_norm]],
    )
    if classes:
        notes["classes"] = classes
    if example.is_floating_point():
        notes["input_type"] = example.dtype
    vars(model)[NOTES] = notes
    return output
