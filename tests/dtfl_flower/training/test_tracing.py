import copy
import random

import numpy as np
import pytest
import torch
from pieces import by_job, stacks
from torch import nn
from torch.nn import functional

from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.training.evaluation import Evaluator
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.stacked.products import fastest_for
from dtfl_flower.training.trainer import Trainer

X = np.random.default_rng(0).normal(size=(60, 2, 8, 8)).astype("f4")
Y = np.random.default_rng(1).integers(3, size=60)


class Net(nn.Module):
    """Its layers are not declared in the order in which they run."""

    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.hidden = nn.Linear(6, 3), nn.Linear(36, 6)
        self.convolution, self.middle = nn.Conv2d(2, 4, 3), middle

    def forward(self, x):
        x = self.middle(self.convolution(x))
        return self.last(self.hidden(x.view(x.size(0), -1)).tanh())


def pooled(x):
    return functional.max_pool2d(x, 2)


def without_gradient(x):
    with torch.no_grad():
        return pooled(x)


class WarmsUp(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return pooled(x.relu() if self.calls > 1 else x)


def through_a_view(x):
    x.flatten(2).relu_()
    return pooled(x)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


STACKED = {
    "relu, pool": lambda x: pooled(functional.relu(x, inplace=True)),
    "padded pool, gelu": lambda x: functional.gelu(functional.max_pool2d(x, 3, 2, 1)),
    "padded mean": lambda x: functional.avg_pool2d(x, 3, 2, 1).sigmoid(),
    "leaky": lambda x: pooled(functional.leaky_relu(x, 0.3, inplace=True)),
    "a skip": lambda x: pooled(x + x.relu()),
    "batch statistics": nn.Sequential(nn.BatchNorm2d(4, affine=False), nn.MaxPool2d(2)),
    "idle dropout": lambda x: functional.dropout(pooled(x), 0.0),
}
OTHERS = {
    "an unused branch": lambda x: (x.relu(), pooled(x))[1],
    "a test of the data": lambda x: pooled(x.relu() if x.sum() > 0 else x),
    "a mix of examples": lambda x: pooled(x - x.mean(0)),
    "a softmax over examples": lambda x: pooled(x.softmax(-4)),
    "examples as channels": lambda x: pooled(x.transpose(0, 1).softmax(1).transpose(0, 1)),
    "one example for all": lambda x: pooled(x + x[:1]),
    "a test of the batch's size": lambda x: pooled(x.relu() if len(x) > 4 else x),
    "a test for one example": lambda x: pooled(x.relu() if len(x) > 1 else x),
    "a share of the batch": lambda x: pooled(x / x.size(0)),
    "a change through a view": through_a_view,
    "a gradient of its own": lambda x: pooled(Reversal.apply(x)),
    "a constant": lambda x: pooled(x * torch.arange(6.0)),
    "bare batch statistics": lambda x: pooled(functional.instance_norm(x)),
    "a cumulative mean": nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.MaxPool2d(2)),
    "a layer used twice": nn.Sequential(*[nn.Conv2d(4, 4, 1)] * 2, nn.MaxPool2d(2)),
    "a draw": lambda x: pooled(x if random.random() < 2 else x.relu()),
}


def jobs_for(model, sizes=(8, 3, 5), steps=3):
    start = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    return [
        Job(start, np.arange(size) + 10 * device, steps, np.random.default_rng(device))
        for device, size in enumerate(sizes)
    ]


def train(model, jobs, x=X):
    trained = by_job(
        Trainer(model, x, Y, TrainingSettings(batch_size=8)).train(copy.deepcopy(jobs))
    )
    return [each.arrays for each in trained]


def can_stack(model):
    return stacks(model, X, Y)


