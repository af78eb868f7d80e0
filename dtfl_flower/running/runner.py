"""Puts a run together and sees it through."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from flwr.serverapp import Grid
from rich.console import Console

from dtfl_flower.config.registry import require_strategy
from dtfl_flower.config.schema import Config, require_files
from dtfl_flower.data.stored_task import TASK
from dtfl_flower.records.adapter_folder import write_adapter
from dtfl_flower.records.checkpoint import Checkpoint
from dtfl_flower.records.fingerprints import Fingerprints
from dtfl_flower.records.folder import Run, claim_folder, locked
from dtfl_flower.records.recorder import Recorder
from dtfl_flower.records.resuming import require_same_run
from dtfl_flower.records.rows import RoundRow
from dtfl_flower.records.weights import to_store
from dtfl_flower.running.engines import connect
from dtfl_flower.running.evaluators import scorer_for
from dtfl_flower.running.factories import build_strategy
from dtfl_flower.running.progress import closing_lines, opening_lines
from dtfl_flower.running.rounds import Rounds
from dtfl_flower.tasks.models.state import arrays_of
from strategies.twin.planner import TwinPlanner


def run_config(
    config: Config,
    *,
    console: Console,
    out: Path | None = None,
    flower_grid: Grid | None = None,
    report: bool = True,
    checkpoints: bool = True,
    gives_up: Callable[[RoundRow], bool] | None = None,
) -> Run:
    """Run on the batched engine, or on `flower_grid` if the config asks for Flower's nodes."""
    require_files(config)
    require_strategy(config.strategy)
    with ExitStack() as stack:
        experiment, channel = connect(config, flower_grid, stack)
        resume, config = config.resume, experiment.resolved_config()
        experiment.check_model()
        fingerprints = Fingerprints(experiment)
        strategy = build_strategy(experiment, channel)
        score = scorer_for(experiment, strategy, channel)
        if resume:
            require_same_run(config, Path(resume))
        folder = Path(resume) if resume else claim_folder(config, out)
        stack.enter_context(locked(folder))
        recorder = Recorder(folder, config, channel, experiment.layout, fingerprints.contents)
        checkpoint = Checkpoint(strategy, channel, recorder, fingerprints.fixed, experiment.frozen)
        model = checkpoint.load() if resume else None
        recorder.open()
        recorder.files.write(TASK, experiment.stored_task.to_bytes())
        done = f" after round {recorder.totals.rounds}" if model else ""
        console.print(f"{'Resuming' if model else 'Running'} {config.strategy} in {folder}{done}")
        console.print(opening_lines(config))
        for note in experiment.data_notes:
            console.print(note)
        start = arrays_of(experiment.model, experiment.layout.sent)
        model = model or {name: own.copy() for name, own in start.items()}
        rounds = Rounds(strategy, score, checkpoint, checkpoints, experiment.classes, gives_up)
        try:
            model = rounds.run(model, console)
        except KeyboardInterrupt:
            again = f"dtfl run --resume --out {shlex.quote(str(folder))}"
            if flower_grid:
                again = f'add resume="{folder}" to the run config'
            console.print(f"Stopped. To go on: {again}")
            raise
        if isinstance(planner := getattr(strategy, "planner", None), TwinPlanner):
            planner.foresight.save_predictor(folder / "predictor.safetensors")
            recorder.write_twins(planner.estimator.twins)
        write_adapter(experiment, model, recorder.files)
        recorder.finish(to_store(experiment.frozen, model), experiment.data_fingerprint)
    run = Run(folder)
    if report:
        from dtfl_flower.report.page import write_run_report

        write_run_report(run)
    console.print(closing_lines(run))
    return run
