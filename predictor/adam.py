"""Adam over plain tensors.

`torch.optim.Adam` imports the compiler stack when first built, which takes longer than a short run.
Its functional form does not, and leaves the state easy to save.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Adam:
    STATE = ("moments",)

    def __init__(self, network: nn.Module) -> None:
        self._parameters: list[Tensor] = list(network.parameters())
        self.means = [torch.zeros_like(parameter) for parameter in self._parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self._parameters]
        self.counts = [parameter.new_zeros(()) for parameter in self._parameters]

    @property
    def moments(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self.means + self.squares + self.counts]

    @moments.setter
    def moments(self, saved: list[np.ndarray]) -> None:
        for values, kept in zip(self.moments, saved, strict=True):
            values[...] = kept

    def step(self, loss: Tensor, learning_rate: float) -> None:
        gradients = [part.contiguous() for part in torch.autograd.grad(loss, self._parameters)]
        with torch.no_grad():
            adam(
                self._parameters,
                gradients,
                self.means,
                self.squares,
                [],
                self.counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=learning_rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