@pytest.mark.parametrize("name", [*STACKED, *OTHERS])
def test_a_forward_pass_trains_and_scores_as_in_pytorch(name):
    model = Net((STACKED | OTHERS)[name])
    assert can_stack(model) == (name in STACKED)
    jobs = jobs_for(model)
    for job, arrays in zip(jobs, train(model, jobs), strict=True):
        own = copy.deepcopy(model)
        optimiser = torch.optim.SGD(own.parameters(), 0.05)
        for _ in range(job.steps):
            optimiser.zero_grad()
            logits = own(torch.from_numpy(X[job.examples]))
            functional.cross_entropy(logits, torch.from_numpy(Y[job.examples])).backward()
            optimiser.step()
        assert list(arrays) == list(own.state_dict())
        for key, tensor in own.state_dict().items():
            np.testing.assert_allclose(arrays[key], tensor, atol=1e-5, err_msg=key)
    expected = own.eval()(torch.from_numpy(X)).detach()
    np.testing.assert_allclose(Evaluator(model).load(arrays).logits(X), expected, atol=1e-5)


def test_hooks_cut_gradients_and_counters_are_not_stacked():
    hooked = Net(pooled)
    hooked.hidden.register_full_backward_hook(lambda *_: None)
    assert can_stack(Net(pooled))
    assert not any(map(can_stack, (hooked, Net(without_gradient), Net(WarmsUp()))))


def test_tied_weights_are_not_stacked():
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    assert can_stack(model)
    model[3].weight = model[2].weight
    assert not can_stack(model)


def test_a_single_example_trains_alike_in_a_cohort_and_alone():
    torch.manual_seed(0)
    first = nn.Conv2d(2, 8, 3), nn.InstanceNorm2d(8)
    second = nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.ReLU()
    model = nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    jobs = jobs_for(model, (1, 4))
    together, alone = train(model, jobs)[0], train(model, jobs[:1])[0]
    np.testing.assert_allclose(together["0.weight"], alone["0.weight"], atol=1e-6)


def test_batch_statistics_that_a_model_holds_still_stay_so():
    class Still(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    model = Net(nn.Sequential(Still(4), nn.MaxPool2d(2)))
    assert not train(model, jobs_for(model))[0]["middle.0.running_mean"].any()


def test_stacked_dropout_keeps_its_share_and_scales_it():
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.25), nn.Linear(4000, 3))
    nn.init.zeros_(model[2].weight), nn.init.zeros_(model[2].bias)
    x = np.ones((60, 4000), "f4")
    assert stacks(model, x, Y)
    (arrays,) = train(model, jobs_for(model, [1], steps=1), x)
    # From even odds, an input of 1 moves its label's weight by the rate times 2/3.
    moved = arrays["2.weight"][Y[0]] / (0.05 * 2 / 3)
    np.testing.assert_allclose(np.unique(moved), [0, 1 / 0.75], rtol=1e-5)
    assert (moved == 0).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "middle",
    [
        nn.Sequential(nn.MaxPool2d(2), nn.Dropout()),
        nn.Sequential(nn.MaxPool2d(2), nn.Dropout2d()),
        OTHERS["an unused branch"],
    ],
    ids=["stacked", "in turn", "in lanes"],
)
def test_a_result_depends_neither_on_the_cohort_nor_on_the_cores(middle):
    model, cores = Net(middle), torch.get_num_threads()
    jobs = jobs_for(model, (20, 3, 5, 8, 11))
    try:
        torch.set_num_threads(2)
        together = train(model, jobs)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(cores)
    for job, arrays in zip(jobs, together, strict=True):
        for key, values in train(model, [job])[0].items():
            np.testing.assert_allclose(arrays[key], values, atol=1e-5, err_msg=key)


def test_large_products_stay_float32():
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(10, rows, 784, generator=generator) for rows in (32, 64))
    with fastest_for(10**9):
        product = left @ right.mT
    # In bfloat16 the error would be about 0.1.
    np.testing.assert_allclose(product, left.double() @ right.double().mT, atol=5e-4)
