import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from bench import Bench, recorded, timed_fleet
from plain_training import plain_training
from records import assert_same_model
from tiny_transformer import WORDS, save_tiny

import dtfl_flower as dtfl
from dtfl_flower.training.algorithms.scaffold import Scaffold
from dtfl_flower.training.jobs import Job
from strategies.channels.messages import messages_of
from strategies.channels.orders import Orders
from strategies.protocol.client_algorithm import ClientAlgorithm
from strategies.protocol.wire import value_bytes
from strategies.rounds.loop import play_rounds
from strategies.rounds.part import Horizon
from strategies.submodels.policy import SubModel
from twins.base.errors import InputError
from twins.base.streams import stream

SMALL = {"client": "scaffold", "strategy": "fedavg", "num-clients": 6, "cohort-size": 3}
SMALL |= {"partition": "shards", "samples-per-client": 20, "batch-size": 8, "fleet": "ideal"}


def play(bench, rounds):
    return play_rounds(bench.strategy, bench.channel, bench.start, Horizon(rounds))


def trained_by(bench, model, device, number, rate, correction, mu=0.0, clip_norm=0.0):
    """Return one device's weights after an epoch of textbook PyTorch, and its steps."""
    run = bench.experiment
    examples = run.clients.partition.indices(device)
    steps, rng = math.ceil(len(examples) / 8), stream(0, "batches", number, device)
    job, sgd = Job(model, examples, steps, rng, proximal_mu=mu), partial(torch.optim.SGD, lr=rate)
    data = run.data.x_train, run.data.y_train
    return plain_training(run.model, job, *data, 8, sgd, clip_norm, correction), steps


