"""Times the loading of a large fleet file: python benchmarks/large_fleet.py [--rows N] [--gzip].

Every column is there, and readings have seven digits, so that few of them repeat.
"""

import argparse
import gzip
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from simulation.fleets.fleet import trace_fleet
from twins.settings import HardwareSettings

ROWS_PER_DEVICE = 1000
ROWS_AT_ONCE = 200_000
HIGHEST = {"link_mbps": 50, "snr_db": 30, "distance_m": 2000, "gflops": 3}
HIGHEST |= dict.fromkeys(("cpu_load", "memory_load", "battery"), 1)


def write_fleet(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        for start in range(0, rows, ROWS_AT_ONCE):
            device, step = np.divmod(
                np.arange(start, min(rows, start + ROWS_AT_ONCE)), ROWS_PER_DEVICE
            )
            columns = {"device": device, "time_s": 5 * step}
            for name, high in HIGHEST.items():
                columns[name] = random.uniform(0.01, high, len(step)).astype(np.float32)
            for name in ("charging", "online"):
                columns[name] = random.integers(2, size=len(step))
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def load(path: Path) -> None:
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    fleet = trace_fleet(path, 0, HardwareSettings())
    wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_gb = peak / 1e9 * (1 if sys.platform == "darwin" else 1024)
    print(
        f"Loaded {len(fleet.names):,} devices: {wall_s:.1f} s of wall time, "
        f"{cpu_s:.1f} s of CPU time, {peak_gb:.1f} GB of memory at the peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--gzip", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fleet.csv.gz" if arguments.gzip else "fleet.csv")
        write_fleet(path, arguments.rows)
        print(f"Wrote {arguments.rows:,} rows, {path.stat().st_size / 1e6:,.0f} MB", flush=True)
        # A process of its own, so that the peak is that of loading alone.
        loader = multiprocessing.get_context("spawn").Process(target=load, args=(path,))
        loader.start()
        loader.join()
    sys.exit(loader.exitcode)


if __name__ == "__main__":
    main()
