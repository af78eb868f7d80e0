"""A user's own app, with `TwinMod` and `TwinFedAvg`."""

import importlib
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from bench import flat
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, fixedclipping_mod
from paths import ROOT
from torch import nn

import dtfl_flower as dtfl
from dtfl_flower.launch.superlink import PrivateFlower
from dtfl_flower.tasks.models.calling import study
from dtfl_flower.tasks.models.shrinking import shrink
from strategies.channels import live
from strategies.faces.grid import LocalGrid
from strategies.protocol.contract import Instruction
from strategies.protocol.flower_internals import allow_messages_outside_a_run
from strategies.protocol.wire import from_record, to_record
from strategies.submodels.padding import Outline
from twins import probes

EXAMPLE = ROOT / "examples/own_app"
MLP = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    allow_messages_outside_a_run()
    monkeypatch.setattr(live, "PULL_INTERVAL_S", 0.005)
    monkeypatch.setattr(live, "RETRY_S", 0.0)
    monkeypatch.setattr(probes, "CPU_SAMPLE_S", 1e-6)
    torch.manual_seed(0)


class Nodes(LocalGrid):
    """Runs a ClientApp in this process, and turns its exceptions into errors as Flower does."""

    def __init__(self, app, count=2):
        super().__init__()
        self.app, self.replies, self.sizes = app, {}, []
        self.contexts = {
            node: Context(1, node, {"partition-id": n, "num-partitions": count}, RecordDict(), {})
            for n, node in enumerate(range(2, count + 2))
        }

    def get_node_ids(self):
        return list(self.contexts)

    def answer(self, messages, timeout_s):
        return [self.replies.pop(id(message)) for message in messages]

    def push_messages(self, messages):
        ids = super().push_messages(messages)
        for message in messages:
            sent = message.content.get("arrays")
            try:
                reply = self.app(message, self.contexts[message.metadata.dst_node_id])
            except Exception as error:
                reply = Message(Error(0, repr(error)), reply_to=message)
            if reply.has_content() and "arrays" in reply.content:
                self.sizes.append((flat(sent).size, flat(reply.content["arrays"]).size))
            self.replies[id(message)] = reply
        return ids


class HalfWidth(dtfl.Planner):
    def plan(self, server_round, fleet):
        devices = fleet.available()
        return dtfl.RoundPlan(devices, 600.0, np.full(len(devices), 0.5))


class Everyone(dtfl.Planner):
    def plan(self, server_round, fleet):
        return dtfl.RoundPlan(fleet.available(), 600.0)


def run(app, model=MLP, shape=(4,), rounds=1, config=None, planner=HalfWidth, **settings):
    grid, strategy = Nodes(app), dtfl.TwinFedAvg(dtfl.describe_model(model, shape), **settings)
    strategy.planner = planner() if planner else strategy.planner
    result = strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        rounds,
        train_config=ConfigRecord(config or {}),
        evaluate_config=ConfigRecord({"offset": 10}),
    )
    return result, grid, strategy


def reply_to(message, arrays=None, **metrics):
    content = RecordDict({"metrics": MetricRecord({"num-examples": 10} | metrics)})
    content.update({} if arrays is None else {"arrays": arrays})
    return Message(content, reply_to=message)


def add_one(message, context):
    arrays = from_record(message.content["arrays"])
    return reply_to(message, to_record({name: values + 1 for name, values in arrays.items()}))


def app_of(train=add_one, mods=None, train_mods=None):
    app = ClientApp(mods=[dtfl.TwinMod()] if mods is None else mods)
    app.train(mods=train_mods)(train)
    return app


def invite(app, layout, arrays, node_config=None, **instruction):
    config = Instruction(outline=Outline.of(layout).to_text(), **instruction).to_scalars()
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(config)})
    return app(Message(content, 2, "train"), Context(1, 2, node_config or {}, RecordDict(), {}))


def test_the_example_learns_when_every_node_gets_half_the_width(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    app, task = (importlib.import_module(f"own_app.{name}") for name in ("client_app", "task"))
    model = task.Net()
    result, grid, _ = run(app.app, model, task.INPUT_SHAPE, 4, {"lr": 0.005})
    # The hard-coded 400 keeps the second convolution's 16 channels.
    half = 3 * 26 + 16 * 76 + 60 * 401 + 42 * 61 + 10 * 43
    assert grid.sizes == [(half, half)] * 8
    model.load_state_dict(result.arrays.to_torch_state_dict())
    central = task.accuracy(model, task.digits(held_out=True))
    assert central > 0.75
    assert result.evaluate_metrics_clientapp[4]["eval_acc"] == pytest.approx(central)


def descend(model, x, y, steps):
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        optimiser.step()
    return loss.item()


@pytest.mark.parametrize(("scaling", "steps"), [(0.0, 5), (0.5, 1)])
def test_a_padded_model_trains_as_the_shrunken_one_does(scaling, steps):
    layers = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(24, 8)
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 3))
    x, y, layout = (
        torch.randn(12, 1, 4, 4),
        torch.arange(12) % 3,
        dtfl.describe_model(model, (1, 4, 4)),
    )
    mask = layout.mask(0.5, [np.arange(size)[::-1] for size in layout.group_sizes])
    study(model, x)
    small = shrink(model, mask, scaling)

    def train(message, context):
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        loss = descend(model, x, y, steps)
        return reply_to(message, ArrayRecord(model.state_dict()), train_loss=loss)

    sent = ArrayRecord(small.state_dict())
    reply = invite(
        app_of(train), layout, sent, mask=mask.packed, activation_scaling=scaling
    ).content
    assert reply["metrics"]["train_loss"] == pytest.approx(descend(small, x, y, steps), rel=1e-4)
    for name, parameter in model.named_parameters():
        dropped = parameter.detach().numpy().copy()
        dropped[mask.index(name)] = 0
        assert not dropped.any()
    for name, values in from_record(reply["arrays"]).items():
        # The gain is 2 ** scaling, and a weight that carries it moves slower by its square.
        slower = 4**scaling if name in ("4.weight", "6.weight") else 1
        start = sent[name].numpy()
        expected = start + (small.state_dict()[name].numpy() - start) / slower
        np.testing.assert_allclose(values, expected, atol=1e-3 * scaling + 1e-5, err_msg=name)


