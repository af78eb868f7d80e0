"""Models for `digits` that have frozen weights."""

import itertools

import torch
from torch import nn

HEAD_BYTES = 4 * (24 * 10 + 10)
BUILDS = itertools.count()


def body():
    frozen = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 24), nn.ReLU())
    return nn.Sequential(nn.Flatten(), frozen.requires_grad_(False), nn.Linear(24, 10))


def never_alike():
    """As if each machine had its own pre-trained weights."""
    with torch.random.fork_rng():
        torch.manual_seed(next(BUILDS))
        frozen = body()[1]
    model = body()
    model[1] = frozen
    return model


def convolutions():
    """Frozen kernels come before and after trainable ones, and the classifier is frozen."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 10)),
    )
    for part in (model[0], model[4], model[6].weight, model[9]):
        part.requires_grad_(False)
    return model


def sequences():
    layers = nn.Conv1d(8, 6, 3), nn.Tanh(), nn.Conv1d(6, 4, 3).requires_grad_(False)
    return nn.Sequential(nn.Flatten(1, 2), *layers, nn.Flatten(), nn.Linear(16, 10))


def unstackable():
    model = convolutions()
    model[5] = nn.Softsign()
    return model


def growing():
    model = body().requires_grad_(True)
    model[1][0].bias.requires_grad_(False)
    return model
