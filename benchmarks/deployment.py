"""Measurements on a real SuperLink and real SuperNodes, on loopback.

rounds  times the median round of deploy/run_local.py here and in another checkout, in turn
idle    gives the processor use and memory of a warm and a stock node, before and after a run

On stock SuperNodes:
faults  slows one node, kills another mid-round and restarts it
speed   times `twin` and Flower's own FedAvg loop on the same nodes, in turn
audit   pays two honest nodes, one that reports half as much again, and one that stalls as long
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

import dtfl_flower as dtfl
from dtfl_flower.config.schema import FLOWER_DEFAULTS
from dtfl_flower.launch.local_federation import CONNECTION, LocalFederation

ROOT = Path(__file__).resolve().parents[1]
NODES = 4
SLOW_SHARE = 0.2
TIMED_ROUNDS = 7
IDLE_S = 30.0
STOCK_APP = f"""
import time
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
import dtfl_flower as dtfl

app = ServerApp()

@app.main()
def main(grid, context):
    arrays, marks = ArrayRecord(dtfl.Experiment(dtfl.load_config()).model.state_dict()), []
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes={NODES}, min_available_nodes={NODES})
    strategy.start(grid, arrays, {TIMED_ROUNDS}, evaluate_fn=lambda *_: marks.append(time.time()))
    print("marks", marks)
"""
COST_HOOKS = """
import time

def inflate(seconds):
    return 1.5 * seconds

def stall(seconds):
    time.sleep(seconds / 2)
    return 1.5 * seconds
"""
CONDUCT = {2: {"cost-hook": "cost_hooks:inflate"}, 3: {"cost-hook": "cost_hooks:stall"}}
"""Nodes call these only in a run that pays."""


def start_node(federation: LocalFederation, number: int) -> None:
    settings = {"partition-id": number, "num-partitions": NODES, **CONDUCT.get(number, {})}
    federation.start_node(f"node-{number}", settings, stock=True)


def run_app(federation: LocalFederation, out: Path, rounds: int, **more: object) -> dtfl.Run:
    values = {"num-clients": NODES, "num-server-rounds": rounds, "out-dir": str(out), **more}
    log = federation.run(ROOT, values, connection=CONNECTION)
    return dtfl.Run(Path(re.findall(r"^Results: (.+)$", log, re.MULTILINE)[0]))


def throttle(pid: int, done: threading.Event) -> None:
    """Let a node's ClientApp processes run for only a share of the time."""
    while not done.is_set():
        try:
            tree = psutil.Process(pid).children(recursive=True)
            apps = [process for process in tree if "flwr-clientapp" in " ".join(process.cmdline())]
        except psutil.NoSuchProcess:
            continue
        for act, share in (("suspend", 1 - SLOW_SHARE), ("resume", SLOW_SHARE)):
            for process in apps:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, act)()
            time.sleep(0.25 * share)


def faults(federation: LocalFederation, out: Path) -> None:
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_app, federation, out, 12)

        def after_round(number: int) -> None:
            while not running.done() and not any(
                len(path.read_text().splitlines()) > number for path in out.glob("*/rounds.csv")
            ):
                time.sleep(0.1)

        try:
            after_round(3)
            pool.submit(throttle, federation.nodes["node-1"].pid, done)
            time.sleep(4)
            federation.kill_node("node-2")
            after_round(6)
            start_node(federation, 2)
            run = running.result()
        finally:
            done.set()
    print("node-1 is slowed, and node-2 killed, in round 4; node-2 restarts in round 7.")
    clients, rounds = run.clients, run.rounds.set_index("round")
    clients["work"] = clients.outcome + " " + clients.local_steps.map("{:.0f}".format)
    table = clients.pivot(index="round", columns="device", values="work").fillna("-")
    table["deadline_s"] = rounds.deadline_s
    table["took_s"] = rounds.clock_s - clients.groupby("round").started_s.min()
    print(table.round(2).to_string().replace(" nan", "    "))
    print(f"Latest end after a deadline: {(table.took_s - table.deadline_s).max():.2f} s")
    print(run.twins.round(2).to_string(index=False))


