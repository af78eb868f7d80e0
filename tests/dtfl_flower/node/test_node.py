import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import numpy as np
import pandas as pd
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from paths import ROOT
from PIL import Image

import dtfl_flower as dtfl
from dtfl_flower.client_app import app
from dtfl_flower.config.learning import TaskSettings
from dtfl_flower.node.own_data import load_own_data
from strategies.protocol.flower_internals import allow_messages_outside_a_run
from strategies.protocol.wire import to_record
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


def outside_the_slim_install():
    """Return the installed packages that the nodes' requirements do not bring, at any depth."""
    lines = (ROOT / "deploy/node-requirements.txt").read_text().splitlines()
    wanted, brought = [Requirement(line) for line in lines if not line.startswith("#")], set()
    while wanted:
        each = wanted.pop()
        for extra in ("", *each.extras):
            if (key := (canonicalize_name(each.name), extra)) not in brought:
                brought.add(key)
                needs = map(Requirement, requires(each.name) or ())
                wanted += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    names = {name for name, _ in brought} | {"dtfl-flower"}
    owners = packages_distributions().items()
    return [package for package, own in owners if names.isdisjoint(map(canonicalize_name, own))]


@pytest.mark.slow
def test_the_slim_install_reads_each_kind_of_data_and_trains(data, tmp_path):
    table = pd.DataFrame({"size": np.arange(40) / 3, "kind": "a", "label": ["cat", "eel"] * 20})
    table.to_csv(tmp_path / "own.csv")
    table.to_parquet(tmp_path / "own.parquet")
    for n, label in enumerate(table.label):
        (tmp_path / "own" / label).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), n).save(tmp_path / "own" / label / f"{n}.png")
    absent = outside_the_slim_install()
    assert {"ray", "scipy", "matplotlib", "sklearn", "datasets", "torchvision"} <= set(absent)
    code = f"""
import sys
sys.modules.update({{name: None for name in {absent} if name not in sys.modules}})
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from dtfl_flower.client_app import app
from dtfl_flower.data.agreement import agree
from dtfl_flower.data.census import Census
from dtfl_flower.config.learning import TaskSettings
from dtfl_flower.node.holding import DATA
from strategies.protocol.flower_internals import allow_messages_outside_a_run
allow_messages_outside_a_run()

def answer(path, kind, said, **records):
    message = Message(RecordDict({{DATA: ConfigRecord(said), **records}}), 2, kind)
    return app(message, Context(1, 2, {{"data": path}}, RecordDict(), {{}})).content

asked = {{"stamp": "", "census": True}}
censuses = {{path: answer(path, "query", asked)[DATA]["census"] for path in sys.argv[1:]}}
assert "torch" not in sys.modules
from dtfl_flower.tasks.models.built_in import build_model
for path, census in censuses.items():
    schema = agree({{"": Census.model_validate_json(census)}}, TaskSettings(), "mlp", "")
    arrays = ArrayRecord(build_model("mlp", schema.input_shape, 2, 0).state_dict())
    reply = answer(path, "train", {{"schema": schema.model_dump_json()}}, arrays=arrays)
    assert reply["metrics"]["num-examples"] == 36
assert "sympy" not in sys.modules
"""
    paths = [data, *(tmp_path / name for name in ("own.csv", "own.parquet", "own"))]
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
