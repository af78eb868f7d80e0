"""Ordinary PyTorch features, against what plain PyTorch does with them."""

import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pieces import by_job
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import dtfl_flower as dtfl
from dtfl_flower.config.training import TrainingSettings
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.calling import logits_of
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.trainer import Trainer
from strategies.submodels.padding import Outline

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*weight_norm. is deprecated", "ignore:Full backward hook", "ignore:None of the inputs"
)

Y = np.arange(120) % 2
X = (np.random.default_rng(0).normal(size=(120, 5)) + 2 * Y[:, None] - 1).astype(np.float32)
Named = namedtuple("Named", ["features", "logits"])


@dataclass
class Described:
    loss: None
    hidden_states: tuple
    logits: torch.Tensor


class Net(nn.Module):
    def __init__(self, answer=lambda own, hidden, logits: logits):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(5, 8), nn.Linear(8, 6), nn.Linear(6, 2)
        self.answer = answer

    def forward(self, x):
        hidden = self.second(self.first(x).relu()).relu()
        return self.answer(self, hidden, self.out(hidden))


def changed(change):
    def factory():
        change(model := Net())
        return model

    return factory


def side_head():
    model = Net(
        lambda own, hidden, logits: Sides(logits, own.side(hidden)) if own.training else logits
    )
    model.side = nn.Linear(6, 2)
    return model


Sides = namedtuple("Sides", ["logits", "aux_logits"])


class Casting(Net):
    def forward(self, x):
        return super().forward(x.bfloat16()).float()


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("bar", torch.tensor([0, 0, -torch.inf]))
        self.register_buffer("used", torch.tensor([True, True, False, True, True]))
        self.register_buffer("order", torch.tensor([4, 3, 2, 1, 0]))

    def forward(self, x):
        return super().forward(x[:, self.order] * self.used) * 2 * self.bar.softmax(0)[:2]


class Tapped(Net):
    """Reads a layer through a hook that refers to the model itself."""

    def __init__(self):
        super().__init__()
        self.second.register_forward_hook(lambda _, __, output: setattr(self, "tap", output))

    def forward(self, x):
        return super().forward(x) + self.out(self.tap)


class Recomputing(Net):
    def forward(self, x):
        return self.out(checkpoint(self.second, self.first(x).relu(), use_reentrant=True).relu())


class Autocasting(Net):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x)


class Noted(Net):
    def get_extra_state(self):
        return {"version": 3}

    def set_extra_state(self, state):
        assert state == {"version": 3}


class MaxNorm(Net):
    def forward(self, x):
        self.first.weight.data = torch.renorm(self.first.weight.data, 2, 0, 0.6)
        return super().forward(x)


class OwnModes(Net):
    def train(self, mode=True):
        super().train(mode)


class Projecting(Net):
    def __init__(self, draw=np.random.normal):
        super().__init__()
        self.mix = torch.eye(5) + torch.tensor(draw(0, 0.3, (5, 5))).float()

    def forward(self, x):
        return super().forward(x @ self.mix)


KINDS = {
    "max norm": MaxNorm,
    "own modes": OwnModes,
    "constants": Projecting,
    "squeezed": lambda: Net(lambda _, hidden, logits: logits.squeeze()),
    "tuple": lambda: Net(lambda _, hidden, logits: (logits, hidden)),
    "logits last": lambda: Net(lambda _, hidden, logits: [hidden, logits]),
    "named tuple": lambda: Net(lambda _, hidden, logits: Named(hidden[:, :2] * 0, logits)),
    "dict": lambda: Net(lambda _, hidden, logits: OrderedDict(odds=-logits, logits=logits)),
    "data class": lambda: Net(lambda _, hidden, logits: Described(None, (hidden,), logits)),
    "side head": side_head,
    "weight norm": changed(lambda model: parametrizations.weight_norm(model.first)),
    "spectral norm": changed(lambda model: parametrizations.spectral_norm(model.first)),
    "orthogonal": changed(lambda model: parametrizations.orthogonal(model.first)),
    "older weight norm": changed(lambda model: nn.utils.weight_norm(model.out)),
    "older spectral norm": changed(lambda model: nn.utils.spectral_norm(model.first)),
    "pruned": changed(lambda model: prune.l1_unstructured(model.first, "weight", 0.3)),
    "bfloat16": lambda: Net().bfloat16(),
    "bfloat16 inside": lambda: Casting().bfloat16(),
    "float16": lambda: Net().half(),
    "float64": lambda: Net().double(),
    "lazy": changed(lambda model: setattr(model, "first", nn.LazyLinear(8))),
    "buffers": Masked,
    "tapped": Tapped,
    "recomputed": Recomputing,
    "extra state": Noted,
    "autocast": Autocasting,
}


