"""Works out a model's layout by running it: what each tensor costs, and which are coupled."""

import copy
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.learning.shrinking import BATCH_NORMS, CONVOLUTIONS, shrink
from strategies.layout import ModelLayout, TensorLayout
from twins.state import Ints

TRIAL_WIDTH = 0.5


@dataclass(frozen=True)
class _Group:
    """Units that must go together, as (tensor, axis, its indices, their units)."""

    layer: str
    size: int
    members: list[tuple[str, int, Ints, Ints]]


def describe_model(
    model: nn.Module, input_shape: tuple[int, ...], prunable: bool = True
) -> ModelLayout:
    """Return the layout of any model. With `prunable` off, skip the search for coupled units."""
    model, example = copy.deepcopy(model).eval(), torch.zeros(2, *input_shape)
    uses, last_layer = _count_uses(model, example)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    whole = ModelLayout(
        {
            name: TensorLayout(tuple(t.shape), t.numpy().dtype, name in trainable, uses[name])
            for name, t in model.state_dict().items()
        }
    )
    if isinstance(last_layer, nn.Linear):
        own = set(last_layer.parameters())
        whole = replace(whole, classifier=tuple(n for n, p in model.named_parameters() if p in own))
    if not prunable:
        return whole
    groups = list(_coupled_groups(model, example, last_layer))
    if not _runs(model, example, _with_groups(whole, groups)):
        sound = [_runs(model, example, _with_groups(whole, [group])) for group in groups]
        stuck = ", ".join(
            group.layer for group, runs in zip(groups, sound, strict=True) if not runs
        )
        logging.getLogger("dtfl").warning("These layers cannot shrink and stay whole: %s", stuck)
        groups = [group for group, runs in zip(groups, sound, strict=True) if runs]
    return _with_groups(whole, groups)


def _count_uses(model: nn.Module, example: Tensor) -> tuple[Counter[str], nn.Module | None]:
    """Count how often one example's forward pass multiplies by each weight."""
    uses: Counter[str] = Counter()
    names = {parameter: name for name, parameter in model.named_parameters()}
    called: list[nn.Module] = []

    def count(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if isinstance(layer, nn.RNNBase):
            positions = inputs[0].numel() // layer.input_size
        elif getattr(layer, "transposed", False):
            positions = inputs[0].numel() // inputs[0].shape[1]
        else:
            positions = output.numel() // len(layer.get_parameter("weight"))
        for parameter in layer.parameters():
            if parameter.ndim > 1:
                uses[names[parameter]] += positions // len(example)
        called.append(layer)

    counted = (nn.Linear, nn.RNNBase, nn.ConvTranspose1d, nn.ConvTranspose2d, *CONVOLUTIONS)
    hooks = [m.register_forward_hook(count) for m in model.modules() if isinstance(m, counted)]
    with torch.no_grad():
        model(example)
    for hook in hooks:
        hook.remove()
    return uses, called[-1] if called else None


def _coupled_groups(
    model: nn.Module, example: Tensor, last_layer: nn.Module | None
) -> Iterator[_Group]:
    import torch_pruning

    names = {layer: name for name, layer in model.named_modules()}
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        graph = torch_pruning.DependencyGraph().build_dependency(model, (example,), verbose=False)
        found = list(graph.get_all_groups(ignored_layers=[last_layer]))
    order = {layer: position for position, layer in enumerate(names)}
    for group in sorted(found, key=lambda group: order[group[0].dep.target.module]):
        members = []
        for item in group:
            layer = item.dep.target.module
            if not isinstance(layer, (nn.Linear, *CONVOLUTIONS, *BATCH_NORMS)):
                continue  # Whether other layers can follow is found by trial.
            if isinstance(layer, CONVOLUTIONS) and not (
                layer.groups == 1 or layer.groups == layer.in_channels == layer.out_channels
            ):
                continue  # Losing channels would move others into the wrong group.
            loses_outputs = graph.is_out_channel_pruning_fn(item.dep.handler)
            for name, tensor in layer.state_dict().items():
                if tensor.ndim > (axis := 0 if loses_outputs else 1):
                    key = f"{names[layer]}.{name}".lstrip(".")
                    members.append((key, axis, np.array(item.idxs), np.array(item.root_idxs)))
        yield _Group(names[group[0].dep.target.module], len(group[0].idxs), members)


def _with_groups(whole: ModelLayout, groups: list[_Group]) -> ModelLayout:
    units: dict[str, dict[int, Ints]] = {name: {} for name in whole.tensors}
    first_unit = 0
    for group in groups:
        for name, axis, indices, own_units in group.members:
            owners = units[name].setdefault(axis, np.full(whole.shapes[name][axis], -1))
            inside = indices < len(owners)
            owners[indices[inside]] = first_unit + own_units[inside]
        first_unit += group.size
    return ModelLayout(
        {name: replace(tensor, units=units[name]) for name, tensor in whole.tensors.items()},
        tuple(group.size for group in groups),
        whole.classifier,
    )


def _runs(model: nn.Module, example: Tensor, layout: ModelLayout) -> bool:
    """Say whether the model still gives outputs of the same shape once it has shrunk."""
    try:
        with torch.no_grad():
            return bool(
                shrink(model, layout.mask(TRIAL_WIDTH))(example).shape == model(example).shape
            )
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
