import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from pieces import by_job, stacks
from plain_training import Opaque, plain_training
from torch import nn

from dtfl_flower.config.schema import make_config
from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.tasks.optimisers import local_optimiser, own_optimiser
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer
from twins.base.errors import InputError

X = np.random.default_rng(0).normal(size=(60, 2, 4, 4)).astype("f4")
Y = np.random.default_rng(1).integers(3, size=60)
COHORT = [(1, 20, 3), (1, 5, 4), (1, 16, 7), (0.5, 30, 5), (0.5, 9, 2)]
"""Width, examples and steps."""


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 6), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(6, 3))
    assert stacks(model, X, Y)
    return model


def assert_trains_as(model, optimiser_of, mu=0.0, task=CLASSIFICATION, **keys):
    layout, rng, jobs = describe_model(model, X.shape[1:]), np.random.default_rng(2), []
    for device, (width, size, steps) in enumerate(COHORT):
        mask = layout.mask(width, [rng.permutation(units) for units in layout.group_sizes])
        start = mask.slice(arrays_of(model)) if mask else arrays_of(model)
        examples = rng.permutation(len(X))[:size]
        jobs.append(Job(start, examples, steps, np.random.default_rng(device), mask, 0.0, mu))
    settings = TrainingSettings(batch_size=8, learning_rate=0.02, **keys)
    make = partial(optimiser_of, lr=0.02)
    expected = [plain_training(model, job, X, Y, 8, make, settings.clip_norm) for job in jobs]
    for form in (model, Opaque(*model)):
        found = by_job(Trainer(form, X, Y, settings, task).train(copy.deepcopy(jobs)))
        for own, arrays in zip(found, expected, strict=True):
            for name, values in arrays.items():
                np.testing.assert_allclose(own.arrays[name], values, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("mu", "keys"),
    [(0, {}), (0.5, {"weight_decay": 0.3, "momentum": 0.6}), (2, {"clip_norm": 0.5})],
    ids=str,
)
def test_adamw_equals_pytorchs(model, mu, keys):
    betas, decay = (keys.get("momentum", 0.9), 0.999), keys.get("weight_decay", 0)
    theirs = partial(torch.optim.AdamW, betas=betas, weight_decay=decay)
    assert_trains_as(model, theirs, mu, optimiser="adamw", **keys)


@pytest.mark.parametrize(("mu", "sgd"), [(0, {}), (2, {"momentum": 0.9, "weight_decay": 0.1})])
def test_clipped_sgd_equals_pytorchs(model, mu, sgd):
    assert_trains_as(model, partial(torch.optim.SGD, **sgd), mu, clip_norm=0.5, **sgd)


def test_a_users_optimiser_sees_one_devices_tensors(model):
    """Adafactor's steps depend on the norms of whole tensors."""
    task = replace(CLASSIFICATION, optimiser=own_optimiser(torch.optim.Adafactor))
    assert_trains_as(model, torch.optim.Adafactor, 0.5, task, clip_norm=0.5)
    task = replace(CLASSIFICATION, optimiser=own_optimiser(torch.optim.RMSprop))
    assert_trains_as(model, partial(torch.optim.RMSprop, weight_decay=1), 0, task, weight_decay=1)


def test_a_device_that_diverges_leaves_the_others_clipped():
    weights = torch.zeros(2, 2)
    optimiser = local_optimiser([weights], TrainingSettings(learning_rate=1, clip_norm=1), 0)
    optimiser.step([torch.tensor([[np.nan, 1], [3, 4]])], 2)
    assert weights[1].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("cosine", [1, 0.125 + 0.875 * 0.75, 0.125 + 0.875 * 0.25, 0.125, 0.125]),
        ("exponential", [1, 0.5, 0.25, 0.125, 0.125]),
    ],
)
def test_a_schedule_falls_to_its_floor_in_the_last_round(schedule, shares):
    config = make_config({"schedule": schedule, "num-server-rounds": 4, "schedule-floor": 0.125})
    assert [config.rate_share(number) for number in range(1, 6)] == pytest.approx(shares)
    extended = make_config(config.values() | {"num-server-rounds": 9})
    assert extended.rate_share(3) == config.rate_share(3)


def test_a_schedule_needs_its_length_if_the_clock_ends_the_run():
    keys = {"schedule": "cosine", "max-clock-s": 60}
    with pytest.raises(InputError, match=r"max-clock-s.*schedule-rounds"):
        make_config(keys)
    assert make_config(keys | {"schedule-rounds": 5}).rate_share(5) == pytest.approx(0.1)
