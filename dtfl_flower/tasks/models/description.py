"""Works out a model's layout by running it: what each tensor costs, and which are coupled."""

import logging
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.tasks.models.calling import CONVOLUTIONS, heads_of, in_mode, scalable_weights
from dtfl_flower.tasks.models.coupling import Group, coupled_groups
from dtfl_flower.tasks.models.operations import Operations
from dtfl_flower.tasks.models.probing import probe_of, probing
from dtfl_flower.tasks.models.shrinking import EMBEDDINGS
from dtfl_flower.tasks.models.state import arrays_of, tensors_of
from dtfl_flower.tasks.models.sub_model_check import check
from dtfl_flower.tasks.models.unit_tracing import UnitTracer
from strategies.submodels.layout import ModelLayout, TensorLayout
from strategies.submodels.masks import Mask
from twins.base.arrays import Ints
from twins.work import TRAINING_PASSES

TRIAL_WIDTHS = (0.5, 0.3)
MOST_EFFORT = 2e9
"""For all trials together, as `Operations.effort` counts it. It is work and not time, so that a
run finds the same layout wherever it resumes."""
WEIGHTED = (nn.Linear, *CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, *EMBEDDINGS)
HIDDEN_LAYERS = (*WEIGHTED, nn.RNNBase, nn.RNNCellBase)