def assert_close(found, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("model", ["mlp", "frozen_models:body", "frozen_models:unstackable"])
def test_scaffold_equals_the_papers_algorithm(model, tmp_path):
    """Device 2 is always late, and the rate halves each round."""
    keys = timed_fleet(tmp_path, [0.1, 0.1, 500, 0.1, 0.1, 0.1]) | {"deadline-s": 10}
    keys |= {"schedule": "exponential", "schedule-rounds": 5, "schedule-floor": 1 / 16}
    bench = Bench(SMALL | keys | {"model": model, "learning-rate": 0.2})
    x, names, late = bench.start, bench.experiment.layout.weights, 0
    c = {name: np.zeros_like(x[name]) for name in names}
    controls = [c] * 6
    for event in play(bench, 5):
        rate, ys, next_c = 0.4 / 2**event.server_round, [], c
        late += 2 in event.state.plan.devices
        for i in set(event.state.plan.devices.tolist()) - {2}:
            correction = {n: c[n] - controls[i][n] for n in names}
            y, steps = trained_by(bench, x, i, event.server_round, rate, correction)
            new = {n: controls[i][n] - c[n] + (x[n] - y[n]) / (steps * rate) for n in names}
            next_c = {n: next_c[n] + (new[n] - controls[i][n]) / 6 for n in names}
            controls[i], ys = new, [*ys, y]
        x, c = {n: np.mean([y[n] for y in ys], 0) for n in x}, next_c
        assert_close(event.arrays, x)
    assert late


def test_the_example_equals_feddyn():
    bench = Bench(SMALL | {"client": "examples.own_client:FedDyn"})
    x, alpha = bench.start, 0.1
    h = {name: np.zeros_like(values) for name, values in x.items()}
    gradients = [h] * 6
    for event in play(bench, 4):
        ys = []
        for i in event.state.plan.devices.tolist():
            tilt = {n: -values for n, values in gradients[i].items()}
            ys.append(y := trained_by(bench, x, i, event.server_round, 0.05, tilt, alpha)[0])
            gradients[i] = {n: gradients[i][n] - alpha * (y[n] - x[n]) for n in x}
        h = {n: h[n] - alpha / 6 * sum(y[n] - x[n] for y in ys) for n in x}
        x = {n: np.mean([y[n] for y in ys], 0) - h[n] / alpha for n in x}
        assert_close(event.arrays, x)


def test_scaffold_needs_fewer_rounds_where_clients_drift(tmp_path):
    keys = SMALL | {"num-clients": 10, "cohort-size": 5, "shards-per-client": 1}
    keys |= {"samples-per-client": 40, "batch-size": 20, "local-epochs": 3, "target-accuracy": 0.8}

    def rounds(client, rate, most):
        own = {"client": client, "learning-rate": rate, "num-server-rounds": most}
        summary = recorded(tmp_path, keys | own).summary
        return summary["rounds"] if summary["time_to_target_s"] else math.inf

    fewest = rounds("scaffold", 0.2, 20)
    assert fewest < min(rounds("plain", rate, fewest) for rate in (0.05, 0.1, 0.2, 0.4, 0.8))


MIXED = SMALL | {"fleet": "synthetic", "num-clients": 8, "partition": "dirichlet"}
MIXED |= {"samples-per-client": 0, "batch-size": 64}
STRATEGIES = [
    {"strategy": "twin", "predictor.rule": True, "local-epochs": 2},
    {"strategy": "federated-dropout", "participants.cannot-shrink": 0.5},
    {"strategy": "fedrolex", "start-width": 0.5},
    {"strategy": "over-selection", "participants.free-riding": 0.25},
    {"strategy": "fedbuff", "fedbuff.buffer": 2},
    {"strategy": "refl", "refl.target-ratio": 0.5},
    {"incentive.scheme": "ebflim", "participants.mislabelling": 0.25, "partition": "iid"},
]


@pytest.mark.parametrize("keys", STRATEGIES, ids=lambda keys: next(iter(keys.values())))
def test_the_servers_control_stays_the_sum_of_those_that_were_used(keys):
    bench, used = Bench(MIXED | keys), set()
    states, sizes = bench.strategy.client_states, bench.experiment.clients.partition.sizes
    for event in play(bench, 5):
        now = event.state.finished.keys() - event.state.screened_out
        used |= now
        assert states.states.keys() == used
        assert {d for d, number in states.used.items() if number == event.server_round} <= now
        total = sum(sizes[device] * own["control"] for device, own in states.states.items())
        np.testing.assert_allclose(states.own["total"], total, atol=1e-3)
    assert np.abs(total).max() > 1


@pytest.mark.slow
def test_only_adapters_and_the_head_have_controls(tmp_path):
    texts = np.random.default_rng(0).choice(WORDS, (120, 5))
    rows = [f"{' '.join(words)},{'yes' if 'good' in words else 'no'}" for words in texts]
    (table := tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    keys = {"model": save_tiny(tmp_path / "tiny"), "dataset": str(table), "partition": "iid"}
    bench = Bench(SMALL | keys | {"strategy": "federated-dropout", "start-width": 0.5})
    list(play(bench, 3))
    states, sizes = bench.strategy.client_states, bench.experiment.clients.partition.sizes
    total = sum(sizes[device] * own["control"] for device, own in states.states.items())
    model = bench.experiment.model
    assert len(total) == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert total.any()
    np.testing.assert_allclose(states.own["total"], total, atol=1e-3)


def test_a_padded_sub_model_is_corrected_as_a_shrunken_one_is():
    keys = SMALL | {"strategy": "federated-dropout", "federated-dropout.scaling": 0.0}
    *_, shrunken = play(Bench(keys), 3)
    *_, padded = play(Bench(keys | {"participants.cannot-shrink": 1.0}), 3)
    assert_close(padded.arrays, shrunken.arrays)


@pytest.mark.parametrize("strategy", ["fedavg", "federated-dropout"])
def test_the_bytes_charged_are_those_of_the_messages(strategy):
    bench = Bench(SMALL | {"strategy": strategy})
    list(play(bench, 1))
    orders, settled = bench.pushes[0][1], bench.channel.take_settlements()[0]
    content, mask = messages_of(orders, [2, 3, 4])[0].content, orders.models[0].mask
    sent = sum(map(value_bytes, content.array_records.values()))
    assert sent == 2 * value_bytes(content["arrays"]) == settled.bytes_up
    assert settled.bytes_down == sent + (len(mask.packed) if mask else 0)
    scoring = replace(orders, trains=False, parcels=())
    work = bench.channel.workload.work(scoring, np.ones(3), np.ones((3, 3), bool))
    assert work.download_bytes[0] == settled.bytes_down - sent / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"strategy": "fedbuff", "fedbuff.buffer": 2},
        {"strategy": "twin", "predictor.rule": True},
    ],
    ids=["fedbuff", "twin"],
)
def test_a_resumed_run_equals_an_unbroken_one(keys, tmp_path):
    keys = MIXED | keys | {"schedule": "cosine", "schedule-rounds": 6}
    whole = recorded(tmp_path, keys | {"num-server-rounds": 6})
    part = recorded(tmp_path, keys | {"num-server-rounds": 3})
    more = {"num-server-rounds": 6}
    resumed = dtfl.run(None, more, out=part.folder, resume=True, quiet=True, report=False)
    assert_same_model(whole, resumed)


