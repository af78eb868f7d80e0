"""The cells that are ready to run. Each course goes on as soon as its own cells have ended."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from dtfl_flower.sweep.cells import Cell
from dtfl_flower.sweep.course import Course
from dtfl_flower.sweep.store import CellStore

DATA_KEYS = ("dataset", "data-dir", "standardise")
"""A worker keeps one data set, so the cells that share one go together."""


@dataclass
class _Waiter:
    steps: Iterator[list[Cell]]
    names: set[str] = field(default_factory=set)


class Agenda:
    def __init__(self, courses: list[Course], store: CellStore, errors: dict[str, str]) -> None:
        """`errors` gets each cell's error, or "", by name."""
        self._courses, self._store, self._errors = courses, store, errors
        self._ready: list[tuple[list[str], int, Cell]] = []
        self._waiters: dict[str, list[_Waiter]] = {}
        self._arrivals = itertools.count()
        for course in courses:
            self._advance(_Waiter(course.steps()))

    @property
    def left(self) -> int:
        """About how many cells have yet to end."""
        return len(self._waiters) + sum(course.ahead for course in self._courses)

    def take(self) -> Cell | None:
        return heapq.heappop(self._ready)[-1] if self._ready else None

    def end(self, cell: Cell, error: str) -> None:
        self._errors[cell.name] = error
        for waiter in self._waiters.pop(cell.name):
            waiter.names.remove(cell.name)
            self._advance(waiter)

    def _advance(self, waiter: _Waiter) -> None:
        while not waiter.names and (cells := next(waiter.steps, None)) is not None:
            for cell in cells:
                if cell.name not in self._errors and cell.name not in waiter.names:
                    self._ask_for(cell, waiter)

    def _ask_for(self, cell: Cell, waiter: _Waiter) -> None:
        if cell.name not in self._waiters:
            if self._store.is_finished(cell):
                self._errors[cell.name] = ""
                return
            data = [str(cell.values[key]) for key in DATA_KEYS]
            heapq.heappush(self._ready, (data, next(self._arrivals), cell))
        self._waiters.setdefault(cell.name, []).append(waiter)
        waiter.names.add(cell.name)
