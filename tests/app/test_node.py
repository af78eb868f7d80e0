import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict

import dtfl_flower as dtfl
from dtfl_flower.client_app import app
from dtfl_flower.learning.settings import TaskSettings
from dtfl_flower.node.own_data import load_own_data
from strategies.flower_internals import allow_messages_outside_a_run
from strategies.wire import to_record
from twins.probes import wireless_readings

TASK = {"input-shape": "4,4", "classes": "dog, cat, eel"}


@pytest.fixture
def data(tmp_path):
    x = np.full((40, 4, 4), 51, np.uint8)
    np.savez(tmp_path / "own.npz", x=x, y=np.array(["cat", "eel"] * 20))
    return str(tmp_path / "own.npz")


def answer(kind, node_config, run_config=TASK, **instruction):
    allow_messages_outside_a_run()
    model = dtfl.Experiment(dtfl.load_config(TASK)).model
    arrays = to_record({name: tensor.numpy() for name, tensor in model.state_dict().items()})
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(instruction)})
    return app(
        Message(content, 2, kind), Context(1, 2, node_config, RecordDict(), run_config)
    ).content


def test_labels_follow_the_runs_order_and_a_tenth_is_held_out(data):
    own = load_own_data(data, TaskSettings(**TASK))
    assert (own.x_train.shape, own.x_test.shape) == ((36, 1, 4, 4), (4, 1, 4, 4))
    assert np.bincount(np.append(own.y_train, own.y_test)).tolist() == [0, 20, 20]
    assert (own.x_train == np.float32(0.2)).all()
    assert answer("evaluate", {"data": data}, held_out=True)["metrics"]["num-examples"] == 4


@pytest.mark.parametrize(
    ("node_config", "run_config", "message"),
    [
        ({}, TASK | {"classes": "dog,cat"}, "label of example 1 is not one of `classes`"),
        ({}, TASK | {"input-shape": "2,4,4"}, r"shape \(36, 4, 4\), but .* \(2, 4, 4\)"),
        ({}, {}, "must set input-shape and classes"),
        ({"data": "missing.npz"}, TASK, "missing.npz"),
        ({"battery": 55}, TASK, "battery = 55, outside 0 to 1"),
        ({"distance_m": 5}, TASK, "did you mean 'distance-m'"),
    ],
)
def test_a_wrong_setup_is_named(data, node_config, run_config, message):
    with pytest.raises(dtfl.InputError, match=message):
        answer("train", {"data": data} | node_config, run_config)


def test_a_node_stops_when_its_upload_would_no_longer_fit(data):
    def steps(upload_s):
        budget = {"local-steps": 5, "time-budget-s": 1000.0, "upload-s": upload_s}
        return answer("train", {"data": data}, **budget)["report"]["local-steps"]

    assert (steps(1.0), steps(900.0)) == (5, 1)


def test_wireless_quality_is_read_where_the_driver_gives_it():
    header = "Inter-| sta-|   Quality\n face | tus | link level noise\n"
    assert wireless_readings(header) == {}
    assert wireless_readings(header + " wlan0: 0000   54.  -56.  -256   0\n") == {"signal_dbm": -56}
    assert wireless_readings(header + " wlan0: 0000   54.  -56.  -90.   0\n")["snr_db"] == 34


def test_training_needs_only_the_slim_install(data):
    code = f"""
import sys
for name in "ray scipy pandas matplotlib sklearn datasets torchvision torch_pruning".split():
    sys.modules[name] = None
from flwr.app import ArrayRecord, Context, Message, RecordDict
from dtfl_flower.client_app import app
from dtfl_flower.learning.models import build_model
from strategies.flower_internals import allow_messages_outside_a_run
allow_messages_outside_a_run()
content = RecordDict({{"arrays": ArrayRecord(build_model("mlp", (1, 4, 4), 3, 0).state_dict())}})
reply = app(Message(content, 2, "train"), Context(1, 2, {{"data": {data!r}}}, RecordDict(), {TASK}))
assert reply.content["metrics"]["num-examples"] == 36
assert "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
