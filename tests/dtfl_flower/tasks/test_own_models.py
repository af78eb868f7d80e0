"""Models as users write them, with no thought for pruning."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import dtfl_flower as dtfl
from dtfl_flower.client_app import app
from dtfl_flower.tasks.models.shrinking import shrink
from strategies.aggregation.aggregator import Updates
from strategies.aggregation.mean import MaskedMean
from strategies.protocol.flower_internals import allow_messages_outside_a_run

RNG = np.random.default_rng(0)
Y = np.arange(200) % 2
IMAGES = RNG.normal(size=(200, 2, 4, 4)) + Y[:, None, None, None]
TOKENS = RNG.integers(1, 6, (200, 4)) + 5 * Y[:, None]


class Residual(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 8, 1), norm(8)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), norm(8), nn.ReLU())
        self.drop, self.out = nn.Dropout(0.1), nn.Linear(8, 2)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        return self.out(self.drop((x + self.block(x)).mean((2, 3))))


class Text(nn.Module):
    def __init__(self, vocabulary=11):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(vocabulary, 8), nn.LSTM(8, 12, batch_first=True)
        self.out = nn.Linear(12, 2)

    def forward(self, x):
        return self.out(self.lstm(self.embed(x))[0][:, -1])


class Casting(Text):
    def forward(self, x):
        return super().forward(x.long())


class Indexing(Text):
    def forward(self, x):
        return self.out(self.lstm(self.embed.weight[x.long()])[0][:, -1])


class Packed(Text):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.GRU(8, 12, 2, bidirectional=True), nn.Linear(24, 2)

    def forward(self, x):
        packed = pack_padded_sequence(self.embed(x), (x != 0).sum(1), True, enforce_sorted=False)
        state = self.lstm(packed)[1]
        return self.out(torch.cat([state[-2], state[-1]], 1).tanh())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.out = nn.Embedding(4, 8), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.out(self.encoder(x[..., None] + self.position(torch.arange(4))).mean(1))


class Quickstart(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.pool = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 2)

    def forward(self, x):
        x = self.pool(self.conv2(self.pool(self.conv1(x).relu())).relu()).view(-1, 400)
        return self.fc3(self.fc2(self.fc1(x).relu()).relu())


@pytest.fixture
def own(monkeypatch, tmp_path):
    def config(model, x):
        np.savez(tmp_path / "own.npz", x=x, y=Y[: len(x)])
        monkeypatch.setitem(sys.modules, "own", SimpleNamespace(model=model))
        return {
            "model": "own:model",
            "dataset": str(tmp_path / "own.npz"),
            "out-dir": str(tmp_path / "runs"),
            "strategy": "federated-dropout",
            "federated-dropout.keep": 0.5,
            "fleet": "ideal",
            "partition": "sampled",
            "samples-per-client": 64,
            "num-clients": 3,
            "num-server-rounds": 12,
            "learning-rate": 0.3,
        }

    return config


def weight_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("model", "x", "kept"),
    [
        (Residual, IMAGES, 12 + 8 + 40 + 8 + 10),
        (lambda: Residual(lambda channels: nn.GroupNorm(4, channels)), IMAGES, 78),
        (Text, TOKENS, 11 * 4 + 4 * 6 * (4 + 6 + 2) + 14),
    ],
    ids=["batch norm", "group norm", "lstm"],
)
def test_a_model_learns_at_half_width_and_exports(own, model, x, kept):
    run = dtfl.run(own(model, x), quiet=True, report=False)
    assert run.clients.pruning_ratio.tolist() == pytest.approx(
        [1 - kept / weight_count(model())] * 36, abs=1e-4
    )
    assert run.summary["final_accuracy"] > 0.85

    earlier = dtfl.Run(str(run.folder))
    small, whole = earlier.model(width=0.5), earlier.model()
    assert (weight_count(small), weight_count(whole)) == (kept, weight_count(model()))
    for exported in (small, whole):
        assert not any(
            each.training or each._forward_pre_hooks or each._forward_hooks
            for each in exported.modules()
        )
        guesses = exported(torch.from_numpy(earlier.data.prepare(x))).argmax(1).numpy()
        assert (guesses == Y).mean() > 0.85


def test_a_narrow_export_computes_as_training_did(own):
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(32, 4), nn.ReLU(), nn.Linear(4, 2))

    changes = {"num-server-rounds": 1, "pruning.units": "prefix"}
    run = dtfl.run(own(model, IMAGES), changes, quiet=True, report=False)
    whole, x = run.model(), torch.from_numpy(run.data.x_test)
    expected = 2 * whole[:3](x)[:, :2] @ whole[3].weight[:, :2].T + whole[3].bias
    assert torch.allclose(run.model(0.5)(x), expected, atol=1e-5)
    with pytest.raises(dtfl.InputError, match="width"):
        run.model(50)
    (run.folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(dtfl.InputError, match=r"model\.safetensors"):
        run.model()


def test_a_part_that_cannot_shrink_is_named_and_charged_whole(own, caplog):
    config = own(Quickstart, RNG.normal(size=(10, 3, 32, 32)))
    changes = {"num-server-rounds": 1, "samples-per-client": 2}
    row = dtfl.run(config, changes, quiet=True, report=False).clients.iloc[0]
    kept = 3 * 76 + 16 * 76 + 60 * 401 + 42 * 61 + 2 * 43
    whole = 6 * 76 + 16 * 151 + 120 * 401 + 84 * 121 + 2 * 85
    assert row.pruning_ratio == pytest.approx(1 - kept / whole, abs=1e-4)
    assert row.bytes_up == 4 * kept
    layout = dtfl.describe_model(Quickstart(), (3, 32, 32))
    products = 3 * 75 * 28**2 + 16 * 75 * 10**2 + 60 * 400 + 42 * 60 + 2 * 42
    assert layout.cost(layout.mask(0.5), 1).flops_per_sample == 6 * products
    assert caplog.messages[-1].endswith("stay whole: conv2")


def test_batch_statistics_are_averaged_over_the_devices_that_held_them():
    model = Residual()
    start = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    layout, mean = dtfl.describe_model(model, (2, 4, 4)), MaskedMean(start)
    for width, value in ((0.25, 2), (0.5, 6)):
        mask = layout.mask(width)
        sent = {name: np.full_like(values, value) for name, values in mask.slice(start).items()}
        mean.add(Updates.of_one(0, sent, 1.0, mask))
    result = mean.result().arrays
    assert result["norm.running_var"].tolist() == [4, 4, 6, 6, 1, 1, 1, 1]
    assert repr(result["norm.num_batches_tracked"]) == "array(4)"


@pytest.mark.parametrize(("groups", "left"), [(2, 2), (4, 2), (8, 4)])
def test_channels_stay_in_their_own_norm_group(groups, left):
    model = Residual(lambda channels: nn.GroupNorm(groups, channels))
    mask = dtfl.describe_model(model, (2, 4, 4)).mask(0.5, [RNG.permutation(max(groups, 4))])
    before = np.flatnonzero(mask.kept["norm.weight"][0]) // (8 // groups)
    assert shrink(model, mask).norm.num_groups == len(set(before)) == left
    assert (np.unique(before) == before.reshape(left, -1).T).all()


def test_stacked_two_way_recurrent_layers_shrink():
    model = Packed()
    layout = dtfl.describe_model(model, (4,))
    mask = layout.mask(0.5, [np.arange(8), np.arange(12)[::-1]])
    assert mask.kept["out.weight"][1].tolist() == ([False] * 6 + [True] * 6) * 2
    products = 4 * 2 * 3 * 6 * ((4 + 6) + (12 + 6)) + 12 * 2
    assert layout.cost(mask, 1).flops_per_sample == 6 * products


def test_attention_is_charged(caplog):
    layout = dtfl.describe_model(Attending(), (4,))
    attention = 4 * 4 * 8 * 8 + 2 * 4 * 4 * 8
    for width, hidden in ((1, 16), (0.5, 8)):
        products = attention + 4 * 2 * 8 * hidden + 8 * 2
        assert layout.cost(layout.mask(width), 1).flops_per_sample == 6 * products
    assert "encoder.self_attn," in caplog.text


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x),
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: torch.bmm(torch.einsum("...qd,...kd->...qk", x, x), x),
    ],
)
def test_attention_written_out_is_charged(attend):
    class Model(nn.Sequential):
        def forward(self, x):
            return attend(super().forward(x)).mean(1)

    layout = dtfl.describe_model(Model(nn.Linear(3, 2)), (5, 3), prunable=False)
    assert layout.cost(None, 1).flops_per_sample == 6 * (5 * 3 * 2 + 2 * 5 * 5 * 2)


@pytest.mark.parametrize("model", [Text, Casting, Indexing, Packed])
def test_token_ids_reach_the_model_as_they_are(own, model):
    data = dtfl.Experiment(dtfl.load_config(own(model, TOKENS.astype(float)))).data
    assert data.x_train.dtype == data.x_test.dtype == np.int64
    assert sorted(data.x_train.tolist() + data.x_test.tolist()) == sorted(TOKENS.tolist())


def test_a_position_embedding_leaves_measurements_standardised(own):
    data = dtfl.Experiment(dtfl.load_config(own(Attending, TOKENS))).data
    assert data.x_train.std(0) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("x", [TOKENS + 1, TOKENS - 2, TOKENS / 11])
def test_ids_outside_the_vocabulary_are_refused(own, x):
    with pytest.raises(dtfl.InputError, match=r"own\.npz.*whole numbers"):
        dtfl.run(own(Casting, x), quiet=True)


@pytest.mark.parametrize("holds_data", [False, True])
def test_the_client_app_trains_on_token_ids(own, holds_data):
    config, node = own(Text, TOKENS), {"partition-id": 0, "num-partitions": 3}
    if holds_data:
        node = {"data": config.pop("dataset")}
        config |= {"input-shape": "4", "classes": "2"}
    allow_messages_outside_a_run()
    start, instruction = Text().state_dict(), ConfigRecord({"own-classes-only": True})
    message = Message(RecordDict({"arrays": ArrayRecord(start), "config": instruction}), 2, "train")
    reply = app(message, Context(1, 2, node, RecordDict(), config)).content
    moved = reply["arrays"]["embed.weight"].numpy() != start["embed.weight"].numpy()
    assert moved.any(1).tolist() == [False] + [True] * 10


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.out(self.lstm(x)[0][:, -1])


def test_sequences_reach_a_recurrent_model_as_they_are(monkeypatch, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 5, 3)) * [1, 10, 100]
    monkeypatch.setitem(sys.modules, "series", SimpleNamespace(data=lambda: (x, Y), net=Forecaster))
    values = {"dataset": "series:data", "model": "series:net", "strategy": "federated-dropout"}
    values |= {"num-server-rounds": 1, "num-clients": 2}
    run = dtfl.run(values, out=tmp_path / "run", report=False)
    assert run.rounds.completed.item()
    assert run.data.x_train.std((0, 1)) == pytest.approx([1, 1, 1], abs=1e-4)
    assert run.model(0.5)(torch.from_numpy(run.data.prepare(x[:4]))).shape == (4, 2)