def speed(federation: LocalFederation, out: Path) -> None:
    stock = out / "stock"
    stock.mkdir()
    (stock / "stock_app.py").write_text(STOCK_APP)
    components = {"serverapp": "stock_app:app", "clientapp": "dtfl_flower.client_app:app"}
    config = dtfl.load_config(FLOWER_DEFAULTS).model_dump()
    app = {"publisher": "dtfl", "components": components, "config": config}
    project = {"project": {"name": "stock", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    (stock / "pyproject.toml").write_text(tomli_w.dumps(project))
    ratios = []
    for _ in range(2):  # The first round is left out of both: it includes waiting for nodes.
        run = run_app(federation, out, TIMED_ROUNDS)
        twin_s = run.rounds.clock_s.diff().mean()
        log = federation.run(stock, {"seed": 0}, connection=CONNECTION)
        marks = json.loads(re.findall(r"marks (\[.*\])", log)[0])
        stock_s = (marks[-1] - marks[1]) / (TIMED_ROUNDS - 1)
        ratios.append(twin_s / stock_s)
        updates = f"{run.rounds.completed.sum()}/{NODES * TIMED_ROUNDS} updates"
        print(f"twin {twin_s:.2f} s ({updates})  FedAvg {stock_s:.2f} s  ratio {ratios[-1]:.2f}")
    print(f"Mean ratio: {statistics.mean(ratios):.2f}")


def audit(federation: LocalFederation, out: Path) -> None:
    run = run_app(federation, out, 8, incentive={"scheme": "ebflim"})
    print("node-2 inflates, and node-3 stalls.")
    ledger = run.payments.assign(ratio=lambda rows: rows.reported_cost / rows.audited_cost)
    table = ledger.groupby("device").agg(
        updates=("payment", "size"),
        audited_s=("audited_cost", "mean"),
        least_ratio=("ratio", "min"),
        most_ratio=("ratio", "max"),
        reputation=("reputation", "last"),
        rounds_flagged=("flagged", "sum"),
        paid=("payment", "sum"),
    )
    print(table.round(2).to_string(), run.clients.groupby("device").outcome.agg(list), sep="\n")


def median_round_s(checkout: Path) -> float:
    """Over rounds 2 to 10. The first includes waiting for nodes and loading the data."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, checkout / "deploy/run_local.py", "--nodes", "3"]
        command += ["--set", "num-server-rounds=10", "--set", f"out-dir={out}"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        subprocess.run(command, env=environment, cwd=out, check=True, stdout=subprocess.DEVNULL)
        (folder,) = Path(out).iterdir()
        table = dtfl.Run(folder).rounds
    print(f"{checkout}: {table.clock_s.diff().median():.3f} s, {table.completed.sum()}/30 updates")
    return table.clock_s.diff().median()


def rounds(other: Path, repeats: int) -> None:
    pairs = [(median_round_s(other), median_round_s(ROOT)) for _ in range(repeats)]
    theirs_s, ours_s = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"Median round: {ours_s:.3f} s against {theirs_s:.3f} s, a ratio of {ours_s / theirs_s:.3f}"
    )


def idle() -> None:
    """Each figure covers all of a node's processes."""

    def show(when: str) -> None:
        trees = {name: psutil.Process(node.pid) for name, node in federation.nodes.items()}
        families = {name: [top, *top.children(recursive=True)] for name, top in trees.items()}
        before = {name: used_s(family) for name, family in families.items()}
        time.sleep(IDLE_S)
        for name, family in families.items():
            share = (used_s(family) - before[name]) / IDLE_S
            memory = [p.memory_full_info() for p in family if p.status() != psutil.STATUS_ZOMBIE]
            mb = sum(each.pss for each in memory) / 2**20
            print(f"{name} node, {when}: {share:.2%} of a core, {mb:.0f} MB (PSS)")

    def used_s(family: list[psutil.Process]) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family)

    with tempfile.TemporaryDirectory() as out, LocalFederation() as federation:
        federation.start_superlink()
        for number, name in enumerate(["warm", "stock"]):
            share = {"partition-id": number, "num-partitions": 2}
            federation.start_node(name, share, stock=name == "stock")
        federation.await_nodes()
        time.sleep(10)
        show("before any run")
        run_app(federation, Path(out), 2, **{"num-clients": 2})
        time.sleep(IDLE_S)
        show("after a run")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measurement", choices=["rounds", "idle", "faults", "speed", "audit"])
    parser.add_argument("--against", type=Path, help="the other checkout, for `rounds`")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.measurement == "idle":
        idle()
        return
    if arguments.measurement == "rounds":
        if not (arguments.against and (arguments.against / "deploy/run_local.py").is_file()):
            parser.error("rounds needs --against, a checkout of this project")
        rounds(arguments.against.resolve(), arguments.repeats)
        return
    measure = {"faults": faults, "speed": speed, "audit": audit}[arguments.measurement]
    with tempfile.TemporaryDirectory() as out, LocalFederation() as federation:
        Path(out, "cost_hooks.py").write_text(COST_HOOKS)
        federation.environment["PYTHONPATH"] = out
        federation.start_superlink()
        for number in range(NODES):
            start_node(federation, number)
        measure(federation, Path(out))


if __name__ == "__main__":
    main()
