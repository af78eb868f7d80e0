"""An entrant's way through a sweep: its tuning cells, the choice, and its reported cells."""

from collections.abc import Iterator, Mapping

from dtfl_flower.config.schema import Values
from dtfl_flower.records.folder import Run
from dtfl_flower.sweep.cells import Cell, Entrant
from dtfl_flower.sweep.spec import Sweep, Tuning
from dtfl_flower.sweep.store import CellStore
from dtfl_flower.sweep.tuning import Results, choose


class Course:
    """Tries every setting of a grid."""

    def __init__(
        self, sweep: Sweep, entrant: Entrant, store: CellStore, errors: Mapping[str, str]
    ) -> None:
        self._sweep, self.entrant, self._store, self._errors = sweep, entrant, store, errors
        self.tune: list[Cell] = []
        self.reported: list[Cell] = []
        self.best: Values | None = None
        self.notes: list[str] = []
        self.remarks: list[str] = []
        self.ahead = 0
        """About how many cells will have to run after those that it has asked for."""

    def steps(self) -> Iterator[list[Cell]]:
        """Yield cells, and go on once all of them have ended and are in `errors`."""
        entrant, chosen = self.entrant, self.entrant.settings
        if (tuning := self._sweep.tuning) and entrant.is_tuned:
            results: Results = {}
            yield from self._tune(tuning, results)
            best, lines = choose(entrant, results, tuning.metric)
            self.notes = [lines[0], *self.remarks, *lines[1:]]
            chosen = [best] if best else []
            if best:
                self.best = {"strategy": entrant.strategy, **entrant.point, **best.own}
        self.reported, self.ahead = [cell for each in chosen for cell in each.report], 0
        yield self.reported

    def _tune(self, tuning: Tuning, results: Results) -> Iterator[list[Cell]]:
        settings, store = self.entrant.settings, self._store
        self.tune = [cell for setting in settings for cell in setting.tune]
        # Until tuning ends, the setting that has got furthest stands in for the best.
        self.ahead = min(sum(not store.is_finished(c) for c in each.report) for each in settings)
        yield self.tune
        for setting in settings:
            results[setting] = [
                {} if self._errors[cell.name] else Run(store.folder_of(cell)).summary
                for cell in setting.tune
            ]
        if failed := sum(not summary for each in results.values() for summary in each):
            self.remarks = [f"  {failed} of its tuning cells failed, and counted as worst."]
