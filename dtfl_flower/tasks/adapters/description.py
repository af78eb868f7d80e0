"""The layout of a transformer with adapters."""

from dataclasses import replace

import numpy as np
import torch

from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.adapters.low_rank import LowRank
from dtfl_flower.tasks.models.copying import copy_model
from dtfl_flower.tasks.models.description import describe_whole
from strategies.submodels.depths import AdapterLayout


def describe_adapted(model: Adapted, length: int) -> AdapterLayout:
    """Every example is priced as `length` tokens, through all the layers."""
    probe = copy_model(model, {each: each.detach() for each in model.parameters()})
    vars(probe)["keeps_outputs"] = False
    whole = describe_whole(probe, torch.zeros((1, length), dtype=torch.int64))
    tensors, ranks, layers = dict(whole.tensors), list[int](), []
    for at, layer in enumerate(model.layers):
        prefix = f"inner.{model.stack}.{at}"
        adapters = {n: m for n, m in layer.named_modules(prefix=prefix) if isinstance(m, LowRank)}
        for name, adapter in adapters.items():
            units = sum(ranks) + np.arange(len(adapter.first))
            # With both cut, a node that pads a sub-model with zeros trains no more than that.
            for axis, factor in enumerate((f"{name}.first", f"{name}.second")):
                tensors[factor] = replace(
                    tensors[factor], units={axis: units}, own_outputs=not axis
                )
        if adapters:
            ranks.append(len(units))
            layers.append(tuple(name for name in tensors if name.startswith(f"{prefix}.")))
    last = [n for n in tensors if n.endswith((".slopes", ".intercepts"))] or whole.classifier
    return AdapterLayout(
        tensors,
        tuple(ranks),
        tuple(name for name in last if tensors[name].trainable),
        attention_multiply_adds=whole.attention_multiply_adds,
        attention_passes=whole.attention_passes,
        layers=tuple(layers),
    )
