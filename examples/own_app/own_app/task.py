"""The model, the data and the loops. Nothing here knows of dtfl-flower."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

INPUT_SHAPE = (1, 32, 32)
BATCH_SIZE = 32
Examples = tuple[Tensor, Tensor]


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.edges, self.strokes = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.head = nn.Sequential(
            nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        for convolution in (self.edges, self.strokes):
            images = functional.max_pool2d(convolution(images).relu(), 2)
        return self.head(images.view(-1, 400))


@cache
def digits(part: int = 0, parts: int = 1, held_out: bool = False) -> Examples:
    """Return one part of scikit-learn's digits, enlarged. Every fifth image is held out."""
    source = load_digits()
    rows = torch.arange(len(source.target))
    rows = rows[(rows % 5 == 0) == held_out][part::parts]
    images = torch.from_numpy(source.images).float()[rows, None] / 8 - 0.6
    return functional.interpolate(images, INPUT_SHAPE[1:]), torch.from_numpy(source.target)[rows]


def train_epoch(model: nn.Module, examples: Examples, learning_rate: float) -> float:
    """Return the mean loss."""
    (images, labels), total = examples, 0.0
    optimiser = torch.optim.Adam(model.train().parameters(), learning_rate)
    for batch in torch.randperm(len(labels)).split(BATCH_SIZE):
        loss = functional.cross_entropy(model(images[batch]), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.item() * len(batch)
    return total / len(labels)


@torch.no_grad()
def accuracy(model: nn.Module, examples: Examples) -> float:
    images, labels = examples
    return (model.eval()(images).argmax(1) == labels).float().mean().item()