@pytest.fixture
def own(monkeypatch):
    def name(factory):
        monkeypatch.setitem(sys.modules, "own", SimpleNamespace(model=factory, data=lambda: (X, Y)))
        return "own:model"

    return name


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_trains_narrow_and_exports(own, tmp_path, kind):
    values = {"model": own(KINDS[kind]), "dataset": "own:data", "strategy": "federated-dropout"}
    values |= {"fleet": "ideal", "num-clients": 2, "num-server-rounds": 3, "batch-size": 8}
    values |= {"learning-rate": 0.2, "server.optimiser": "momentum", "server.beta1": 0.3}
    run = dtfl.run(values, out=tmp_path / "run", quiet=True, report=False)
    assert run.clients.pruning_ratio.min() > 0
    assert run.summary["final_accuracy"] > 0.9
    small, whole = run.model(0.5), run.model()
    assert sum(map(torch.numel, small.parameters())) < sum(map(torch.numel, whole.parameters()))
    guesses = logits_of(small, torch.from_numpy(run.data.prepare(X))).argmax(1).numpy()
    assert (guesses == Y).mean() > 0.8


def trained(model, mask=None, scaling=0.0, steps=3):
    """Train two devices at once, as a stack would be, on whole batches."""
    start = {name: values.copy() for name, values in arrays_of(model).items()}
    start, rng = mask.slice(start) if mask else start, np.random.default_rng(0)
    jobs = [Job(start, np.arange(16), steps, rng, mask, scaling) for _ in range(2)]
    settings = TrainingSettings(learning_rate=0.1, device="cpu")
    return by_job(Trainer(model, X, Y, settings).train(jobs))[1].arrays


def plainly_trained(model, loss=functional.cross_entropy, steps=3):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(torch.from_numpy(X[:16])), torch.from_numpy(Y[:16])).backward()
        optimiser.step()
    return arrays_of(model)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5, err_msg=name)


def clamp_in_place(parameter):
    parameter.grad.clamp_(-0.01, 0.01)


def decaying(model):
    weight = model.second.weight
    weight.register_hook(lambda gradient: gradient + weight.detach())


HOOKS = {
    "gradient": lambda m: [p.register_hook(lambda g: g.clamp(-0.01, 0.01)) for p in m.parameters()],
    "accumulated": lambda m: m.second.weight.register_post_accumulate_grad_hook(clamp_in_place),
    "of its own weight": decaying,
    "by place": lambda m: m.first.bias.register_hook(lambda g: g * (torch.arange(len(g)) > 2)),
    "of one shape": lambda m: m.first.weight.register_hook(lambda g: g * torch.eye(8, 5)),
    "backward": lambda m: m.out.register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "backward, of one shape": lambda m: m.first.register_full_backward_pre_hook(
        lambda _, g: (g[0] * torch.arange(8),)
    ),
    "forward": lambda m: m.first.register_forward_hook(lambda _, __, output: output * 3),
}


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_act_as_in_plain_pytorch(own, hook, narrow):
    model = build_model(own(changed(HOOKS[hook])), (5,), 2, seed=0)
    layout = dtfl.describe_model(model, (5,))
    orders = [np.arange(size)[::-1] for size in layout.group_sizes]
    mask = layout.mask(0.5, orders) if narrow else None
    assert layout.group_sizes == ((6,) if "shape" in hook or "place" in hook else (8, 6))
    found = trained(model, mask)
    for name, parameter in model.named_parameters() if narrow else ():
        kept = np.zeros(parameter.shape, bool)
        kept[mask.index(name)] = True
        parameter.detach()[torch.from_numpy(~kept)] = 0
    expected = plainly_trained(model)
    assert_same(found, mask.slice(expected) if narrow else expected)


