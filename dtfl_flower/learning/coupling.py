"""Finds the units of dense and convolutional layers that must be pruned together."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.learning.shrinking import BATCH_NORMS, CONVOLUTIONS
from twins.state import Ints

Member = tuple[str, int, Ints, Ints]
"""A tensor's name, an axis, indices along it, and the unit that each belongs to."""


@dataclass(frozen=True)
class Group:
    size: int
    members: list[Member]


def coupled_groups(
    model: nn.Module, example: Tensor, last_layer: nn.Module | None
) -> Iterator[Group]:
    import torch_pruning

    names = {layer: name for name, layer in model.named_modules()}
    try:
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            graph = torch_pruning.DependencyGraph()
            graph.build_dependency(model, (example,), verbose=False)
            found = list(graph.get_all_groups(ignored_layers=[last_layer]))
    except Exception:  # It cannot follow every forward pass. The layers are then reported whole.
        return
    order = {layer: position for position, layer in enumerate(names)}
    for group in sorted(found, key=lambda group: order[group[0].dep.target.module]):
        units, members = _units(group), []
        for item in group:
            layer = item.dep.target.module
            if not _can_follow(layer):
                continue  # Whether other layers mind is found by trial.
            loses_outputs = graph.is_out_channel_pruning_fn(item.dep.handler)
            for name, tensor in layer.state_dict().items():
                if tensor.ndim > (axis := 0 if loses_outputs else 1):
                    key = f"{names[layer]}.{name}".lstrip(".")
                    members.append((key, axis, np.array(item.idxs), units[item.root_idxs]))
        if units.any():
            yield Group(int(units.max()) + 1, members)


def _can_follow(layer: Any) -> bool:
    if isinstance(layer, CONVOLUTIONS):
        # In other grouped convolutions, losing channels would move some into the wrong group.
        return layer.groups == 1 or layer.groups == layer.in_channels == layer.out_channels
    if isinstance(layer, nn.LayerNorm):
        return len(layer.normalized_shape) == 1
    return isinstance(layer, (nn.Linear, nn.GroupNorm, *BATCH_NORMS))


def _units(group: Any) -> Ints:
    """Return each channel's unit. GroupNorm's groups must stay equal in size, so a unit is then
    one place in every group, or a whole group, whichever gives more units."""
    channels = np.arange(len(group[0].idxs))
    layers = (item.dep.target.module for item in group)
    norms = [layer for layer in layers if isinstance(layer, nn.GroupNorm)]
    if not norms:
        return channels
    if any(norm.num_channels != len(channels) for norm in norms):
        return channels * 0
    sizes = [norm.num_channels // norm.num_groups for norm in norms]
    places, blocks = channels % math.gcd(*sizes), channels // math.lcm(*sizes)
    # Only a norm's weights can tell a device that whole groups have gone.
    return blocks if blocks.max() >= places.max() and all(n.affine for n in norms) else places
