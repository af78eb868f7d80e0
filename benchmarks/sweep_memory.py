"""Resident memory of a sweep and its one worker, as 100 cells finish.

Usage: python benchmarks/sweep_memory.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

SWEEP = f"""
[config]
model = "cnn"
num-server-rounds = 5
cohort-size = 10
[grid]
learning-rate = {[step / 500 for step in range(1, 51)]}
strategy = ["twin", "fedavg"]
"""
SHOWN_CELLS = (1, 10, 25, 50, 75, 99)
"""The worker is gone as soon as the hundredth ends."""


def resident_mb(*processes: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.toml").write_text(SWEEP)
        command = [sys.executable, "-m", "dtfl_flower.cli", "sweep", "sweep.toml", "--workers=1"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as sweep:
            assert sweep.stdout
            driver = psutil.Process(sweep.pid)
            print("cells  driver (MB)  worker (MB)")
            for done, _ in enumerate((line for line in sweep.stdout if line[0] == "["), start=1):
                if done in SHOWN_CELLS:
                    worker_mb = resident_mb(*driver.children())
                    print(f"{done:5}  {resident_mb(driver):11.0f}  {worker_mb:11.0f}", flush=True)
        sys.exit(sweep.returncode)


if __name__ == "__main__":
    main()
