"""Applies a mask to a PyTorch model, which makes its tensors physically smaller."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from strategies.masks import Mask, Shape, input_gain

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def shapes_of(model: nn.Module) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def shrink(
    model: nn.Module, mask: Mask | None, scaling: float = 0.0, baked: bool = False
) -> nn.Module:
    """Return a copy of `model` that holds only what `mask` keeps.

    In training mode, a dense or convolutional layer that has lost inputs scales the rest by
    `input_gain`. With `baked`, the gain goes into its weights instead, and so holds in any mode.
    """
    small = copy.deepcopy(model)
    if mask is None:
        return small
    for prefix, layer in small.named_modules():
        for name, tensor in [
            *layer.named_parameters(recurse=False),
            *layer.named_buffers(recurse=False),
        ]:
            key = f"{prefix}.{name}".lstrip(".")
            if key not in mask.kept or mask.shapes[key] == tensor.shape:
                continue
            kept = torch.from_numpy(tensor.detach().numpy()[mask.index(key)].copy())
            scales = scaling and name == "weight" and isinstance(layer, (nn.Linear, *CONVOLUTIONS))
            if scales and (gain := input_gain(tensor.shape, kept.shape, scaling)) != 1:
                if baked:
                    kept *= gain
                else:
                    layer.register_forward_pre_hook(partial(_scale_input, gain))
            if isinstance(layer, nn.GroupNorm) and name == "weight":
                layer.num_groups = int(mask.kept[key][0].reshape(layer.num_groups, -1).any(1).sum())
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(layer, name, nn.Parameter(kept, tensor.requires_grad) if is_parameter else kept)
        _update_sizes(layer)
    return small


def _scale_input(gain: float, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] * gain if layer.training else inputs[0]


def _update_sizes(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, CONVOLUTIONS):
        if layer.groups == layer.out_channels > 1:  # Depthwise: one group for each channel.
            layer.groups = len(layer.weight)
        layer.out_channels = len(layer.weight)
        layer.in_channels = layer.weight.shape[1] * layer.groups
    elif isinstance(layer, BATCH_NORMS):
        sized = layer.weight if layer.affine else layer.running_mean
        layer.num_features = layer.num_features if sized is None else len(sized)
    elif isinstance(layer, nn.GroupNorm) and layer.affine:
        layer.num_channels = len(layer.weight)
    elif isinstance(layer, nn.LayerNorm) and layer.elementwise_affine:
        layer.normalized_shape = tuple(layer.weight.shape)
    elif isinstance(layer, EMBEDDINGS):
        layer.embedding_dim = layer.weight.shape[1]
    elif isinstance(layer, nn.RNNBase) and not layer.proj_size:
        layer.hidden_size = layer.get_parameter("weight_hh_l0").shape[1]
        layer.input_size = layer.get_parameter("weight_ih_l0").shape[1]
