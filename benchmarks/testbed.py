"""Runs a scenario on real warm nodes, whose links follow the traces of the scenario's fleet.

    scripts/isolated python benchmarks/testbed.py SCENARIO.toml --out runs/testbed --seeds 0 1 2 \\
        --case twin --case fedavg deadline-s=8 --case grown strategy=fedavg start-width=0.25

Each case runs once with a seed before any runs with the next. Start it again to resume.
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from testbed_links import SERVER, Links, require_isolation

import dtfl_flower as dtfl
from dtfl_flower.config.schema import parse_assignments
from dtfl_flower.launch.local_federation import CONNECTION, LocalFederation
from dtfl_flower.node.loading import LOADING_ANSWERS
from twins.state import LINK, StateProcess

ROOT = Path(__file__).resolve().parents[1]
TICK_S = 0.05
JOINING_MBPS = 100.0


def rates_at(process: StateProcess, count: int, time_s: float) -> np.ndarray:
    """Return [device, (up, down)] in Mbit/s, with 0 for a device that is offline."""
    states = process.states_at(np.arange(count), np.array([time_s]))
    rates = np.hstack([states.sensors[..., LINK], states.downlink_mbps])
    return np.where(states.online, rates, 0.0)


def follow(
    links: Links,
    process: StateProcess,
    count: int,
    begun: Callable[[], bool],
    done: threading.Event,
) -> None:
    while not (begun() or done.wait(TICK_S)):
        pass
    start_s = time.monotonic()
    while not done.is_set():
        for node, rates in enumerate(rates_at(process, count, time.monotonic() - start_s)):
            links.shape(node, *rates)
        done.wait(TICK_S)


def run_on_nodes(config: dtfl.Config, folder: Path) -> None:
    # This fills the caches, which the first real run would otherwise pay for alone. The simulated
    # devices may be too slow to deliver anything.
    with tempfile.TemporaryDirectory() as scratch, suppress(dtfl.InputError):
        brief = {"num-server-rounds": 1, "engine": "batched", "api": "train"}
        dtfl.run(config.model_dump(), brief, out=Path(scratch, "run"), quiet=True, report=False)
    fleet, unfinished = dtfl.Experiment(config).fleet, folder.with_name(".unfinished")
    count = len(fleet.names)
    shutil.rmtree(unfinished, ignore_errors=True)
    values = {key: value for key, value in config.model_dump().items() if key != "trace"}
    values |= {"engine": "flower", "fleet": "real", "num-clients": count}
    values |= {"out-dir": str(unfinished)}
    with (
        Links(count) as links,
        ThreadPoolExecutor() as pool,
        LocalFederation(host=SERVER) as flower,
    ):
        flower.environment |= {"no_proxy": SERVER, "NO_PROXY": SERVER}

        def begun() -> bool:
            """As in simulation, the traces start with round 1: once every node has loaded."""
            heard = (
                flower.log_of(name).count(", query: ") > LOADING_ANSWERS for name in fleet.names
            )
            return any(unfinished.glob("*/config.toml")) and all(heard)

        done = threading.Event()
        try:
            flower.start_superlink()
            for node, name in enumerate(fleet.names):
                links.shape(node, JOINING_MBPS, JOINING_MBPS)
                share = {"partition-id": node, "num-partitions": count}
                flower.start_node(name, share, within=links.within(node))
            flower.await_nodes()
            shaping = pool.submit(follow, links, fleet.process, count, begun, done)
            log = flower.stream(ROOT, values, connection=CONNECTION)
            (flower.home / "run.log").write_text(log, encoding="utf-8")
            flower.require_success(log, CONNECTION)
        finally:
            done.set()
            (logs := folder.with_name("logs") / folder.name).mkdir(parents=True, exist_ok=True)
            for file in flower.home.glob("*.log"):
                shutil.copy(file, logs)
        shaping.result()
    (finished,) = unfinished.iterdir()
    finished.rename(folder)
    unfinished.rmdir()


def figures_of(run: dtfl.Run) -> dict[str, object]:
    """`setup_s` is the part of the run's clock before its first invitation."""
    setup_s, rounds = run.clients.started_s.min(), run.rounds
    return {
        "to_target_s": run.summary["time_to_target_s"] or np.nan,
        "setup_s": setup_s,
        "rounds": len(rounds),
        "mean_round_s": (rounds.clock_s.iloc[-1] - setup_s) / len(rounds),
        "accuracy": run.summary["final_accuracy"],
    }


def plan(arguments: argparse.Namespace) -> dict[Path, tuple[str, dtfl.Config]]:
    """Check every run's config, and that any finished run had the same, before the first starts."""
    runs = {}
    for seed in arguments.seeds or [None]:
        for name, *assignments in arguments.case or [[""]]:
            own = parse_assignments(assignments)
            given = parse_assignments(arguments.set) | ({"strategy": name} if name else {}) | own
            config = dtfl.load_config(
                arguments.scenario, given | ({} if seed is None else {"seed": seed})
            )
            if config.fleet == "real" or config.uplink == "shared":
                raise dtfl.InputError("the testbed needs a fleet to follow, and no shared uplink")
            name = name or config.strategy
            folder = arguments.out.resolve() / f"{name}-seed{config.seed}"
            if folder in runs:
                raise dtfl.InputError(f"{folder.name} is named twice")
            stamp = _stamp_of(folder)
            if folder.exists() and not (stamp.exists() and stamp.read_text() == _text_of(config)):
                raise dtfl.InputError(f"{folder} was run with other settings")
            runs[folder] = name, config
    return runs


def note_settings(config: dtfl.Config, folder: Path) -> None:
    _stamp_of(folder).parent.mkdir(parents=True, exist_ok=True)
    _stamp_of(folder).write_text(_text_of(config))


def _stamp_of(folder: Path) -> Path:
    """A real run's own config does not name the fleet that its links followed."""
    return folder.with_name("logs") / f"{folder.name}.json"


def _text_of(config: dtfl.Config) -> str:
    return json.dumps(config.model_dump(exclude_defaults=True), indent=1, sort_keys=True)


def run_all(arguments: argparse.Namespace) -> None:
    require_isolation()
    rows = []
    for folder, (name, config) in plan(arguments).items():
        if not folder.exists():
            note_settings(config, folder)
            run_on_nodes(config, folder)
        figures = figures_of(dtfl.Run(folder))
        print(folder, *(f"{key} {value:.4g}" for key, value in figures.items()), sep="  ")
        rows.append({"case": name, "seed": config.seed, **figures})
    table = pd.DataFrame(rows)
    table.to_csv(arguments.out / "testbed.csv", index=False)
    # A mean is missing if any of the case's runs missed the target.
    means = (
        table.drop(columns="seed").groupby("case", sort=False).agg(lambda c: c.to_numpy().mean())
    )
    print("Means over the seeds:", means.round(3).to_string(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scenario", type=Path, help="a TOML file of config keys")
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument(
        "--case",
        action="append",
        nargs="+",
        metavar=("NAME", "KEY=VALUE"),
        help="a strategy and its keys; or any name, with strategy= among them",
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it also stops everything.
    try:
        run_all(parser.parse_args())
    except dtfl.InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
