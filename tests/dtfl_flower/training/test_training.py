import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from pieces import by_job, stacks
from torch import nn

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.training.batches import batches_of
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer

SHAPE, BATCH_SIZE = (2, 8, 8), 8
X = np.random.default_rng(0).normal(size=(120, *SHAPE)).astype("f4")
Y = np.random.default_rng(1).integers(3, size=120)
# Width, examples and steps: short last batches, several epochs, less than a batch, nothing to do.
COHORT = [(1, 20, 3), (1, 5, 4), (1, 16, 7), (0.5, 1, 2), (0.5, 30, 5), (0.75, 9, 4)]
COHORT += [(1, 0, 3), (0.5, 9, 0)]


class Opaque(nn.Sequential):
    """Arithmetic of its own has it trained one device at a time."""

    def forward(self, x):
        return super().forward(x) + torch.zeros(1)


def can_stack(model):
    return stacks(model, X, Y)


def jobs_for(model, cohort=COHORT, scaling=0.0, proximal_mu=0.0):
    layout, rng = describe_model(model, SHAPE), np.random.default_rng(2)
    arrays = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    jobs = []
    for device, (width, size, steps) in enumerate(cohort):
        mask = layout.mask(width, [rng.permutation(units) for units in layout.group_sizes])
        start, examples = mask.slice(arrays) if mask else arrays, rng.permutation(len(X))[:size]
        own_rng = np.random.default_rng(device)
        jobs.append(Job(start, examples, steps, own_rng, mask, scaling, proximal_mu))
    return jobs


def train(model, jobs, stop=None, **settings):
    trainer = Trainer(model, X, Y, TrainingSettings(batch_size=BATCH_SIZE, **settings))
    return by_job(trainer.train(copy.deepcopy(jobs), stop))


def plain_loop(model, job, learning_rate=0.05, **sgd):
    """Return the trained state and each batch's losses, from textbook PyTorch."""
    small, rng = copy.deepcopy(model), copy.deepcopy(job.rng)
    for name, parameter in small.named_parameters():
        parameter.data = torch.tensor(job.start[name])
    starts = [parameter.detach().clone() for parameter in small.parameters()]
    optimiser, batches, losses = torch.optim.SGD(small.parameters(), learning_rate, **sgd), [], []
    while len(job.examples) and len(batches) < job.steps:
        batches += torch.from_numpy(rng.permutation(job.examples)).split(BATCH_SIZE)
    for rows in batches[: job.steps]:
        x = torch.from_numpy(X)[rows]
        for whole, layer in zip(model, small, strict=True):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                x = x * (layer.weight.shape[1] / whole.weight.shape[1]) ** -job.scaling
            x = layer(x)
        each = nn.functional.cross_entropy(x, torch.from_numpy(Y)[rows], reduction="none")
        pairs = zip(small.parameters(), starts, strict=True)
        drift = sum((now - start).square().sum() for now, start in pairs)
        optimiser.zero_grad()
        (each.mean() + job.proximal_mu / 2 * drift).backward()
        optimiser.step()
        losses.append(each.detach().numpy())
    return {name: tensor.numpy() for name, tensor in small.state_dict().items()}, losses


def assert_close(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=2e-5, strict=True, err_msg=name)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
@pytest.mark.parametrize(
    ("sgd", "extras"),
    [
        ({}, {}),
        ({"weight_decay": 0.1}, {"proximal_mu": 0.5}),
        ({"momentum": 0.9}, {"scaling": 0.5}),
        ({"momentum": 0.5, "weight_decay": 0.1}, {"proximal_mu": 0.5, "scaling": 1.0}),
    ],
    ids=str,
)
def test_stacked_and_single_devices_equal_a_plain_loop(name, sgd, extras):
    model = build_model(name, SHAPE, 3, seed=0)
    assert can_stack(model)
    assert not can_stack(Opaque(*model))
    jobs = jobs_for(model, **extras)
    stacked, single = train(model, jobs, **sgd), train(Opaque(*model), jobs, **sgd)
    for job, *results in zip(jobs, stacked, single, strict=True):
        expected, losses = plain_loop(model, job, **sgd)
        for result in results:
            assert_close(result.arrays, expected)
            assert result.steps == len(losses)
            mean_loss = np.concatenate(losses).mean() if losses else 0
            assert result.loss == pytest.approx(mean_loss, abs=1e-4)


@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.5}])
def test_many_passes_over_few_examples_equal_a_plain_loop(sgd):
    model = build_model("2nn", SHAPE, 3, seed=0)
    cohort = [(1, 20, 12), (1, 17, 10), (1, 8, 3), (0.5, 8, 5), (0.5, 8, 4)]
    jobs = jobs_for(model, cohort, scaling=0.5, proximal_mu=0.3)
    for job, result in zip(jobs, train(model, jobs, **sgd), strict=True):
        expected, losses = plain_loop(model, job, **sgd)
        assert_close(result.arrays, expected)
        assert result.first_loss == pytest.approx(losses[0].mean(), abs=1e-5)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Flatten(), nn.Linear(128, 3)],
        lambda: [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 3)],
        lambda: [
            nn.Conv2d(2, 4, 3, 2, 2, dilation=2),
            nn.ReLU(True),
            nn.Flatten(),
            nn.Linear(64, 3),
        ],
        lambda: [nn.Conv2d(2, 1, 1), nn.Conv2d(1, 2, (3, 1)), nn.Flatten(), nn.Linear(96, 3)],
        lambda: [nn.Flatten(), nn.Linear(128, 6, bias=False), nn.Tanh(), nn.Linear(6, 3)],
    ],
)
def test_other_stacks_of_layers_equal_a_plain_loop(layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers())
    jobs = jobs_for(model)
    for job, result in zip(jobs, train(model, jobs), strict=True):
        assert_close(result.arrays, plain_loop(model, job)[0])