def describe_model(
    model: nn.Module, input_shape: tuple[int, ...], prunable: bool = True
) -> ModelLayout:
    """Return the layout of any model. With `prunable` off, skip the search for coupled units."""
    with warnings.catch_warnings(action="ignore"):
        probe, example = probe_of(model, input_shape)
        trace = UnitTracer(probe)
        passes = {False: _traced(in_mode(probe, False), example, trace)}
        with suppress(Exception):  # A user's own loop may train it with other arguments.
            passes[True] = _traced(in_mode(probe, True), example, trace)
        counted, _ = passes[max(passes)]
        whole = _whole(probe, counted, _classifier(probe, *passes[False]))
        whole = _with_frozen(whole, in_mode(probe, max(passes)), example)
        if not prunable:
            return whole
        effort = counted.effort + whole.weight_count
        layout = _settled(
            whole,
            coupled_groups(probe, trace),
            lambda mask: check(probe, example, mask, list(passes)),
            trials=int(MOST_EFFORT // effort),
        )
    if stuck := _whole_layers(probe, layout, passes[max(passes)][1]):
        logging.getLogger("dtfl").warning(
            "These layers cannot shrink and stay whole: %s", ", ".join(stuck)
        )
    return layout


def describe_whole(model: nn.Module, example: Tensor) -> ModelLayout:
    """Return the layout of a model that can be run as it is, with the costs of such examples."""
    counted = Operations(model, len(example))
    with probing(), counted:
        classes = heads_of(model, example)[0].shape[-1]
    whole = _whole(model, counted, _classifier(model, counted, classes))
    return _with_frozen(whole, model, example)


def _traced(probe: nn.Module, example: Tensor, trace: UnitTracer) -> tuple[Operations, int]:
    """Return what one pass costs, and the number of classes."""
    counted = Operations(probe, len(example))
    with probing(), counted, trace:
        heads = heads_of(probe, example)
    trace.keep_whole(heads)
    return counted, heads[0].shape[-1]


def _classifier(model: nn.Module, counted: Operations, classes: int) -> set[Tensor]:
    last = counted.last_weight
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.weight is last and len(last) == classes:
            return set(layer.parameters())
    return set()


def _whole(model: nn.Module, counted: Operations, classifier: set[Tensor]) -> ModelLayout:
    arrays, scalable = arrays_of(model), set(scalable_weights(model))
    parameters = set(model.parameters())
    first_names: dict[Tensor, str] = {}
    tensors = {}
    for name, tensor in tensors_of(model).items():
        tensors[name] = TensorLayout(arrays[name].shape, arrays[name].dtype, trainable=False)
        if first_names.setdefault(tensor, name) != name:
            tensors[name] = replace(tensors[name], tied_to=first_names[tensor])
        elif tensor in parameters:
            tensors[name] = replace(
                tensors[name],
                trainable=tensor.requires_grad,
                uses=counted.uses[tensor],
                scalable=name in scalable,
            )
    return ModelLayout(
        tensors,
        classifier=tuple(name for tensor, name in first_names.items() if tensor in classifier),
        attention_multiply_adds=counted.others,
    )


def _with_frozen(whole: ModelLayout, probe: nn.Module, example: Tensor) -> ModelLayout:
    """Ask autograd how far back the gradient goes. Where it cannot say, that is all the way."""
    frozen = {
        name: tensor
        for name, tensor in tensors_of(probe).items()
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    }
    if not frozen:
        return whole
    counted = Operations(probe, len(example))
    with suppress(Exception), probing(), torch.enable_grad(), counted:
        heads_of(probe, example)
    changed = {
        name: replace(whole.tensors[name], frozen=True, passes=1 + counted.backward_share(tensor))
        for name, tensor in frozen.items()
    }
    attention_passes = 1 + (TRAINING_PASSES - 1) * counted.backward_share(None)
    return replace(whole, tensors=whole.tensors | changed, attention_passes=attention_passes)


def _settled(
    whole: ModelLayout, proposed: list[Group], check: Callable[[Mask], bool], trials: int
) -> ModelLayout:
    """Try many groups at once, and then halves of what fails. What the trials do not reach stays
    whole. A model too large for two trials gets one."""
    widths = TRIAL_WIDTHS[: max(trials, 1)]
    # A LayerNorm mostly marks a transformer's stream, whose width its attention relies on.
    waiting = deque([g for g in proposed if g.under_layer_norm is late] for late in (False, True))
    layout, sound, left = replace(whole, separable=True), set[Group](), max(trials, 1)
    while waiting and left >= len(widths):
        if not (groups := waiting.popleft()):
            continue
        joined = sound.union(groups)
        tried = _with_groups(whole, [group for group in proposed if group in joined])
        rng, separable = np.random.default_rng(0), True
        orders = [rng.permutation(size) for size in tried.group_sizes]
        try:
            for width in widths:
                left -= 1
                mask = tried.mask(width, orders)
                separable &= not mask or check(mask)
                orders = [order[::-1] for order in orders]  # Now drop the units that were kept.
        except Exception:  # A mismatch, or anything that a user's forward pass raises.
            if middle := len(groups) // 2:
                waiting += groups[:middle], groups[middle:]
        else:
            layout, sound = replace(tried, separable=separable), joined
    return layout


def _with_groups(whole: ModelLayout, groups: list[Group]) -> ModelLayout:
    units: dict[str, dict[int, Ints]] = {name: {} for name in whole.tensors}
    first_unit = 0
    for group in groups:
        for name, axis, indices, own_units in group.members:
            owners = units[name].setdefault(axis, np.full(whole.shapes[name][axis], -1))
            owners[indices] = first_unit + own_units
        first_unit += group.size
    return replace(
        whole,
        tensors={name: replace(each, units=units[name]) for name, each in whole.tensors.items()},
        group_sizes=tuple(group.size for group in groups),
    )


def _whole_layers(model: nn.Module, layout: ModelLayout, classes: int) -> list[str]:
    """Name the hidden layers that keep all their outputs at any width."""
    cut = {
        (name.rpartition(".")[0], axis) for name, t in layout.tensors.items() for axis in t.units
    }
    return [
        name.removesuffix(".out_proj")
        for name, layer in model.named_modules()
        if isinstance(layer, HIDDEN_LAYERS)
        and classes not in (getattr(layer, "out_features", 0), getattr(layer, "out_channels", 0))
        and (name, int(isinstance(layer, EMBEDDINGS))) not in cut
    ]
