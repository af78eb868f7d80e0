import shutil
from collections import Counter

import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from frozen_models import HEAD_BYTES, body
from nodes import InProcessNodes

import dtfl_flower as dtfl
from dtfl_flower.client_app import app
from dtfl_flower.node import keeping
from dtfl_flower.node.fetching import FROZEN, FROZEN_ARRAYS
from dtfl_flower.records.weights import WEIGHTS, read_weights
from dtfl_flower.tasks.models.state import arrays_of
from strategies.protocol.flower_internals import allow_messages_outside_a_run
from strategies.protocol.wire import from_record, to_record


class Nodes(InProcessNodes):
    """Each has a cache folder of its own, and starts a new process for every message."""

    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        self.patch, self.copies, self.sizes = monkeypatch, Counter(), set()
        for number in range(2):
            self.add(f"n{number}", **{"partition-id": number, "num-partitions": 2})

    def _answer(self, name, message, context):
        keeping._built.cache_clear()
        keeping._partitioned_clients.cache_clear()
        self.copies.update([name] * (FROZEN_ARRAYS in message.content))
        with self.patch.context() as own:
            own.setattr("dtfl_flower.node.frozen_cache.cache_dir", lambda: self.folder / name)
            reply = super()._answer(name, message, context)
        for each in filter(Message.has_content, (message, reply)):
            for record in each.content.array_records.values():
                self.sizes.add(sum(values.nbytes for values in from_record(record).values()))
        return reply


class SimulatedNodes(Nodes):
    def send_and_receive(self, messages, *, timeout=None):
        return [self.replies.pop(key)[1] for key in self.push_messages(messages)]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (Nodes, {}),
        (Nodes, {"api": "fit", "strategy": "federated-dropout"}),
        (Nodes, {"strategy": "FedAdam"}),
        (SimulatedNodes, {"fleet": "ideal", "strategy": "power-of-choice"}),
    ],
)
@pytest.mark.parametrize(("model", "copies"), [("body", 0), ("never_alike", 1)])
def test_nodes_learn_what_one_process_does(tmp_path, monkeypatch, kind, keys, model, copies):
    keys = {"strategy": "fedavg", "model": f"frozen_models:{model}"} | keys
    done = (nodes := kind(tmp_path, monkeypatch)).run(2, **keys)
    assert done.rounds.completed.tolist() == [2, 2]
    assert nodes.copies == Counter(n0=copies, n1=copies)
    assert max(nodes.sizes) <= HEAD_BYTES

    def with_the_servers_body():
        start = body()
        start[1].load_state_dict(trained[1].state_dict())
        return start

    trained = done.model()
    monkeypatch.setattr("frozen_models.known", with_the_servers_body, raising=False)
    keys["model"] = "frozen_models:known"
    keys |= {"api": "train", "fleet": "ideal", "num-clients": 2, "num-server-rounds": 2}
    alone = dtfl.run(keys, out=tmp_path / "alone", quiet=True, report=False)
    found, expected = (read_weights(each.folder / WEIGHTS) for each in (done, alone))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_node_that_loses_its_copy_fails_aloud_and_gets_another(tmp_path, monkeypatch):
    nodes = Nodes(tmp_path, monkeypatch)
    nodes.script[2] = lambda: shutil.rmtree(tmp_path / "n1")
    done = nodes.run(7, model="frozen_models:never_alike")
    assert "frozen weights are not the server's" in done.rounds.note[1]
    assert (done.rounds.completed.iloc[-1], nodes.copies) == (2, {"n0": 1, "n1": 2})


def test_a_node_that_cannot_keep_them_is_left_out_and_named(tmp_path, monkeypatch, caplog):
    (tmp_path / "n1").write_text("A file is in the way.")
    nodes = Nodes(tmp_path, monkeypatch)
    done = nodes.run(20, model="frozen_models:never_alike", **{"nodes.wait-s": 30.0})
    assert set(done.clients.device) == {"n0"}
    assert "n1 cannot take part: this node cannot keep the model's frozen weights" in caplog.text
    assert nodes.copies["n1"] == 3


def test_a_server_that_gives_no_checksum_must_send_the_whole_model():
    def train(names):
        content = RecordDict({"arrays": to_record(arrays_of(body(), names))})
        content["config"], node = ConfigRecord(), {"partition-id": 0, "num-partitions": 9}
        context = Context(1, 2, node, RecordDict(), {"model": "frozen_models:body"})
        return app(Message(content, 2, "train"), context).content

    allow_messages_outside_a_run()
    assert list((reply := train(None))["arrays"]) == list(body().state_dict())
    assert FROZEN not in reply
    with pytest.raises(ValueError, match="do not fit the model"):
        train(["2.weight", "2.bias"])
