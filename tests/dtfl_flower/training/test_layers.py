"""Each stacked layer against plain PyTorch, in whole models and in sub-models."""

import copy

import numpy as np
import pytest
import torch
from pieces import by_job, stacks
from torch import nn
from torch.nn import functional

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.shrinking import BATCH_NORMS, shrink
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.evaluation import Evaluator
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer

RNG, BATCH_SIZE = np.random.default_rng(0), 8
ROWS, WINDOWS, IMAGES = (
    RNG.normal(size=(80, *shape)).astype("f4") for shape in [(6,), (3, 12), (2, 8, 8)]
)
GREY, TEXTS = IMAGES[:, :1].copy(), RNG.integers(9, size=(80, 5))
Y = RNG.integers(3, size=80)
# Examples and steps: full batches, short last ones, last ones of one example, and only one.
COHORT = [(16, 4), (21, 4), (17, 3), (1, 2), (24, 5), (9, 3)]


class Written(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def head(features):
    return nn.Flatten(), nn.Linear(features, 3)


def frozen(model, *names):
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def residual(m, x):
    x = m.stem(x)
    out = m.norm(m.inner(x))
    out += x
    return m.last(out.relu_().mean((2, 3)))


def gated(m, x):
    x = m.first(x).relu()
    gate = m.gate(x.amax(-1)).sigmoid().unsqueeze(-1)
    both = torch.cat([(x * gate).sum(2) / 10, 1 - x[:, :, -1]], dim=1)
    return functional.log_softmax(m.last(both), dim=1)


def tokens(m, x):
    x = m.norm(m.scale * m.words(x) + m.places)
    x = x + m.mix(x).tanh()
    return m.last(m.over(x.transpose(1, 2)).permute(0, 2, 1).mean(1))


MODELS = {
    "sensor": lambda: (
        WINDOWS,
        *(nn.Conv1d(3, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(8, 6, 3, bias=False), nn.BatchNorm1d(6, momentum=0.3), nn.ELU()),
        *(nn.AdaptiveAvgPool1d(1), *head(6)),
    ),
    "1d geometry": lambda: (
        WINDOWS,
        *(nn.Conv1d(3, 4, 3, padding="same", dilation=2), nn.MaxPool1d(3, 2, 1, ceil_mode=True)),
        *(nn.Conv1d(4, 4, 2, 2, 1), nn.AvgPool1d(2, 1, 1, count_include_pad=False)),
        *(nn.AdaptiveMaxPool1d(2), *head(8)),
    ),
    "dense batch norm": lambda: (
        ROWS,
        *(nn.BatchNorm1d(6, affine=False), nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU6()),
        nn.Linear(8, 3, bias=False),
    ),
    "no running statistics": lambda: (
        IMAGES,
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, track_running_stats=False), nn.Hardswish()),
        *(nn.AdaptiveAvgPool2d((2, 3)), *head(24)),
    ),
    "layer norm": lambda: (
        ROWS,
        *(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8)),
        *(nn.LayerNorm(8, bias=False), nn.Linear(8, 3)),
    ),
    "layer norm of images": lambda: (
        IMAGES,
        *(nn.Conv2d(2, 4, 3, 2), nn.LayerNorm((4, 3, 3)), nn.Conv2d(4, 4, 3)),
        *(nn.Flatten(), nn.LayerNorm(4, elementwise_affine=False), nn.Linear(4, 3)),
    ),
    "group norm": lambda: (
        IMAGES,
        *(nn.GroupNorm(1, 2), nn.Conv2d(2, 8, 3), nn.GroupNorm(4, 8), nn.SiLU()),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 3, groups=2), *head(16)),
    ),
    "dense group norm": lambda: (ROWS, nn.Linear(6, 16), nn.GroupNorm(2, 16), nn.Linear(16, 3)),
    "few channels": lambda: (
        GREY,
        *(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 4, (2, 3), bias=False), nn.MaxPool2d(2), *head(4)),
    ),
    "residual": lambda: (
        IMAGES,
        Written(
            residual,
            stem=nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(inplace=True)),
            inner=nn.Conv2d(8, 8, 3, padding=1, bias=False),
            norm=nn.BatchNorm2d(8),
            last=nn.Linear(8, 3),
        ),
    ),
    "gated": lambda: (
        WINDOWS,
        Written(gated, first=nn.Conv1d(3, 4, 3), gate=nn.Linear(4, 4), last=nn.Linear(8, 3)),
    ),
    "gru": lambda: (
        TEXTS,
        Written(
            lambda m, x: m.last(m.gru(m.words(x))[0].mean(1)),
            words=nn.Embedding(9, 4),
            gru=nn.GRU(4, 6, batch_first=True),
            last=nn.Linear(6, 3),
        ),
    ),
    "embedding": lambda: (TEXTS, nn.Embedding(9, 4, padding_idx=0), *head(20)),
    "tokens": lambda: (
        TEXTS,
        Written(
            tokens,
            words=nn.Embedding(9, 4),
            scale=nn.Parameter(torch.rand(4)),
            places=nn.Parameter(torch.randn(1, 5, 4)),
            norm=nn.LayerNorm(4),
            mix=nn.Linear(4, 4),
            over=nn.Conv1d(4, 6, 2),
            last=nn.Linear(6, 3),
        ),
    ),
    "frozen": lambda: (
        IMAGES,
        frozen(
            nn.Sequential(nn.Conv2d(2, 4, 3, 2), nn.BatchNorm2d(4), *head(36), nn.Linear(3, 3)),
            *("0.weight", "0.bias", "1.weight", "3.weight", "4.bias"),
        ),
    ),
}


