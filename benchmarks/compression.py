"""What 2 bits up and 6 down cost in accuracy and wall time, and save in bytes.

FedAvg runs on the `ideal` fleet, where everyone finishes, so both runs of a pair have the same
devices and batches and differ only in the codec. Finished runs in `--out` are not run again.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from timing import Figures, compared, figures_of, in_turns, show

import dtfl_flower as dtfl
from strategies.protocol.few_bits import Coding

CASES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "cork-2nn": ("cork-2nn", 200, {}),
    "writers-cnn": ("writers-cnn", 100, {}),
    "batch-norm": ("cork-2nn", 100, {"model": "models:batch_normalised"}),
}
"""Each has a scenario, a number of rounds and further keys."""
BITS = {"plain": (32, 32), "coded": (2, 6)}
SAME_DEVICES = {"strategy": "fedavg", "fleet": "ideal", "target-accuracy": 0.0}
LATE_SHARE = 0.3
TIMED_ROUNDS = 12


def values_of(case: str, codec: str, options: argparse.Namespace, **more: Any) -> dict[str, Any]:
    scenario, rounds, keys = CASES[case]
    up, down = BITS[codec]
    keys = SAME_DEVICES | keys | {"num-server-rounds": rounds, "data-dir": str(options.data_dir)}
    keys |= {"compression.up-bits": up, "compression.down-bits": down, **more}
    return dtfl.load_config(options.scenarios / f"{scenario}.toml", keys).values()


def finished(values: dict[str, Any], folder: Path) -> dtfl.Run:
    if (folder / "summary.json").exists():
        return dtfl.Run(folder)
    return dtfl.run(values, out=folder, resume=True, quiet=True, report=False)


def accuracies(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for case in options.cases:
        for seed in options.seeds:
            plain, coded = runs = [
                finished(
                    values_of(case, codec, options, seed=seed),
                    options.out / f"{case}-{codec}-{seed}",
                )
                for codec in BITS
            ]
            if not plain.clients.device.equals(coded.clients.device):
                raise SystemExit(f"{case}: the two runs had different devices")
            before, after = (
                100 * each.rounds.accuracy.tail(round(LATE_SHARE * len(each.rounds))).mean()
                for each in runs
            )
            figures = {"32 bits": before, "2 and 6": after, "points": after - before}
            ratios = {n: plain.summary[n] / coded.summary[n] for n in ("bytes_up", "bytes_down")}
            yield {"case": case, "seed": seed, **figures, **ratios}


def timed_rounds(case: str, codec: str, options: argparse.Namespace) -> Figures:
    """No round but the last evaluates, which would hide some of the codec's share."""
    keys = {"num-server-rounds": TIMED_ROUNDS, "evaluate-every": TIMED_ROUNDS}
    with tempfile.TemporaryDirectory() as out:
        return figures_of(finished(values_of(case, codec, options, **keys), Path(out)))


def nanoseconds_a_value(length: int = 200_000) -> Figures:
    """Time a device's work, with its bytes."""
    up, down = Coding(length, 2), Coding(length, 6)
    (vector := up.blank())[0, :length] = np.random.default_rng(0).normal(size=length)
    payload, figures = down.encode(vector, 0), {}
    for name, work in (
        ("encode", lambda: up.encode(vector, 0)),
        ("decode", lambda: down.decode(payload)),
    ):
        times_s = []
        for _ in range(50):
            began_s = time.perf_counter()
            work()
            times_s.append(time.perf_counter() - began_s)
        figures[name] = float(np.median(times_s)) / length * 1e9
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", type=Path, help="holds cork-2nn.toml and writers-cnn.toml")
    parser.add_argument("--data-dir", type=Path, required=True, help="holds Fashion-MNIST")
    parser.add_argument("--out", type=Path, default=Path("runs/compression"))
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.only != "speed":
        table = pd.DataFrame(accuracies(options)).set_index(["case", "seed"])
        show("Mean accuracy of the late evaluations, and times fewer bytes", table)
    if options.only != "accuracy":
        for case in options.cases:
            entrants = {codec: partial(timed_rounds, case, codec, options) for codec in BITS}
            turns = in_turns(entrants, options.repeats)
            show(f"{case}: wall time of a round", compared(turns, "round_s", "plain"))
        show("Nanoseconds for each value", pd.DataFrame([nanoseconds_a_value()]))


if __name__ == "__main__":
    main()