@pytest.mark.parametrize(
    ("keys", "other"),
    [
        ({"strategy": "FedAvg"}, 'strategy = "FedAvg"'),
        ({"strategy": "hierfavg"}, 'strategy = "hierfavg"'),
        ({"api": "fit"}, 'api = "fit"'),
        ({"optimiser": "adamw"}, 'optimiser = "adamw"'),
        ({"momentum": 0.9}, "momentum = 0.9"),
    ],
    ids=str,
)
def test_a_pair_that_cannot_work_is_refused(keys, other):
    with pytest.raises(InputError, match=f'client = "scaffold" cannot go with {other}'):
        Bench(SMALL | keys)


class Unlisted(ClientAlgorithm):
    keeps = "control"


class Silent(ClientAlgorithm):
    sends = ("change",)


class Short(ClientAlgorithm):
    def correction(self, turn):
        return turn.start[:3]


class Overflowing(Scaffold):
    def finish(self, turn, trained, steps):
        return {"change": super().finish(turn, trained, steps)["change"] * np.inf}


@pytest.fixture
def own_client(monkeypatch):
    def named(kind):
        monkeypatch.setattr("plain_training.Own", kind, raising=False)
        return SMALL | {"client": "plain_training:Own"}

    return named


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (dict, "not a ClientAlgorithm"),
        (Unlisted, "keeps is a tuple of names"),
        (Silent, r"it sends \['change'\], but finish made \[\]"),
        (Short, r"the correction has the shape \(3,\)"),
    ],
)
def test_a_faulty_algorithm_is_explained(own_client, kind, message):
    with pytest.raises(InputError, match=f"client: .*{message}"):
        list(play(Bench(own_client(kind)), 1))


def test_unsound_records_reject_the_whole_update(own_client):
    (event,) = play(bench := Bench(own_client(Overflowing)), 1)
    assert ["its record change holds NaN" in why for why in event.state.rejected.values()] == [
        1
    ] * 3
    assert event.arrays is bench.start
    assert not bench.strategy.client_states.states


@pytest.mark.parametrize("strategy", [pytest.param("hierfavg", marks=pytest.mark.slow), "FedAvg"])
def test_a_schedule_counts_the_runs_own_rounds(strategy):
    """Round 1 has the whole rate in all of its edge rounds, and round 2 has next to none."""
    keys = SMALL | {"client": "plain", "strategy": strategy}
    falling = {"schedule": "cosine", "schedule-rounds": 2, "schedule-floor": 1e-9}
    (constant,), (first, second) = play(Bench(keys), 1), play(Bench(keys | falling), 2)
    assert_close(first.arrays, constant.arrays)
    assert_close(second.arrays, constant.arrays)


def test_a_schedule_scales_the_rate_that_a_strategy_sends():
    halved = {"schedule": "cosine", "schedule-rounds": 2, "schedule-floor": 0.5}
    found = []
    for keys, rate in ((halved, 0.4), ({}, 0.2)):
        bench = Bench(SMALL | {"client": "plain"} | keys)
        told = {"server_round": 2, "learning_rate": rate}
        orders = Orders.of(np.arange(1), SubModel(bench.start), 1, **told)
        found.append(next(bench.experiment.clients.train(orders)).block.first)
    assert_close(*found)
