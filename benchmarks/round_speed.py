"""Times a FedAvg round of `dtfl run` and of peer simulators, which take turns on the same work.

PEERS is the folder of their drivers, whose last line is JSON with `round_s` and `accuracy`.
ENVIRONMENTS holds a virtual environment for each peer, under its name.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import CLASSES, SHAPE
from sensor_net import WINDOW_SHAPE
from timing import Figures, compared, figures_of, in_turns, show, timed_run

import dtfl_flower as dtfl
from dtfl_flower.launch.superlink import PrivateFlower
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.description import describe_model

WORKLOADS = {
    "mlp": ("mlp", 50, 512, 50, 12),
    "lenet": ("lenet", 50, 512, 50, 6),
    "crowd": ("mlp", 1000, 60, 200, 8),
}
KEYS = ("model", "num-clients", "samples-per-client", "cohort-size", "num-server-rounds")
CORES = len(os.sched_getaffinity(0))
PEERS = {
    "pfl": f"OMP_NUM_THREADS=1 torchrun --nproc-per-node {CORES} --master-addr 127.0.0.1 "
    "pfl_peer.py",
    "fedjax": "python fedjax_peer.py",
    "loop": f"OMP_NUM_THREADS={CORES} python loop_peer.py",
    "flower": "python -m flower_peer.run",
}
FASTER_FOR = {("fedjax", "lenet"): f"XLA_FLAGS=--xla_force_host_platform_device_count={CORES}"}
TWIN_NODES = 200


def values_of(workload: str, data_dir: Path) -> dict[str, Any]:
    return dict(zip(KEYS, WORKLOADS[workload], strict=True)) | {
        "strategy": "fedavg",
        "fleet": "ideal",
        "device": "cpu",
        "dataset": "fashion-mnist",
        "data-dir": str(data_dir),
        "standardise": False,
        "evaluate-every": 1000,
    }


def time_peer(peer: str, workload: str, arguments: argparse.Namespace) -> Figures:
    words = f"{FASTER_FOR.get((peer, workload), '')} {PEERS[peer]}".split()
    with PrivateFlower() as flower:
        programs = arguments.environments.resolve() / peer / "bin"
        printed = subprocess.run(
            ["env", *words, workload, arguments.data_dir],
            cwd=arguments.peers,
            env=flower.environment | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
            check=True,
            capture_output=True,
            text=True,
        ).stdout
    result = json.loads(printed.splitlines()[-1])
    return {key: result[key] for key in ("round_s", "accuracy")}


def time_on_flower(values: dict[str, Any]) -> Figures:
    with PrivateFlower() as flower, tempfile.TemporaryDirectory() as out:
        own = {"engine": "flower", "out-dir": out}
        flower.run(Path(__file__).parents[1], values | own, values["num-clients"])
        (folder,) = (summary.parent for summary in Path(out).rglob("summary.json"))
        return figures_of(dtfl.Run(folder))


def peak_gflops() -> float:
    """The fastest that PyTorch multiplies here, through either of its libraries."""
    size, times_s = 2048, []
    matrix = torch.randn(size, size)
    image, kernel = matrix.view(1, 32, -1, size).permute(0, 3, 1, 2), matrix[..., None, None]
    for multiply in (partial(torch.mm, matrix, matrix), partial(torch.conv2d, image, kernel)) * 8:
        start_s = time.perf_counter()
        multiply()
        times_s.append(time.perf_counter() - start_s)
    return 2 * size**3 / min(times_s) / 1e9


def gflop_of(workload: str) -> float:
    """Count a forward pass and two backward ones, but none to the first layer's input."""
    model, _, examples, cohort, _ = WORKLOADS[workload]
    layout = describe_model(build_model(model, SHAPE, CLASSES, 0), SHAPE, prunable=False)
    layers = [tensor.uses * torch.Size(tensor.shape).numel() for tensor in layout.tensors.values()]
    return 2 * (3 * sum(layers) - layers[0]) * examples * cohort / 1e9


def against_peers(workload: str, arguments: argparse.Namespace) -> None:
    values = values_of(workload, arguments.data_dir)
    entrants = {"ours": partial(timed_run, values | {"model": f"models:{values['model']}"})}
    if arguments.against:
        entrants["other version"] = partial(entrants["ours"], checkout=arguments.against.resolve())
    entrants |= {peer: partial(time_peer, peer, workload, arguments) for peer in arguments.only}
    if workload == "mlp" and "flower" in entrants:
        entrants["ours on flower"] = partial(time_on_flower, values)
    table = compared(in_turns(entrants, arguments.repeats), "round_s", "ours")
    table["gflops"] = gflop_of(workload) / table.round_s
    table["of_peak"] = table.gflops / peak_gflops()
    show(workload, table.drop(columns=["total_s", "rounds_s", "peak_gb"]))


def sensor_windows(arguments: argparse.Namespace) -> None:
    """The peers' drivers have no such workload, so this is for `--against` alone."""
    with tempfile.TemporaryDirectory() as folder:
        rng, path = np.random.default_rng(0), Path(folder, "windows.npz")
        x = rng.standard_normal((16_000, *WINDOW_SHAPE), np.float32)
        np.savez(path, x=x, y=rng.integers(CLASSES, size=len(x)))
        values = {"dataset": str(path), "model": "sensor_net:sensor", "strategy": "fedavg"}
        values |= dict(zip(KEYS[1:], (20, 512, 20, 6), strict=True))
        ours = partial(timed_run, values | {"fleet": "ideal", "evaluate-every": 1000})
        other = partial(ours, checkout=arguments.against.resolve())
        turns = in_turns({"ours": ours, "other version": other}, arguments.repeats)
    show("sensor", compared(turns, "round_s", "ours"))


def twin_on_flower(arguments: argparse.Namespace) -> None:
    """`twin` is held to the whole model, so that it sends as much as `fedavg` does."""
    values = values_of("mlp", arguments.data_dir) | {"num-clients": TWIN_NODES}
    values |= {"samples-per-client": 300}
    twin = {"strategy": "twin", "pruning.min-width": 1.0, "twin.steps": False}
    twin |= {"compression.up-bits": 32, "compression.down-bits": 32}
    entrants = {"fedavg": values, "twin": values | twin}
    turns = in_turns(
        {name: partial(time_on_flower, own) for name, own in entrants.items()}, arguments.repeats
    )
    show(f"flwr run with {TWIN_NODES} nodes", compared(turns, "round_s", "fedavg"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("environments", type=Path)
    parser.add_argument("data_dir", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parts = [*WORKLOADS, "sensor", "twin"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--against", type=Path, help="a checkout of another version, to time too")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arguments.data_dir = arguments.data_dir.resolve()
    for part in arguments.parts:
        if part == "twin":
            twin_on_flower(arguments)
        elif part == "sensor":
            if arguments.against:
                sensor_windows(arguments)
        else:
            against_peers(part, arguments)


if __name__ == "__main__":
    main()
