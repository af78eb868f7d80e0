"""Sorts the units that a trace has found into groups, each of which shrinks as one layer does."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from dtfl_flower.tasks.models.state import tensors_of
from dtfl_flower.tasks.models.unit_tracing import WHOLE, UnitTracer
from twins.base.arrays import Ints

Member = tuple[str, int, Ints, Ints]
"""A tensor's name, an axis, indices along it, and the unit that each belongs to."""


@dataclass(frozen=True, eq=False)
class Group:
    size: int
    under_layer_norm: bool
    members: list[Member] = field(default_factory=list)


def coupled_groups(model: nn.Module, trace: UnitTracer) -> list[Group]:
    """A group is the units that the same layers put out, so that no layer can lose all of its."""
    unit_of = trace.units()
    makers: defaultdict[int, list[int]] = defaultdict(list)
    for position, layer in enumerate(model.modules()):
        if layer in trace.sources:
            for unit in dict.fromkeys(unit_of[trace.sources[layer]].tolist()):
                makers[unit].append(position)
    makers.pop(WHOLE, None)
    alike: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for unit, layers in makers.items():
        alike[tuple(layers)].append(unit)

    groups: list[Group] = []
    group_of, place_of = np.full((2, len(unit_of)), -1)
    norms = [(unit_of[labels], count, affine) for labels, count, affine in trace.group_norms]
    spanned = np.zeros(len(unit_of), bool)
    for labels in trace.layer_norms:
        spanned[unit_of[labels]] = True
    for units in map(np.array, alike.values()):
        places = _places(units, [norm for norm in norms if np.isin(units, norm[0]).any()])
        if places.any():
            group_of[units], place_of[units] = len(groups), places
            groups.append(Group(int(places.max()) + 1, bool(spanned[units].any())))
    for name, tensor in tensors_of(model).items():
        for axis in range(tensor.ndim):
            units = unit_of[trace.axes.get((tensor, axis), [])]
            for group in set(group_of[units].tolist()) - {-1}:
                indices = np.flatnonzero(group_of[units] == group)
                groups[group].members.append((name, axis, indices, place_of[units[indices]]))
    return groups


def _places(units: Ints, norms: list[tuple[Ints, int, bool]]) -> Ints:
    """Number a group's units. GroupNorm's groups must stay equal in size, so a unit is then one
    place in every group, or a whole group, whichever gives more units."""
    channels = np.arange(len(units))
    if not norms:
        return channels
    if not all(np.array_equal(normalised, units) for normalised, _, _ in norms):
        return channels * 0
    sizes = [len(units) // count for _, count, _ in norms]
    places, blocks = channels % math.gcd(*sizes), channels // math.lcm(*sizes)
    # Only a norm's weights can tell a device that whole groups have gone.
    return blocks if blocks.max() >= places.max() and all(n[2] for n in norms) else places