@pytest.mark.parametrize(
    "kind",
    [
        "weight norm",
        "spectral norm",
        "older weight norm",
        "pruned",
        "tapped",
        "recomputed",
        "max norm",
    ],
)
def test_training_is_plain_pytorchs(own, kind):
    model = build_model(own(KINDS[kind]), (5,), 2, seed=0)
    assert_same(trained(model), plainly_trained(model))


def test_a_side_head_has_googlenets_share_of_the_loss(own):
    def loss(heads, y):
        return functional.cross_entropy(heads[0], y) + 0.3 * functional.cross_entropy(heads[1], y)

    model = build_model(own(side_head), (5,), 2, seed=0)
    assert_same(trained(model), plainly_trained(model, loss))
    layout = dtfl.describe_model(model, (5,))
    assert layout.classifier == ("out.weight", "out.bias")
    assert layout.cost(None, 1).flops_per_sample == 6 * (40 + 48 + 12 + 12)


@pytest.mark.parametrize(
    ("kind", "products"), [("weight norm", 40 + 8 * 3 + 3 * 2), ("autocast", 20 + 4 * 3 + 3 * 2)]
)
def test_weights_that_are_computed_are_charged(kind, products):
    layout = dtfl.describe_model(KINDS[kind](), (5,))
    assert layout.cost(layout.mask(0.5), 1).flops_per_sample == 6 * products


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_model_trains_whole(own):
    model = build_model(own(lambda: torch.jit.trace(Net(), torch.ones(2, 5))), (5,), 2, seed=0)
    layout = dtfl.describe_model(model, (5,))
    assert (layout.weight_count, layout.cost(None, 1).flops_per_sample) == (116, 600)
    assert_same(trained(model), plainly_trained(model))


def test_hooks_that_leave_nothing_to_train_with_are_refused(own):
    def consume(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

    with pytest.raises(dtfl.InputError, match="no gradient"):
        build_model(own(changed(consume)), (5,), 2, seed=0)


class Normalised(nn.Module):
    """Its layers are declared in another order than they run in."""

    def __init__(self):
        super().__init__()
        self.out, self.norm = nn.Linear(6, 2), nn.BatchNorm1d(6)
        self.first, self.second = nn.Linear(5, 8), nn.Linear(8, 6)

    def forward(self, x):
        return self.out(self.norm(self.second(self.first(x).relu()).relu()))


def test_scaling_stays_out_of_running_statistics(own):
    model = build_model(own(Normalised), (5,), 2, seed=0)
    layout = dtfl.describe_model(model, (5,))
    mask, x = layout.mask(0.5), torch.from_numpy(X[:16])
    hidden = (model.first(x).relu()[:, :4] @ model.second.weight[:3, :4].T) + model.second.bias[:3]
    found = trained(model, mask, scaling=1.0, steps=1)["norm.running_var"]
    np.testing.assert_allclose(found, 0.9 + 0.1 * hidden.relu().var(0).detach(), atol=1e-6)
    assert Outline.of(layout).scaled == ["out.weight"]
    baked = shrink(model, mask, 1.0, baked=True)
    assert torch.equal(baked.out.weight, 2 * model.out.weight[:, :3])
    assert torch.equal(baked.second.weight, model.second.weight[:3, :4])


def test_a_squeezed_answer_to_one_example_trains(own):
    model = build_model(own(KINDS["squeezed"]), (5,), 2, seed=0)
    job = Job(
        {n: a.copy() for n, a in arrays_of(model).items()},
        np.arange(1),
        1,
        np.random.default_rng(0),
    )
    (done,) = Trainer(model, X, Y, TrainingSettings(device="cpu")).train([job])
    expected = functional.cross_entropy(model(torch.from_numpy(X[:1])), torch.tensor(Y[0]))
    assert done.loss == pytest.approx(expected.item())


def test_constants_are_drawn_again_when_the_model_is_loaded_or_else_refused(own, tmp_path):
    values = {"dataset": "own:data", "strategy": "fedavg", "num-server-rounds": 1, "fleet": "ideal"}
    run = dtfl.run(
        values | {"model": own(Projecting)}, out=tmp_path / "a", quiet=True, report=False
    )
    assert torch.equal(run.model().mix, run.model().mix)
    unseeded = own(lambda: Projecting(np.random.default_rng().normal))
    with pytest.raises(dtfl.InputError, match="register_buffer"):
        dtfl.run(values | {"model": unseeded}, out=tmp_path / "b", quiet=True)
