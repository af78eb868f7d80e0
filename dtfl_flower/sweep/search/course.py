"""One strategy's search. Each trial follows from those before it alone, so a search that is
started again retraces its steps through the finished cells."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, repeat

from dtfl_flower.config.schema import Values, make_config
from dtfl_flower.records.folder import Run
from dtfl_flower.sweep.cells import Cell, Setting, given_values, refused_setting, setting_at
from dtfl_flower.sweep.course import Course
from dtfl_flower.sweep.search.study import suggestions
from dtfl_flower.sweep.search.trials import Result, Trial, pacemaker, rule_for, scores
from dtfl_flower.sweep.spec import Space, Tuning, varied
from dtfl_flower.sweep.stopping import curve_of, read_verdict
from dtfl_flower.sweep.tuning import Results
from twins.base.errors import InputError

MOST_REPEATS = 200
"""After so many in a row, the space counts as exhausted."""


class SearchCourse(Course):
    def _tune(self, tuning: Tuning, results: Results) -> Iterator[list[Cell]]:
        trials: list[Trial] = []
        for setting in islice(self._new_settings(tuning, trials), tuning.trials):
            best, trial = pacemaker(trials, tuning.metric), Trial(setting)
            for planned in setting.tune:
                rule = rule_for(trial, best) if tuning.stop_early else None
                cell = replace(planned, rule=rule, trial=len(trials) + 1)
                self.ahead = len(setting.report) - len(trial.results) - 1
                self.ahead += (tuning.trials - len(trials)) * len(setting.tune)
                self.tune.append(cell)
                yield [cell]
                trial.results.append(result := self._result(cell))
                if cell.refusal or (rule and best and result.time_s is None):
                    break
            trials.append(trial)
            results[setting] = trial.summaries
        stopped = sum(any(each.stopped for each in trial.results) for trial in trials)
        failed = sum(not all(each.summary for each in trial.results) for trial in trials)
        tally = f"  Of {len(trials)} trials, {stopped} were stopped early and {failed} failed."
        self.remarks = [tally + " No other setting was found." * (len(trials) < tuning.trials)]

    def _result(self, cell: Cell) -> Result:
        if self._errors[cell.name]:
            return Result()
        run = Run(self._store.folder_of(cell))
        return Result(run.summary, curve_of(run), read_verdict(run.folder).stopped)

    def _new_settings(self, tuning: Tuning, trials: list[Trial]) -> Iterator[Setting]:
        """Yield the starts and then the sampler's choices, as `trials` grows."""
        strategy, space, seen = self.entrant.strategy, varied(self.entrant.axes), set()
        seed = zlib.crc32(repr((strategy, tuning.seeds)).encode())
        starts = [self._completed(start, space) for start in tuning.starts_for(strategy) or [{}]]
        for start in chain(starts, repeat(None)):
            scored = zip(trials, scores(trials, tuning.metric), strict=True)
            tried = [(trial.setting.own, score) for trial, score in scored]
            offered = suggestions(space, tried, start or {}, seed)
            for values in islice(offered, MOST_REPEATS if start is None else 1):
                if (identity := _identity(setting := self._setting(values))) not in seen:
                    seen.add(identity)
                    yield setting
                    break
            else:
                if start is None:
                    return

    def _own(self, values: Values) -> Values:
        """Add the fixed keys."""
        axes = self.entrant.axes
        fixed = {k: axis[0] for k, axis in axes.items() if isinstance(axis, list) and not axis[1:]}
        own = fixed | values
        return {key: own[key] for key in axes if key in own}

    def _completed(self, start: Values, space: Space) -> Values:
        """Add the config's own values of the other keys, where they are in range."""
        start = {key: value for key, value in start.items() if key in space}
        swept = self.entrant.point | self._own(start)
        values = given_values(self._sweep, self.entrant.strategy, swept)
        with suppress(InputError):  # The sampler's values for the rest may yet mend it.
            values = make_config(values).values()
        return {k: values[k] for k in space if k in values and values[k] in space[k]} | start

    def _setting(self, values: Values) -> Setting:
        place = self._sweep, self.entrant.strategy, self.entrant.point, self._own(values)
        try:
            return setting_at(*place)
        except InputError as error:
            return refused_setting(*place, str(error))


def _identity(setting: Setting) -> frozenset[tuple[str, object]]:
    """Settings that differ only in keys without effect are the same."""
    return frozenset(item for item in setting.own.items() if item[0] not in setting.idle)
