import copy

import numpy as np
import pytest
import torch
from pieces import by_job
from torch import nn
from torch.nn import functional

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.tasks.task import Task
from dtfl_flower.training.evaluation import Evaluator
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer


def test_each_device_reads_its_labels_in_its_own_way():
    def job(**labelling):
        return Job({}, np.arange(1), 1, np.random.default_rng(0), **labelling)

    jobs = [job(), job(flip_around=2), job(classes=np.array([True, True, False])), job()]
    logits = torch.tensor([2.0, 3.0, 5.0]).log().expand(3, 1, 3)
    objective = CLASSIFICATION.objective(jobs, torch.device("cpu"))
    reported, minimised = objective([logits, torch.zeros(3, 1, 3)], torch.zeros(3, 1).long())
    np.testing.assert_allclose(reported[:, 0], -np.log([2 / 10, 5 / 10, 2 / 6]), rtol=1e-6)
    np.testing.assert_allclose(minimised - reported, 0.3 * np.log(3), rtol=1e-6)


LAST_LAYER = Task(
    lambda devices, processor: lambda outputs, y: ((outputs[0] - y).square().mean(2),) * 2,
    CLASSIFICATION.scores,
    exchanged=lambda model: ["2.weight", "2.bias"],
)
"""Has another loss and other targets, and sends only part of its model."""


@pytest.mark.parametrize("middle", [nn.Tanh(), nn.Softsign()], ids=["stacked", "single"])
def test_another_task_needs_no_change_to_the_engine(middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5).requires_grad_(False), middle, nn.Linear(5, 2))
    x, y, task = torch.randn(12, 4), torch.randn(12, 2), LAST_LAYER
    start = {name: arrays_of(model)[name] for name in task.exchanged(model)}
    jobs = [Job(start, np.arange(size), 3, np.random.default_rng(0)) for size in (12, 7)]
    trainer = Trainer(model, x.numpy(), y.numpy(), TrainingSettings(), task)
    for job, found in zip(jobs, by_job(trainer.train(jobs)), strict=True):
        own = copy.deepcopy(model)
        optimiser = torch.optim.SGD(own.parameters(), 0.05)
        for _ in range(job.steps):
            optimiser.zero_grad()
            functional.mse_loss(own(x[job.examples]), y[job.examples]).backward()
            optimiser.step()
        assert list(found.arrays) == list(start)
        np.testing.assert_allclose(found.arrays["2.weight"], own[2].weight.detach(), atol=1e-6)
        answers = Evaluator(model, task=task).load(found.arrays).logits(x.numpy())
        np.testing.assert_allclose(answers, own(x).detach(), atol=1e-5)