def plain_loop(model, x, job, **sgd):
    model, rng = shrink(model, job.mask, job.scaling), copy.deepcopy(job.rng)
    optimiser, batches = torch.optim.SGD(model.parameters(), 0.02, **sgd), []
    while len(batches) < job.steps:
        batches += torch.from_numpy(rng.permutation(job.examples)).split(BATCH_SIZE)
    for rows in batches[: job.steps]:
        for layer in model.modules():
            layer.training = len(rows) > 1 or not isinstance(layer, BATCH_NORMS)
        optimiser.zero_grad()
        logits = model(torch.from_numpy(x)[rows])
        functional.cross_entropy(logits, torch.from_numpy(Y)[rows]).backward()
        optimiser.step()
    return model


@pytest.mark.parametrize(
    ("width", "sgd"),
    [(1, {}), (0.5, {"momentum": 0.5, "weight_decay": 0.1})],
    ids=["whole", "half"],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_stack_trains_and_scores_as_plain_pytorch_does(name, width, sgd):
    torch.manual_seed(0)
    x, *layers = MODELS[name]()
    model, rng, jobs = nn.Sequential(*layers), np.random.default_rng(1), []
    layout = describe_model(model, x.shape[1:], prunable=width < 1)
    for device, (size, steps) in enumerate(COHORT):
        mask = layout.mask(width, [rng.permutation(units) for units in layout.group_sizes])
        start = mask.slice(arrays_of(model)) if mask else arrays_of(model)
        examples = rng.permutation(len(x))[:size]
        jobs.append(Job(start, examples, steps, np.random.default_rng(device), mask, 0.5))
    assert stacks(model, x, Y, mask)

    settings = TrainingSettings(batch_size=BATCH_SIZE, learning_rate=0.02, **sgd)
    trainer = Trainer(model, x, Y, settings)
    for job, together in zip(jobs, by_job(trainer.train(copy.deepcopy(jobs))), strict=True):
        expected = plain_loop(model, x, job, **sgd)
        (alone,) = by_job(trainer.train([job]))
        assert list(together.arrays) == list(expected.state_dict())
        for key, values in arrays_of(expected).items():
            for found in (together, alone):
                np.testing.assert_allclose(
                    found.arrays[key], values, atol=2e-5, strict=True, err_msg=key
                )
    logits = Evaluator(shrink(model, mask), "auto").load(together.arrays).logits(x)
    np.testing.assert_allclose(logits, expected.eval()(torch.from_numpy(x)).detach(), atol=1e-4)


def test_a_device_that_diverges_leaves_the_others_in_its_stack_alone():
    torch.manual_seed(0)
    x, *layers = MODELS["sensor"]()
    model, x = nn.Sequential(*layers), x.copy()
    x[:10] = np.inf
    sizes = {0: 10, 10: 11, 30: 3}
    jobs = [
        Job(arrays_of(model), first + np.arange(size), 2, np.random.default_rng(0))
        for first, size in sizes.items()
    ]
    trainer = Trainer(model, x, Y, TrainingSettings(batch_size=BATCH_SIZE))
    finite = [np.isfinite(each.arrays["0.weight"]).all() for each in by_job(trainer.train(jobs))]
    assert finite == [False, True, True]
