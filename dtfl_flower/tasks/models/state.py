"""A model's state, as the named NumPy arrays that are sent, averaged and stored."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from strategies.protocol.codecs import Weights
from twins.base.arrays import Arrays, Shape


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and stored buffers themselves. A tied one has each of its names."""
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def shapes_of(model: nn.Module) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors_of(model).items()}


def arrays_of(model: nn.Module, names: Iterable[str] | None = None) -> Arrays:
    """Return the state, or some of it, which may share the model's memory. NumPy has no bfloat16,
    so that becomes float32."""
    tensors = tensors_of(model)
    if names is not None:
        tensors = {name: tensors[name] for name in names}
    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for name, tensor in tensors.items()
    }


def weights_of(model: nn.Module) -> Weights:
    """Return the trainable tensors, as the server's layout has them."""
    first: dict[Tensor, str] = {}
    names = {
        name: first.setdefault(tensor, name)
        for name, tensor in tensors_of(model).items()
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad
    }
    arrays = arrays_of(model, (name for name, own in names.items() if name == own))
    tied = {name: own for name, own in names.items() if name != own}
    return Weights({name: values.dtype for name, values in arrays.items()}, tied)


def load_arrays(model: nn.Module, arrays: Arrays, held: Collection[str] = ()) -> nn.Module:
    """Copy `arrays` into `model`, in its own types. Raise RuntimeError if they do not fit.

    The `held` tensors are left as they are."""
    state = model.state_dict()  # It carries the layers' versions, and any state that is no tensor.
    for name in [name for name, value in state.items() if isinstance(value, Tensor)]:
        del state[name]
    state.update({name: torch.tensor(values) for name, values in arrays.items()})
    missing, unexpected = model.load_state_dict(state, strict=not held)
    if wrong := {*missing, *unexpected}.difference(held):
        raise RuntimeError(f"the arrays and the model differ in {min(wrong)}")
    return model
