"""The models that the benchmarks build, or pass as `model=models:NAME`."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dtfl_flower.tasks.models.built_in import build_model

SHAPE, CLASSES = (1, 28, 28), 10
TEXT_SHAPE, TOKENS = (40,), 5000


def _as_the_peers_start(name: str) -> nn.Module:
    """He-normal weights and zero biases, drawn in the same order from the same generator."""
    model, rng = build_model(name, SHAPE, CLASSES, seed=0), np.random.default_rng(0)
    for parameter in map(Tensor.detach, model.parameters()):
        if parameter.ndim == 1:
            parameter.zero_()
        else:
            deviation = math.sqrt(2 / parameter[0].numel())
            parameter.copy_(torch.from_numpy(rng.normal(0, deviation, parameter.shape)))
    return model


def mlp() -> nn.Module:
    return _as_the_peers_start("mlp")


def lenet() -> nn.Module:
    return _as_the_peers_start("lenet")


class Handwritten(nn.Module):
    """A forward pass written out, as tutorials do."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 10, 3), nn.Conv2d(10, 20, 3)
        self.hidden, self.last = nn.Linear(500, 50), nn.Linear(50, CLASSES)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        for convolution in (self.first, self.second):
            x = functional.max_pool2d(functional.relu(convolution(x)), 2)
        return self.last(self.dropout(self.hidden(x.view(x.size(0), -1)).tanh()))


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.rows, self.last = nn.LSTM(SHAPE[2], 64, batch_first=True), nn.Linear(64, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.rows(x[:, 0])[0][:, -1])


class Noisy(Handwritten):
    """Drops whole channels, which takes the global generator."""

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.second(functional.max_pool2d(self.first(x), 2).relu()), 2)
        x = functional.dropout2d(x, 0.25, self.training)
        return self.last(self.hidden(x.flatten(1)).relu())


def normalised() -> nn.Module:
    hidden = nn.Linear(math.prod(SHAPE), 64), nn.LayerNorm(64), nn.GELU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, CLASSES))


def batch_normalised() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    hidden = nn.Linear(32 * 7 * 7, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU()
    layers = *block(1, 16), *block(16, 32), nn.Flatten(), *hidden
    return nn.Sequential(*layers, nn.Linear(64, CLASSES))


class Residual(nn.Module):
    """A small residual net with GroupNorm, as is usual on skewed data."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, bias=False), nn.GroupNorm(4, 16))
        self.last = nn.Linear(16, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.last((x + self.block(x)).relu().mean((2, 3)))


class Words(nn.Module):
    """Averages the embeddings of a text's tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.last = nn.Embedding(TOKENS, 32, padding_idx=0), nn.Linear(32, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.tokens(x).mean(1))


def frozen() -> nn.Module:
    """Only its dense layers learn."""
    model = lenet()
    model[:6].requires_grad_(False)
    return model


def unstackable() -> nn.Module:
    """So small that Python's share is at its largest."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.PReLU(), nn.Linear(32, CLASSES))
