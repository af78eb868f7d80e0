"""Reports the time and peak memory of the process that a stock node starts for a message."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import dtfl_flower as dtfl

RUN_CONFIG = {"model": "cnn", "input-shape": "1,28,28", "classes": "10"}
ANSWER = f"""
import sys
from flwr.app import Context, Message, RecordDict
from safetensors.numpy import load_file
from dtfl_flower.client_app import app
from strategies.protocol.flower_internals import allow_messages_outside_a_run
from strategies.protocol.wire import to_record

kind, folder = sys.argv[1:]
allow_messages_outside_a_run()
content = RecordDict({{"arrays": to_record(load_file(folder + "/model.safetensors"))}})
context = Context(1, 2, {{"data": folder + "/data.npz"}}, RecordDict(), {RUN_CONFIG})
assert app(Message(content, 2, kind), context).has_content()
"""


def main() -> None:
    python = sys.argv[1] if len(sys.argv) > 1 else sys.executable  # That of a slim install, say.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    with tempfile.TemporaryDirectory() as folder:
        rng = np.random.default_rng(0)
        x, y = rng.integers(256, size=(300, 28, 28), dtype=np.uint8), rng.integers(10, size=300)
        np.savez(f"{folder}/data.npz", x=x, y=y)
        state = dtfl.Experiment(dtfl.load_config(RUN_CONFIG)).model.state_dict()
        save_file({name: t.numpy() for name, t in state.items()}, f"{folder}/model.safetensors")
        code = ANSWER + "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        for kind in ("query", "train"):
            seconds = []
            for _ in range(5):
                started_s = time.perf_counter()
                peak_kb = subprocess.check_output(
                    [python, "-c", code, kind, folder], env=environment
                )
                seconds.append(time.perf_counter() - started_s)
            print(f"{kind}: {statistics.median(seconds):.2f} s, {int(peak_kb) / 1024:.0f} MB")


if __name__ == "__main__":
    main()
