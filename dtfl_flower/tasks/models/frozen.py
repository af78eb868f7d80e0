"""The tensors that no round exchanges. Every copy of a model shares them, and none writes them."""

import hashlib
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor, nn

from dtfl_flower.tasks.models.calling import heads_of, in_mode, notes_of
from dtfl_flower.tasks.models.state import arrays_of, tensors_of
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays
from twins.base.errors import InputError


def frozen_names(model: nn.Module) -> list[str]:
    """Name the weights that have no gradient, and that the model does not change by itself."""
    moving = notes_of(model).get("moving", ())
    return [
        name
        for name, tensor in tensors_of(model).items()
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad and name not in moving
    ]


def exchanged_names(model: nn.Module) -> list[str]:
    frozen = set(frozen_names(model))
    return [name for name in tensors_of(model) if name not in frozen]


@torch.no_grad()
def note_moving(model: nn.Module, trial: nn.Module, example: Tensor) -> None:
    """A weight with no gradient may still be written in training, as a running average of another
    is. `trial` is a copy, which this spoils."""
    if not (names := frozen_names(model)):
        return
    for weight in trial.parameters():
        if weight.requires_grad:
            weight.add_(0.01)
    writes = {name: tensor._version for name, tensor in tensors_of(trial).items()}
    for training in (True, False):  # Some adapters merge into their frozen weights to evaluate.
        heads_of(in_mode(trial, training), example)
    before, after = tensors_of(model), tensors_of(trial)
    notes_of(model)["moving"] = [
        n for n in names if after[n]._version != writes[n] or not torch.equal(before[n], after[n])
    ]


class Frozen:
    """All of `model` that is not `exchanged`. Nothing is read before it is needed, so `adopt` may
    come after trainers and evaluators are made, as long as it comes before they work."""

    def __init__(self, model: nn.Module, exchanged: Collection[str]) -> None:
        self.model, sent = model, set(exchanged)
        self.tensors = {name: t for name, t in tensors_of(model).items() if name not in sent}
        self.is_published = getattr(model, "frozen_is_published", False) is True
        """They can be loaded again from where they came, so a run stores only their checksum."""
        self._versions = {name: tensor._version for name, tensor in self.tensors.items()}
        self._placed: dict[tuple[torch.device, torch.memory_format], dict[str, Tensor]] = {}

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in self.tensors.items():
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def arrays(self) -> Arrays:
        return arrays_of(self.model, self.tensors)

    def adopt(self, arrays: Arrays) -> None:
        """Give the model another process's values. Raise ValueError if they do not fit it."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        if {name: values.shape for name, values in arrays.items()} != shapes:
            raise ValueError("they have other names or shapes than the model's frozen weights")
        for name, tensor in self.tensors.items():
            tensor.data = torch.tensor(arrays[name], dtype=tensor.dtype, device=tensor.device)
        vars(self).pop("checksum", None)
        self._placed.clear()

    def whole(self, exchanged: Arrays) -> Arrays:
        """Return the whole state, in the model's order."""
        found = self.arrays() | exchanged
        return {name: found[name] for name in tensors_of(self.model)}

    def cut_by(self, mask: Mask) -> Arrays:
        """Return what is left of those that `mask` cuts. Only these need a copy."""
        names = [name for name, tensor in self.tensors.items() if mask.shapes[name] != tensor.shape]
        return mask.slice(arrays_of(self.model, names))

    def shared(
        self,
        processor: torch.device,
        but: Collection[str] = (),
        layout: torch.memory_format = torch.preserve_format,
    ) -> dict[str, Tensor]:
        """Return them on `processor`, where they go only once. `layout` is for kernels."""
        if (key := (processor, layout)) not in self._placed:
            placed = {
                tensor: tensor.detach().to(processor, memory_format=layout)
                if tensor.ndim == 4
                else tensor.detach().to(processor)
                for tensor in set(self.tensors.values())
            }
            self._placed[key] = {name: placed[tensor] for name, tensor in self.tensors.items()}
        return {name: tensor for name, tensor in self._placed[key].items() if name not in but}

    def require_unchanged(self) -> None:
        """PyTorch counts the writes to a tensor, so this reads none of its values."""
        for name, tensor in self.tensors.items():
            if tensor._version != self._versions[name]:
                raise InputError(
                    f"model: it has changed its frozen weight {name}, which is never sent; "
                    "register that with register_buffer"
                )
