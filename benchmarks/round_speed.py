"""Times a FedAvg round on the batched engine against a peer simulator, in alternating runs.

The peer is a command whose last line is JSON with `round_s` and `accuracy`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import dtfl_flower as dtfl

WARM_UP_ROUNDS = 2
WORKLOADS = {  # Model, devices, examples on each, devices in a round, rounds.
    "mlp": ("mlp", 50, 512, 50, 12),
    "lenet": ("lenet", 50, 512, 50, 6),
    "crowd": ("mlp", 1000, 60, 200, 8),
}
KEYS = ("model", "num-clients", "samples-per-client", "cohort-size", "num-server-rounds")


def time_ours(workload: str, data_dir: Path) -> tuple[float, float]:
    values = dict(zip(KEYS, WORKLOADS[workload], strict=True)) | {
        "strategy": "fedavg",
        "fleet": "ideal",
        "device": "cpu",
        "dataset": "fashion-mnist",
        "data-dir": data_dir,
        "evaluate-every": 1000,
    }
    with tempfile.TemporaryDirectory() as out:
        options = [f"--set={key}={value}" for key, value in values.items()]
        command = [sys.executable, "-m", "dtfl_flower.cli", "run", "--out", out, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        run = dtfl.Run(Path(out))
        timed_s = run.rounds.wall_s.diff()[WARM_UP_ROUNDS:-1]  # The last round also evaluates.
        return float(timed_s.median()), run.summary["final_accuracy"]


def time_peer(command: str) -> tuple[float, float]:
    printed = subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout
    result = json.loads(printed.splitlines()[-1])
    return result["round_s"], result["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data_dir", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--peer", required=True, help="a shell command that runs the same work")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    ratios = []
    for _ in range(arguments.repeats):
        ours_s, our_accuracy = time_ours(arguments.workload, arguments.data_dir)
        peer_s, peer_accuracy = time_peer(arguments.peer)
        ratios.append(peer_s / ours_s)
        print(
            f"ours {ours_s:.3f} s ({our_accuracy:.1%})  peer {peer_s:.3f} s ({peer_accuracy:.1%})"
            f"  ratio {ratios[-1]:.2f}"
        )
    print(f"Median ratio: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
