"""Works out a model's layout by running it: what each tensor costs, and which are coupled."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.learning.coupling import Group, coupled_groups
from dtfl_flower.learning.examples import example_for
from dtfl_flower.learning.operations import COUNTED, Operations
from dtfl_flower.learning.sequence_coupling import sequence_groups
from dtfl_flower.learning.shrinking import EMBEDDINGS, shapes_of, shrink
from strategies.layout import ModelLayout, TensorLayout
from strategies.masks import Mask
from twins.state import Ints

TRIAL_WIDTHS = (0.5, 0.3)


def describe_model(
    model: nn.Module, input_shape: tuple[int, ...], prunable: bool = True
) -> ModelLayout:
    """Return the layout of any model. With `prunable` off, skip the search for coupled units."""
    model = copy.deepcopy(model).eval()
    example = example_for(model, input_shape)
    counted, parameters = Operations(model, example), dict(model.named_parameters())
    uses = {name: counted.uses[parameter] for name, parameter in parameters.items()}
    trainable = {name for name, parameter in parameters.items() if parameter.requires_grad}
    whole = ModelLayout(
        {
            name: TensorLayout(
                tuple(tensor.shape), tensor.numpy().dtype, name in trainable, uses.get(name, 0)
            )
            for name, tensor in model.state_dict().items()
        },
        attention_multiply_adds=counted.attention,
    )
    last_layer = counted.last_layer
    if isinstance(last_layer, nn.Linear):
        own = set(last_layer.parameters())
        whole = replace(whole, classifier=tuple(n for n, p in parameters.items() if p in own))
    if not prunable:
        return whole

    def runs(groups: list[Group], exactly: bool = False) -> bool:
        masks = map(_with_groups(whole, groups).mask, TRIAL_WIDTHS)
        return all(_runs(model, example, counted, mask, exactly) for mask in masks if mask)

    found = [group for group in sequence_groups(model, example) if runs([group], exactly=True)]
    found += coupled_groups(model, example, last_layer)
    if not runs(groups := found):
        groups = []
        for group in found:
            if runs([*groups, group]):
                groups.append(group)
    layout = replace(_with_groups(whole, groups), separable=runs(groups, exactly=True))
    if stuck := _whole_layers(model, layout, last_layer):
        logging.getLogger("dtfl").warning(
            "These layers cannot shrink and stay whole: %s", ", ".join(stuck)
        )
    return layout


def _with_groups(whole: ModelLayout, groups: list[Group]) -> ModelLayout:
    units: dict[str, dict[int, Ints]] = {name: {} for name in whole.tensors}
    first_unit = 0
    for group in groups:
        for name, axis, indices, own_units in group.members:
            owners = units[name].setdefault(axis, np.full(whole.shapes[name][axis], -1))
            inside = indices < len(owners)
            owners[indices[inside]] = first_unit + own_units[inside]
        first_unit += group.size
    return replace(
        whole,
        tensors={name: replace(each, units=units[name]) for name, each in whole.tensors.items()},
        group_sizes=tuple(group.size for group in groups),
    )


def _runs(model: nn.Module, example: Tensor, whole: Operations, mask: Mask, exactly: bool) -> bool:
    """Say whether the model still works once it has shrunk, at the cost that the layout gives.

    With `exactly`, it must also compute what the whole model does with the pruned weights at zero.
    """
    try:
        small = shrink(model, mask)
        counted = Operations(small, example)
    except Exception:  # A user's forward pass may raise anything.
        return False
    return (
        counted.output.shape == whole.output.shape
        and counted.attention == whole.attention
        and shapes_of(small) == mask.shapes
        and len(list(small.parameters())) == len(list(model.parameters()))  # Ties still hold.
        and (
            not exactly or torch.allclose(counted.output, _zeroed(model, mask)(example), atol=1e-5)
        )
    )


def _zeroed(model: nn.Module, mask: Mask) -> nn.Module:
    zeroed = copy.deepcopy(model)
    for name, parameter in zeroed.named_parameters():
        pruned = np.ones(parameter.shape, bool)
        pruned[mask.index(name)] = False
        parameter.detach()[torch.from_numpy(pruned)] = 0
    return zeroed


def _whole_layers(model: nn.Module, layout: ModelLayout, last_layer: nn.Module | None) -> list[str]:
    """Name the hidden layers that keep all their outputs at any width."""
    cut = {
        (name.rpartition(".")[0], axis) for name, t in layout.tensors.items() for axis in t.units
    }
    return [
        name.removesuffix(".out_proj")
        for name, layer in model.named_modules()
        if isinstance(layer, (*COUNTED, *EMBEDDINGS))
        and layer is not last_layer
        and (name, int(isinstance(layer, EMBEDDINGS))) not in cut
    ]
