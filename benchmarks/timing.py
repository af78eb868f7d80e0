"""What the speed benchmarks share: timed commands, and a table of runs that take turns."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

import dtfl_flower as dtfl

DTFL = [sys.executable, "-m", "dtfl_flower.cli"]
ROOT = Path(__file__).resolve().parents[1]
WARM_UP_ROUNDS = 2

Figures = dict[str, float]


def timed(command: list[str], status: int = 0, checkout: Path = ROOT) -> Figures:
    """Run a checkout's code in its benchmarks folder, where a command finds `models.py`."""
    start_s = time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=checkout / "benchmarks",
        env=os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{ROOT / 'benchmarks'}"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        errors = process.stderr.read() if process.stderr else b""
        _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        sys.exit(errors.decode())
    return {"total_s": time.perf_counter() - start_s, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def run_command(values: Mapping[str, Any], out: Path, *config: Path) -> list[str]:
    options = [f"--set={key}={value}" for key, value in values.items()]
    return [*DTFL, "run", *map(str, config), f"--out={out}", *options]


def figures_of(run: dtfl.Run) -> Figures:
    steady_s = run.rounds.wall_s.diff()[WARM_UP_ROUNDS:-1]  # The last round also evaluates.
    return {
        "round_s": steady_s.median(),
        "rounds_s": run.rounds.wall_s.iloc[-1],
        "accuracy": run.summary["final_accuracy"],
    }


def timed_run(values: Mapping[str, Any], *config: Path, checkout: Path = ROOT) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        command = run_command(values, Path(out), *config)
        return timed(command, checkout=checkout) | figures_of(dtfl.Run(Path(out)))


def in_turns(entrants: Mapping[Hashable, Callable[[], Figures]], repeats: int) -> pd.DataFrame:
    """Return a row for each turn, and a column for each figure and entrant."""
    rows = [
        {(key, name): value for name, run in entrants.items() for key, value in run().items()}
        for _ in range(repeats)
    ]
    return pd.DataFrame(rows, columns=pd.MultiIndex.from_tuples(rows[0]))


def compared(turns: pd.DataFrame, figure: str, base: str) -> pd.DataFrame:
    """Return the medians, and that of the ratios to `base` within a turn, which cancel drift."""
    ratios = turns[figure].div(turns[figure][base], axis=0)
    table = turns.median().unstack(0).loc[ratios.columns]
    return table.assign(ratio=ratios.median(), least=ratios.min(), most=ratios.max())


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)