def test_twins_hear_of_the_mod_and_the_apps_metrics_are_averaged(session_cache):
    app = app_of(lambda m, context: reply_to(m, m.content["arrays"], own=2.5))

    @app.evaluate()
    def evaluate(message, context):
        n = context.node_config["partition-id"]
        metrics = {"score": message.content["config"]["offset"] + 4 * n, "list": [n, 1]}
        return reply_to(message, **metrics, odd=[1.0, np.nan][n], **{"num-examples": 1 + 2 * n})

    result, _, strategy = run(app, planner=None, cache_dir=session_cache)
    assert not any(strategy.twins[0].abilities.values())
    assert not np.isnan(strategy.twins[1].history["memory_load"][-1])
    assert dict(result.train_metrics_clientapp[1]) == {"own": 2.5}
    assert dict(result.evaluate_metrics_clientapp[1]) == {"score": 13, "list": [0.75, 1], "odd": 1}


def test_what_goes_wrong_is_said(caplog):
    run(app_of(lambda message, context: reply_to(message, ArrayRecord())))
    assert "the arrays have no 0.weight of shape (8, 4)" in caplog.text
    assert "No evaluate function registered" in caplog.text
    with pytest.raises(dtfl.InputError, match="rename 'mask'"):
        run(app_of(), config={"mask": 1})


def test_the_loop_sees_only_what_it_has_declared():
    def train(message, context):
        config = message.content["config"]
        stop, asked = dtfl.stopping_rule(config), config.get("local-steps", 99)
        steps = next((step for step in range(1, asked) if stop(step)), asked)
        return reply_to(message, message.content["arrays"], **{"local-steps": steps})

    def answer(train=train, node_config=None, **abilities):
        app, asked = app_of(train, [dtfl.TwinMod(**abilities)]), {"time_budget_s": 9, "upload_s": 8}
        report = invite(app, layout, ArrayRecord(), node_config, local_steps=5, **asked).content[
            "report"
        ]
        return report["local-steps"], report["can-limit-steps"], report["can-stop-early"]

    layout = dtfl.describe_model(MLP, (4,), prunable=False)
    assert answer() == (99, False, False)
    assert answer(can_limit_steps=True) == (5, True, False)
    assert answer(can_stop_early=True) == (1, False, True)
    assert answer(node_config={"can-stop-early": False}, can_stop_early=True) == (99, False, False)
    with pytest.raises(dtfl.InputError, match='put "local-steps" into the metrics'):
        answer(add_one, can_stop_early=True)


def change(result):
    return flat(result.arrays) - flat(ArrayRecord(MLP.state_dict()))


def test_pruning_after_training_uploads_the_largest_weights():
    result, _, _ = run(app_of(), pruning=dtfl.PruningSettings(mode="after-training"))
    largest = np.argsort(flat(ArrayRecord(MLP.state_dict())))[-15:]  # A quarter of 58.
    np.testing.assert_allclose(change(result), np.isin(np.arange(58), largest), atol=1e-6)


UNSCALED = {"pruning": dtfl.PruningSettings(scaling=0.0), "fraction_evaluate": 0}


@pytest.mark.parametrize("mod", [LocalDpMod(2.0, 0.0, 1.0, 1e-5), fixedclipping_mod])
def test_flowers_clipping_works_inside_the_mod(mod):
    result, _, _ = run(app_of(train_mods=[mod]), config={"clipping_norm": 2.0}, **UNSCALED)
    # All 58 weights rose by 1 and were clipped to norm 2; the sub-model holds 30 of them.
    expected = [0] * 28 + [2 / np.sqrt(58)] * 30
    np.testing.assert_allclose(np.sort(change(result)), expected, atol=1e-6)


