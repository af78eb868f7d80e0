"""Each test fails if Flower changes a name that `flower_internals` relies on."""

import inspect

import numpy as np
import pytest
from flwr.app import (
    ConfigRecord,
    Message,
    MessageType,
    RecordDict,
)
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, Context, FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.client_proxy import ClientProxy
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.inmemory_grid import InMemoryGrid

from strategies.faces.grid import ChannelGrid
from strategies.protocol import flower_internals as internals


def test_messages_need_an_identity_and_get_one(monkeypatch):
    for name in ("_run_id", "_task_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, None)
    with pytest.raises(RuntimeError):
        Message(RecordDict(), 2, MessageType.TRAIN)
    internals.allow_messages_outside_a_run()
    assert Message(RecordDict(), 2, MessageType.TRAIN).metadata.run_id == 1


def test_a_real_runs_identity_is_left_alone(monkeypatch):
    internals.allow_messages_outside_a_run()
    monkeypatch.setattr(TaskIdentity, "_run_id", 77)
    internals.allow_messages_outside_a_run()
    assert Message(RecordDict(), 2, MessageType.TRAIN).metadata.run_id == 77


def test_a_reply_points_to_the_id_that_was_set():
    internals.allow_messages_outside_a_run()
    message = Message(RecordDict(), 2, MessageType.TRAIN)
    internals.set_message_id(message, "seven")
    assert Message(RecordDict(), reply_to=message).metadata.reply_to_message_id == "seven"


def test_a_blank_run_has_an_id_and_no_config():
    run = internals.blank_run()
    assert (run.run_id, run.override_config) == (1, {})


def test_flowers_simulation_grid_is_recognised():
    assert internals.is_simulation(InMemoryGrid.__new__(InMemoryGrid))
    assert not internals.is_simulation(ChannelGrid(None, None))


def test_a_node_proxy_is_named_after_its_node():
    proxy = internals.node_proxy(5, ChannelGrid(None, None))
    assert isinstance(proxy, ClientProxy)
    assert proxy.cid == "5"


def test_a_numpy_client_understands_our_fit_message_and_we_its_reply():
    class Doubler(NumPyClient):
        def fit(self, parameters, config):
            return [2 * parameters[0]], 3, {"heard": config["local-steps"]}

    internals.allow_messages_outside_a_run()
    content = internals.fit_ins_content(FitIns(ndarrays_to_parameters([np.ones(2)]), {}))
    assert internals.is_fit_instruction(content)
    internals.config_of(content)["local-steps"] = 4
    app = ClientApp(client_fn=lambda context: Doubler().to_client())
    reply = app(Message(content, 2, MessageType.TRAIN), Context(1, 2, {}, RecordDict(), {}))

    internals.report_of(reply.content)["added"] = 1
    result = internals.fit_res_of(reply.content)
    assert (result.status.code, result.num_examples) == (Code.OK, 3)
    assert result.metrics == {"heard": 4, "added": 1}
    assert parameters_to_ndarrays(result.parameters)[0].tolist() == [2, 2]


def test_a_message_api_record_is_not_taken_for_a_fit():
    content = RecordDict({"config": ConfigRecord()})
    assert not internals.is_fit_instruction(content)
    assert internals.fit_res_of(content).status.code != Code.OK
    assert internals.report_of(content) is content["report"]


def test_the_simulation_still_sleeps_for_its_pull_interval():
    assert "time.sleep(self.pull_interval)" in inspect.getsource(InMemoryGrid.send_and_receive)
    grid = InMemoryGrid.__new__(InMemoryGrid)
    internals.pull_briskly(grid)
    assert 0 < grid.pull_interval < 0.1
