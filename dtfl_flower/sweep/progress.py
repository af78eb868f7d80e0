"""A sweep's progress: a live bar on a terminal, and a plain line per cell when piped."""

from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from dtfl_flower.report.tables import printable


class SweepProgress:
    def __init__(self, console: Console, total: int, workers: int) -> None:
        self._console, self._total, self._workers = console, total, workers
        self._done, self._busy_s = 0, 0.0
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, label: str, error: str, stopped: str, took_s: float, to_come: int) -> None:
        self._done += 1
        self._total = self._done + to_come  # Tuning settles it only as it goes.
        self._busy_s += took_s
        left = f"about {timedelta(seconds=round(self._remaining_s()))} left"
        self._bar.update(self._task, total=self._total, completed=self._done, description=left)
        if error or not self._console.is_terminal:
            ending = f"stopped ({stopped})" if stopped else "finished"
            verdict = f"FAILED: {error}" if error else f"{ending} in {took_s:.1f} s"
            self._console.print(
                printable(f"[{self._done}/{self._total}, {left}] {label} {verdict}")
            )

    def _remaining_s(self) -> float:
        cells = self._total - self._done
        return self._busy_s / self._done * max(cells / self._workers, min(cells, 1))