def test_local_noise_reaches_the_server_undiminished():
    model = nn.Sequential(nn.Linear(4, 1000), nn.ReLU(), nn.Linear(1000, 2))
    noisy = app_of(train_mods=[LocalDpMod(1e-6, 0.1, 1.0, 1e-5)])
    result, _, _ = run(noisy, model, **UNSCALED)
    moved = flat(result.arrays) - flat(ArrayRecord(model.state_dict()))
    gaussian_mechanism = 0.1 * np.sqrt(2 * np.log(1.25 / 1e-5))
    assert moved[moved != 0].std() == pytest.approx(gaussian_mechanism / np.sqrt(2), rel=0.1)


@pytest.mark.parametrize("mods", [[], [LocalDpMod(2.0, 0.0, 1.0, 1e-5), dtfl.TwinMod()]])
def test_a_mod_that_is_missing_or_not_first_is_named(caplog, mods):
    strategy = dtfl.TwinFedAvg(
        dtfl.describe_model(MLP, (4,), prunable=False), nodes=dtfl.NodeSettings(wait_s=0.01)
    )
    channel = strategy.channel(Nodes(app_of(mods=mods), 1))
    while "cannot take part" not in caplog.text:
        assert not len(channel.available())
    assert "is TwinMod the first of its mods?" in caplog.text


def test_the_mod_answers_a_query_without_torch():
    code = """
import sys
sys.modules["torch"] = sys.modules["scipy"] = None
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from dtfl_flower import TwinMod, stopping_rule
from strategies.protocol.flower_internals import allow_messages_outside_a_run
allow_messages_outside_a_run()
app = ClientApp(mods=[TwinMod()])
app.train()(None)
query = Message(RecordDict({"dtfl-introduce": ConfigRecord()}), 2, "train")
report = app(query, Context(1, 2, {"battery": 0.5}, RecordDict(), {})).content["report"]
assert (report["battery"], report["can-shrink"]) == (0.5, False)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_example_runs_under_flower():
    # The nodes report this machine's load, which must not decide who trains.
    values = {"num-server-rounds": 3, "deadline-s": 300.0, "threshold": 0.0}
    with PrivateFlower() as flower:
        log = flower.stream(EXAMPLE, values, supernodes=2, cores=1)
        flower.require_success(log)
    for metric in ("eval_acc", "accuracy"):
        assert float(re.search(rf"3: {{'{metric}': '(.+?)'", log)[1]) > 0.8


def test_fedavgs_arguments_name_their_replacements():
    layout = dtfl.describe_model(MLP, (4,))
    with pytest.raises(dtfl.InputError, match=r"fraction_train.*cohort_size.*weighted_by_key"):
        dtfl.TwinFedAvg(layout, fraction_train=0.5, weighted_by_key="n")
    dtfl.TwinFedAvg(layout, server=dtfl.ServerSettings(), nodes=dtfl.NodeSettings())


def test_the_mod_decodes_for_the_app_and_encodes_its_change():
    model, seen = nn.Sequential(nn.Linear(4, 600), nn.ReLU(), nn.Linear(600, 2)), []

    def train(message, context):
        seen.append(flat(message.content["arrays"]))
        return add_one(message, context)

    bits = dtfl.CompressionSettings(up_bits=8, down_bits=1)
    keys = {"compression": bits, "fraction_evaluate": 0}
    keys["pruning"] = dtfl.PruningSettings(units="prefix", scaling=0.0)
    result, grid, strategy = run(app_of(train), model, **keys)
    start = from_record(ArrayRecord(model.state_dict()))
    (sub,) = strategy.policy.cut(1, start, np.arange(1), np.array([0.5]))
    assert (
        grid.sizes == [(sub.cost.download_bytes - len(sub.mask.packed), sub.cost.upload_bytes)] * 2
    )
    np.testing.assert_array_equal(seen[0][seen[0] != 0], flat(sub.received))
    # Each node's rotation is that of the simulated device with its number.
    trained = {name: np.stack([values + 1] * 2) for name, values in sub.received.items()}
    simulated, _ = sub.codec.as_decoded(trained, sub.received, sub.arrays, sub.weights, [0, 1])
    found = flat(sub.mask.slice(from_record(result.arrays)))
    np.testing.assert_allclose(found, flat({n: v.mean(0) for n, v in simulated.items()}), atol=1e-6)
    np.testing.assert_allclose(found, flat(sub.arrays) + 1, atol=0.05)


@pytest.mark.parametrize("bits", [{"up_bits": 2}, {"down_bits": 6}])
def test_a_mod_that_predates_compression_is_rejected(bits):
    def older(message, context, call_next):
        for key in ("up-bits", "down-bits", "coding-seed"):
            message.content.get("config", {}).pop(key, None)
        return dtfl.TwinMod()(message, context, call_next)

    model = nn.Linear(4, 300)
    app = app_of(lambda m, context: reply_to(m, ArrayRecord(model.state_dict())), mods=[older])
    keys = {"compression": dtfl.CompressionSettings(**bits), "fraction_evaluate": 0}
    _, _, strategy = run(app, model, planner=Everyone, **keys)
    assert not strategy.state.finished
    assert all("lacks the" in reason for reason in strategy.state.rejected.values())
    assert len(strategy.state.rejected) == 2
