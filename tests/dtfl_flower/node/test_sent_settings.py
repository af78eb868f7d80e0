"""What a user's Flower strategy sends is followed or refused."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from bench import Bench, flat
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp.strategy import FedAvg

import dtfl_flower as dtfl
from dtfl_flower.client_app import app
from dtfl_flower.tasks.models.built_in import build_model
from strategies.protocol.flower_internals import allow_messages_outside_a_run

SMALL = {"num-clients": 3, "samples-per-client": 40, "strategy": "own:Sending"}
SAME = [
    ({"lr": 0.3}, {"learning-rate": 0.3}),
    ({"learning_rate": 1}, {"learning-rate": 1.0}),
    ({"momentum": 0.9, "weight-decay": 0.1}, {"momentum": 0.9, "weight-decay": 0.1}),
    ({"local-epochs": 3, "batch-size": 7}, {"local-epochs": 3, "batch-size": 7}),
]


@pytest.fixture
def sending(monkeypatch):
    def install(scalars, records=None):
        class Sending(FedAvg):
            def configure_train(self, server_round, arrays, config, grid):
                config.update(scalars)
                messages = list(super().configure_train(server_round, arrays, config, grid))
                for message in messages:
                    message.content.update(records or {})
                return messages

        monkeypatch.setitem(sys.modules, "own", SimpleNamespace(Sending=Sending))

    return install


@pytest.mark.parametrize(("sent", "keys"), SAME)
def test_a_sent_setting_trains_and_costs_as_the_runs_own_key_does(sending, sent, keys):
    sending(sent)
    (found,) = Bench(SMALL).run(1)
    sending({})
    (expected,), (usual,) = Bench(SMALL | keys).run(1), Bench(SMALL).run(1)
    np.testing.assert_array_equal(flat(found.arrays), flat(expected.arrays))
    assert not np.allclose(flat(found.arrays), flat(usual.arrays))
    assert found.clock_s == expected.clock_s


@pytest.mark.parametrize(
    ("sent", "records", "message"),
    [
        ({"clipping_norm": 1.0}, {}, "'clipping_norm', which this client cannot follow"),
        ({}, {"control": ArrayRecord([np.ones(2)])}, "the record 'control'"),
        ({"lr": -1.0}, {}, "lr = -1.0"),
        ({"lr": "0.1"}, {}, "lr = '0.1'"),
        ({"batch-size": 0}, {}, "batch-size = 0"),
        ({"local-steps": 2.5}, {}, "local-steps = 2.5"),
        ({"lr": 0.1, "learning-rate": 0.2}, {}, "both 'lr' and 'learning-rate'"),
        ({"epochs": 2, "local-steps": 2}, {}, "both 'epochs' and 'local-steps'"),
    ],
)
def test_anything_else_is_refused_before_it_is_sent(sending, sent, records, message):
    sending(sent, records)
    bench = Bench(SMALL)
    with pytest.raises(dtfl.InputError, match=f"^strategy: .*{message}"):
        bench.run(1)
    assert not bench.sent


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eta_l=0.5", "learning-rate in place of eta_l"),
        ("arrayrecord_key='weights'", "the record 'weights'"),
        ("weighted_by_key='rows'", "rows"),
    ],
)
def test_arguments_that_the_client_would_not_follow_are_refused(arguments, message):
    with pytest.raises(dtfl.InputError, match=message):
        Bench(SMALL | {"strategy": "FedAdam", "flower.arguments": arguments}).run(1)


@pytest.mark.parametrize("face", ["train", "fit"])
def test_a_node_follows_or_refuses_too(face):
    start = build_model("mlp", (1, 8, 8), 10, seed=0).state_dict()

    def reply(sent, keys):
        context = Context(1, 2, {"partition-id": 0, "num-partitions": 30}, RecordDict(), keys)
        if face == "fit":
            arrays = dtfl.TwinClient(context).fit([t.numpy() for t in start.values()], sent)[0]
            return flat(ArrayRecord(arrays))
        allow_messages_outside_a_run()
        content = RecordDict({"arrays": ArrayRecord(start), "config": ConfigRecord(sent)})
        return flat(app(Message(content, 2, "train"), context).content["arrays"])

    for sent, keys in SAME:
        np.testing.assert_array_equal(reply(sent, {}), reply({}, keys))
    with pytest.raises(dtfl.InputError, match="'temperature'"):
        reply({"temperature": 2.0}, {})
