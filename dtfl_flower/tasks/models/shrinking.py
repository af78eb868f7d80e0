"""Applies a mask to a PyTorch model, which makes its tensors physically smaller."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.tasks.models.calling import CONVOLUTIONS, scalable_weights
from dtfl_flower.tasks.models.copying import copy_model
from dtfl_flower.tasks.models.state import tensors_of
from strategies.submodels.masks import Mask, input_gain
from twins.base.arrays import Bools

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NORMS = (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm)


def cut(tensor: Tensor, kept: tuple[Bools, ...]) -> Tensor:
    for axis, flags in enumerate(kept):
        if not flags.all():
            indices = torch.from_numpy(np.flatnonzero(flags)).to(tensor.device)
            tensor = tensor.index_select(axis, indices)
    return tensor


def shrink(
    model: nn.Module,
    mask: Mask | None,
    scaling: float = 0.0,
    baked: bool = False,
    shared: Mapping[str, Tensor] | None = None,
) -> nn.Module:
    """Return a copy of `model` that holds only what `mask` keeps.

    In training mode, a layer of `scalable_weights` that has lost inputs scales the rest by
    `input_gain`. With `baked`, the gain goes into its weights instead, and so holds in any mode.
    The `shared` tensors stand in for the model's own, and are not copied unless they are cut.
    """
    tensors = tensors_of(model) if mask or shared else {}
    values = {tensors[name]: tensor for name, tensor in (shared or {}).items()}
    if mask is None:
        return copy_model(model, values)
    whole = {name: t for name, t in tensors.items() if mask.shapes[name] != t.shape}
    values |= {t: cut(t.detach(), mask.kept[name]) for name, t in whole.items()}
    small = copy_model(model, values)
    for prefix in {name.rpartition(".")[0] for name in whole}:
        layer = small.get_submodule(prefix)
        _update_sizes(layer, mask.kept.get(f"{prefix}.weight".lstrip("."), ()))
    scaled: set[Tensor] = set()
    for name in whole.keys() & scalable_weights(model) if scaling else ():
        gain = input_gain(whole[name].shape, mask.shapes[name], scaling)
        if gain != 1 and not baked:
            layer = small.get_submodule(name.rpartition(".")[0])
            layer.register_forward_pre_hook(partial(_scale_input, gain))
        elif (weight := small.get_parameter(name)) not in scaled:  # Layers may share it.
            weight.detach().mul_(gain)
            scaled.add(weight)
    return small


def _scale_input(gain: float, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0] * gain, *inputs[1:]) if layer.training else inputs


def _update_sizes(layer: nn.Module, kept_of_weight: tuple[Bools, ...]) -> None:
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, CONVOLUTIONS):
        if layer.groups > 1:  # Depthwise: one group for each channel.
            layer.groups = len(layer.weight)
        layer.out_channels = len(layer.weight)
        layer.in_channels = layer.weight.shape[1] * layer.groups
    elif isinstance(layer, BATCH_NORMS):
        sized = layer.weight if layer.affine else layer.running_mean
        layer.num_features = layer.num_features if sized is None else len(sized)
    elif isinstance(layer, nn.GroupNorm):
        layer.num_groups = int(kept_of_weight[0].reshape(layer.num_groups, -1).any(1).sum())
        layer.num_channels = len(layer.weight)
    elif isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = tuple(layer.weight.shape)
    elif isinstance(layer, EMBEDDINGS):
        layer.embedding_dim = layer.weight.shape[1]
    elif isinstance(layer, nn.RNNBase):
        layer.hidden_size = layer.get_parameter("weight_hh_l0").shape[1]
        layer.input_size = layer.get_parameter("weight_ih_l0").shape[1]
