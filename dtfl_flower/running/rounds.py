"""Takes a run through its rounds: when it evaluates, records, saves and stops."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from dtfl_flower.records.checkpoint import Checkpoint
from dtfl_flower.records.rows import RoundRow
from dtfl_flower.records.tensorboard import TensorBoardLog
from dtfl_flower.running.evaluators import Scorer
from dtfl_flower.running.memory import steady_memory
from dtfl_flower.running.progress import RunProgress
from strategies.channels.channel import NobodyLeftError
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.loop import play_rounds
from strategies.rounds.part import Horizon
from twins.base.arrays import Arrays
from twins.base.errors import InputError


@dataclass
class Rounds:
    strategy: Algorithm
    score: Scorer
    checkpoint: Checkpoint
    saves: bool
    classes: Sequence[Any]
    gives_up: Callable[[RoundRow], bool] | None = None
    """Asked after each round but the last. Unlike a limit, it is hidden from the strategy."""

    def __post_init__(self) -> None:
        self._recorder, self._channel = self.checkpoint.recorder, self.checkpoint.channel
        self._config, self._totals = self._recorder.config, self._recorder.totals
        self._until_s = self._config.max_clock_s or math.inf
        self._ending, self._given_up, self._last_note = False, False, ""
        self._recorder.watch(self.score.goal)

    def run(self, model: Arrays, console: Console) -> Arrays:
        """Return the final model. A run that cannot finish raises InputError, and can resume."""
        totals, self._model = self._totals, model
        over = totals.time_to_target_s is not None or totals.clock_s >= self._until_s
        try:
            if not over and totals.rounds < self._config.num_server_rounds:
                self._play(console)
            elif self._config.nodes_hold_data and not totals.coverage.final:
                self._complete_last_figure()
        except NobodyLeftError as error:
            self._save()
            if not totals.updates_by_device:
                raise
            keep = f"resume it with num-server-rounds={totals.rounds}"
            raise InputError(f"{error}. To keep the model as it is, {keep}") from error
        expected = self._config.num_clients if self._config.fleet == "real" else 0
        totals.coverage.close(self._channel, totals.updates_by_device, expected)
        self._save()
        final = self.strategy.shown(self._model)
        if self._given_up:
            return final
        if not {"completed", "discarded"} & totals.outcomes.keys():
            config, note = self._config, self._last_note
            if config.fleet != "real" and config.wait_s <= config.latency_s:
                note += (
                    f" An exchange's fixed delay, latency-s = {config.latency_s:g}, leaves no time."
                )
            raise InputError(
                f"the run has failed: no usable update came in {totals.rounds} rounds, so the "
                f"model is untrained. {note}".strip()
            )
        if self._config.evaluate_devices or self._config.fine_tune_steps:
            self._recorder.record_devices(self.score.on_devices(final))
        return final

    def _play(self, console: Console) -> None:
        config, first_round = self._config, self._totals.rounds + 1
        metric = self.score.goal.metric
        with ExitStack() as stack:
            progress = stack.enter_context(
                RunProgress(console, config.strategy, config.num_server_rounds, metric)
            )
            stack.enter_context(steady_memory())
            folder = self._recorder.folder
            board = TensorBoardLog(folder, first_round) if config.tensorboard else None
            if board:
                stack.callback(board.close)

            horizon = Horizon(config.num_server_rounds, self._until_s)
            run = self.strategy, self._channel, self._model, horizon, self._evaluate, first_round
            for event in play_rounds(*run):
                row = self._recorder.record(event)
                if self._ending:
                    self._recorder.record_unfinished()
                self._totals.coverage.add(event, self._channel, self.classes)
                self._model, self._last_note = event.arrays, row.note
                progress.show(row, self._totals.coverage)
                if board:
                    board.add(row, (event.evaluation or {}).get("metrics", {}))
                if self.saves:
                    self.checkpoint.save_if_due(event.arrays, config.checkpoint_every_s)
                if self._ending:
                    break
                if self.gives_up and self.gives_up(row):
                    self._given_up = True
                    break

    def _evaluate(self, server_round: int, arrays: Arrays) -> dict[str, Any] | None:
        """Also decide whether this round is the last, since its figure must then be complete."""

        def ends(scores: Any = None) -> bool:
            return (
                server_round == self._config.num_server_rounds
                or self._channel.now_s() >= self._until_s
                or (scores is not None and self._totals.reaches_target(scores["metrics"]))
            )

        self._channel.charge(self._config.server_s)
        self._ending, scores = ends(), None
        if self._ending or server_round % self._config.evaluate_every == 0:
            scores = self._scored(arrays, self._ending)
        if not self._ending and ends(scores):
            if self._config.nodes_hold_data:  # The nodes that were free may not speak for all.
                scores = self._scored(arrays, True)
            self._ending = ends(scores)
        if self._ending:  # Questions that are still open have had their cost.
            self._channel.abandon(self._channel.lasting().values())
        return scores

    def _scored(self, model: Arrays, final: bool) -> dict[str, Any] | None:
        return self.score(self.strategy.shown(model), final)

    def _complete_last_figure(self) -> None:
        """For a run that was resumed with a limit that it had passed already."""
        totals = self._totals
        if scores := self._scored(self._model, True):
            self._recorder.record_evaluation(totals.rounds, scores)
            totals.correct(scores)
            totals.coverage.add_evaluation(totals.rounds, scores, self._channel, self.classes)

    def _save(self) -> None:
        if self.saves:
            self.checkpoint.save(self._model)
