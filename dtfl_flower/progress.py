"""A run's progress: a live bar on a terminal, and plain lines when piped."""

import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dtfl_flower.config import DEFAULTS, Config
from dtfl_flower.idle_keys import idle_keys
from dtfl_flower.records.folder import Run
from dtfl_flower.records.rows import RoundRow

PIPED_LINES = 10
PIPED_SILENCE_S = 15.0


class RunProgress:
    def __init__(self, console: Console, label: str, rounds: int) -> None:
        self._console, self._rounds = console, rounds
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            TimeRemainingColumn(),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task(label, total=rounds, status="")
        self._accuracy = ""
        self._printed_s = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, row: RoundRow) -> None:
        if row.note:
            self._console.print(f"Round {row.round}: {row.note}")
        if row.accuracy is not None:
            self._accuracy = f"  accuracy {row.accuracy:.1%}"
        status = (
            f"clock {row.clock_s:,.1f} s  updates {row.completed}/{row.selected}{self._accuracy}"
        )
        self._bar.update(self._task, completed=row.round, status=status)
        milestone = row.round % max(1, self._rounds // PIPED_LINES) == 0
        overdue = time.monotonic() - self._printed_s > PIPED_SILENCE_S
        if not self._console.is_terminal and (milestone or overdue):
            self._console.print(f"round {row.round}/{self._rounds}  {status}")
            self._printed_s = time.monotonic()


def opening_lines(config: Config) -> str:
    data = (
        "the nodes' own data"
        if config.nodes_hold_data
        else f"{config.dataset} ({config.partition})"
    )
    devices = "" if config.fleet == "real" else f" of {config.num_clients:,} devices"
    values = config.values()
    notes = (
        f"Note: {key} has no effect, as {why}."
        for key, why in idle_keys(config).items()
        if values[key] != DEFAULTS[key]
    )
    return "\n".join([f"{config.model} on {data}, over the fleet {config.fleet}{devices}", *notes])


def closing_lines(run: Run) -> str:
    summary, target = run.summary, run.config["target-accuracy"]
    clock = "wall" if run.config["fleet"] == "real" else "simulated"
    accuracy = (
        "unknown" if summary["final_accuracy"] is None else f"{summary['final_accuracy']:.1%}"
    )
    lines = [
        f"Accuracy {accuracy} after {summary['rounds']} rounds and "
        f"{summary['clock_s']:,.1f} {clock} seconds; {summary['lost_share']:.1%} of updates lost."
    ]
    if target:
        verdict = "missed" if summary["time_to_target_s"] is None else "reached"
        lines.append(f"The target of {target:.1%} was {verdict}.")
    if (width := summary.get("model_width", 1)) < 1:
        lines.append(f"So far {width:.0%} of the model's width is in use; more rounds widen it.")
    return "\n".join([*lines, f"Results: {run.folder}"])
