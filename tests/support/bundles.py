"""A Flower app that knows nothing of this project, and whose messages say how to misbehave."""

import time
from contextlib import suppress

import psutil
import tomli_w

CLIENT = """
import ctypes, os, subprocess, sys, time
from pathlib import Path
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
import twins

app = ClientApp()
seen = []

@app.train()
def train(message, context):
    order = message.content["order"]
    seen.append(order["do"])
    kept = context.state.setdefault("kept", ConfigRecord({"count": 0}))
    kept["count"] += 1
    if order["do"] == "raise":
        raise ValueError("no such luck")
    if order["do"] == "exit":
        os._exit(7)
    if order["do"] == "segfault":
        ctypes.string_at(0)
    if order["do"] == "hang":
        child = subprocess.Popen(["sleep", "600"])
        Path(order["file"]).write_text(f"{os.getpid()} {child.pid}")
        ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.
    said = {
        "seen": len(seen), "count": kept["count"], "pid": os.getpid(), "twins": twins.ORIGIN,
        "colour": context.run_config["colour"], "torch": "torch" in sys.modules,
        "draw": np.random.random(),
    }
    arrays = message.content.get("arrays", ArrayRecord())
    doubled = ArrayRecord([2 * each for each in arrays.to_numpy_ndarrays()])
    return Message(RecordDict({"said": ConfigRecord(said), "arrays": doubled}), reply_to=message)
"""
SERVER = """
import json, time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    (node,) = grid.get_node_ids()
    for do in context.run_config["orders"].split():
        order = ConfigRecord({"do": do, "file": context.run_config["file"]})
        ids = grid.push_messages([Message(RecordDict({"order": order}), node, "train")])
        while not (replies := grid.pull_messages(ids)):
            time.sleep(0.1)
        (reply,) = replies
        print("said", json.dumps(dict(reply.content["said"])))
"""


def write_app(folder, origin="bundle"):
    """Its package `twins` has the name of one of the node's own."""
    (folder / "twins").mkdir(parents=True)
    (folder / "twins/__init__.py").write_text(f"ORIGIN = {origin!r}")
    (folder / "client.py").write_text(CLIENT)
    (folder / "server.py").write_text(SERVER)
    app = {
        "publisher": "tests",
        "components": {"serverapp": "server:app", "clientapp": "client:app"},
        "config": {"colour": "red", "orders": "", "file": ""},
    }
    project = {"project": {"name": "plain", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project))
    return folder


def wait_until_dead(pids):
    """An orphan may stay a zombie, where nothing reaps it."""
    give_up_s = time.monotonic() + 120
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < give_up_s, f"process {pid} lives on"
                time.sleep(0.05)