def test_a_cohort_too_large_for_one_stack_keeps_its_order():
    model = build_model("lenet", SHAPE, 3, seed=0)
    jobs = jobs_for(model, [(1, 3 + device, 1 + device % 3) for device in range(20)])
    for job, result in zip(jobs, train(model, jobs), strict=True):
        assert_close(result.arrays, plain_loop(model, job)[0])


def test_training_leaves_the_model_and_the_arrays_sent_untouched():
    for model in (build_model("cnn", SHAPE, 3, 0), Opaque(*build_model("mlp", SHAPE, 3, 0))):
        (job,) = jobs_for(model, [(1, 20, 2)])
        before = copy.deepcopy(job.start)
        list(Trainer(model, X, Y, TrainingSettings()).train([job]))
        np.testing.assert_equal(job.start, before)
        np.testing.assert_equal({k: v.numpy() for k, v in model.state_dict().items()}, before)


def test_stopping_early_equals_asking_for_fewer_steps():
    model = build_model("mlp", SHAPE, 3, seed=0)
    (stopped,) = train(model, jobs_for(model, [(1, 20, 9)]), stop=lambda done: done == 4)
    (asked,) = train(model, jobs_for(model, [(1, 20, 4)]))
    np.testing.assert_equal(vars(stopped), vars(asked))


def test_the_squared_loss_is_a_moving_average_over_the_first_epoch():
    model = build_model("mlp", SHAPE, 3, seed=0)
    jobs = jobs_for(model, [(1, 20, 7), (1, 30, 9)])
    first, second, third, *_ = (np.mean(each**2) for each in plain_loop(model, jobs[0])[1])
    expected = 0.8 * (0.8 * first + 0.2 * second) + 0.2 * third
    assert train(model, jobs)[0].squared_loss == pytest.approx(expected, rel=1e-4)


def test_each_epoch_sees_every_example_once_in_a_new_order():
    rows = batches_of([Job({}, np.arange(10, 20), 6, np.random.default_rng(0))], 4)[:, 0]
    assert (rows >= 0).sum(1).tolist() == [4, 4, 2, 4, 4, 2]
    first, second = rows[rows >= 0].reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10, 20))
    assert first != second


def test_dropout_depends_on_the_job_and_not_on_the_global_generator():
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(128, 3))
    jobs, state = jobs_for(model, [(1, 20, 3)]), torch.get_rng_state()
    (first,) = train(model, jobs)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(5)
    np.testing.assert_equal(train(model, jobs)[0].arrays, first.arrays)


def test_a_narrow_resnet_trains_even_on_a_last_batch_of_one():
    model = build_model("resnet18", SHAPE, 3, seed=0)
    short, long = jobs_for(model, [(0.125, 9, 2)], 0.5), jobs_for(model, [(0.125, 9, 16)], 0.5)
    before, after = train(model, short + long, learning_rate=0.005)
    assert after.loss < 0.8 * before.loss
    for name, start in long[0].start.items():
        assert after.arrays[name].shape == start.shape
        assert np.isfinite(after.arrays[name]).all()
        assert not np.array_equal(after.arrays[name], start), name


@pytest.mark.parametrize("cores", [1, 2])
def test_pieces_are_trained_only_as_they_are_asked_for_and_stay_valid(cores):
    model, before = build_model("lenet", SHAPE, 3, seed=0), torch.get_num_threads()
    jobs = jobs_for(model, [(1, 9, 1)] * 40)
    # Each pull towards the start makes a piece of its own.
    jobs, steps = [replace(job, proximal_mu=mu) for mu, job in enumerate(jobs)], []
    trainer = Trainer(model, X, Y, TrainingSettings(batch_size=BATCH_SIZE))
    try:
        torch.set_num_threads(cores)
        pieces = trainer.train(copy.deepcopy(jobs), steps.append)
        first = next(pieces)
        assert len(steps) <= 2 * cores
        assert [piece.positions for piece in pieces] == [[at] for at in range(1, 40)]
    finally:
        torch.set_num_threads(before)
    assert_close(first.arrays_of(0), plain_loop(model, jobs[0])[0])


def test_devices_in_one_stack_may_start_from_different_weights():
    models = [build_model("cnn", SHAPE, 3, seed) for seed in (0, 1)]
    first, second = (jobs_for(model, [(1, 9, 2), (1, 12, 3)]) for model in models)
    jobs = [first[0], *second, first[1]]
    for job, result in zip(jobs, train(models[0], jobs), strict=True):
        assert_close(result.arrays, plain_loop(models[0], job)[0])


def test_weight_decay_leaves_a_weight_that_has_no_gradient():
    class Probe(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x.flatten(1)).detach())

    model = Probe(nn.Linear(128, 8), nn.Linear(8, 3))
    for own in train(model, jobs_for(model, COHORT[:3]), weight_decay=0.1, momentum=0.9):
        assert np.array_equal(own.arrays["0.weight"], model[0].weight.detach())
        assert not np.array_equal(own.arrays["1.weight"], model[1].weight.detach())
