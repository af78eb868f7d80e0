import copy
from functools import cache

import pytest
import torch
from torch import nn

from dtfl_flower.tasks.models.built_in import starts_at_random


def fresh():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


SAVED = fresh().state_dict()


def initialised():
    model = fresh()
    nn.init.xavier_uniform_(model[0].weight)
    nn.init.kaiming_normal_(model[2].weight)
    return copy.deepcopy(model)


def backbone():
    model = fresh()
    model[0].weight.data = SAVED["0.weight"].clone()
    return model


def perturbed():
    model = fresh()
    model.load_state_dict({k: v + 1e-3 * torch.randn_like(v) for k, v in SAVED.items()})
    return model


def one_row():
    model = fresh()
    model[2].weight.data[0] = SAVED["2.weight"][0]
    return model


def trained():
    model = fresh()
    model(torch.ones(1, 6)).sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    return model


def seeded():
    torch.manual_seed(5)
    return fresh()


@pytest.mark.parametrize(
    ("factory", "new"),
    [
        (fresh, True),
        (initialised, True),
        *((each, False) for each in (backbone, perturbed, one_row, trained, seeded, cache(fresh))),
    ],
)
def test_only_weights_that_were_seen_to_be_drawn_are_new(factory, new, monkeypatch):
    monkeypatch.setattr(nn, "factory", factory, raising=False)
    assert starts_at_random("torch.nn:factory", (6,), 3) == new
