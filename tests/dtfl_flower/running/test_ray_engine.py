"""A run on a local cluster of two nodes is the batched engine's run."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bench import flat
from safetensors.numpy import load_file

import dtfl_flower as dtfl

pytestmark = pytest.mark.slow

SMALL = {"num-clients": 12, "cohort-size": 8, "num-server-rounds": 4, "predictor.rule": True}
FRAGILE = """
import os, pathlib, torch

def model():
    layers = torch.nn.Linear(64, 16), torch.nn.ReLU(), torch.nn.Linear(16, 10)
    return Fragile(torch.nn.Flatten(), *layers)

def frozen():
    # An actor builds other frozen weights than the server does.
    built = model()
    built[1].requires_grad_(False).weight.mul_(-1 if "RAY_JOB_ID" in os.environ else 1)
    return torch.nn.Sequential(*built)

class Fragile(torch.nn.Sequential):
    def forward(self, x):
        lives = pathlib.Path(__file__).with_name("lives")
        if len(x) > 2 and "RAY_JOB_ID" in os.environ and (left := int(lives.read_text() or 0)):
            lives.write_text(str(left - 1))
            os._exit(1)
        return super().forward(x)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    import ray
    from ray.cluster_utils import Cluster

    (folder := tmp_path_factory.mktemp("cluster")).joinpath("fragile.py").write_text(FRAGILE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv(
            "PYTHONPATH", os.pathsep.join([str(folder), str(Path(dtfl.__file__).parents[1])])
        )
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        node = {"num_cpus": 1, "object_store_memory": 10**8}
        nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        nodes.add_node(**node)
        patch.setenv("RAY_ADDRESS", nodes.address)
        yield folder
        assert not ray.is_initialized()
        nodes.shutdown()
    sys.modules.pop("fragile", None)


def run_on(engine, folder, values):
    run = dtfl.run(SMALL | values, {"engine": engine}, out=folder, quiet=True, report=False)
    return run.clients, flat(load_file(folder / "model.safetensors"))


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"strategy": "heterofl"},
        {"strategy": "refl", "incentive.scheme": "ebflim"},
        {"strategy": "federated-dropout", "model": "fragile:frozen"},
        {"client": "scaffold"},
    ],
    ids=["twin", "heterofl", "refl, paid", "frozen", "scaffold"],
)
def test_it_equals_the_batched_engine(cluster, tmp_path, values):
    ours, batched = (run_on(engine, tmp_path / engine, values) for engine in ("ray", "batched"))
    pd.testing.assert_frame_equal(ours[0], batched[0], rtol=1e-5)
    np.testing.assert_allclose(ours[1], batched[1], atol=1e-5)


def test_the_work_of_a_killed_actor_is_done_again_with_the_same_result(cluster, tmp_path):
    values, weights = {"model": "fragile:model", "strategy": "fedavg"}, []
    for deaths in (0, 1):
        (cluster / "lives").write_text(str(deaths))
        weights.append(run_on("ray", tmp_path / str(deaths), values)[1])
        assert (cluster / "lives").read_text() == "0"
    np.testing.assert_array_equal(*weights)
    np.testing.assert_allclose(weights[1], run_on("batched", tmp_path / "b", values)[1], atol=1e-5)

    (cluster / "lives").write_text("99")
    with pytest.raises(dtfl.InputError, match="actors keep dying"):
        run_on("ray", tmp_path / "hopeless", values)
