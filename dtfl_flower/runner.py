"""Puts a run together and sees it through."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import Grid
from rich.console import Console

from dtfl_flower.config import Config, require_files
from dtfl_flower.engines import batched_grid, fleet_grid, nodes_by_partition
from dtfl_flower.experiment import Experiment
from dtfl_flower.factories import build_strategy
from dtfl_flower.learning.evaluation import Evaluator
from dtfl_flower.progress import RunProgress
from dtfl_flower.records.folder import Run, claim_folder
from dtfl_flower.records.recorder import Recorder
from dtfl_flower.registry import require_strategy
from strategies.flower_internals import is_simulation
from strategies.loop import RoundEnded
from strategies.wire import from_record, to_record
from twins.errors import InputError

LONGEST_ROUND_S = float("inf")


def run_config(
    config: Config,
    *,
    console: Console,
    out: Path | None = None,
    flower_grid: Grid | None = None,
    report: bool = True,
) -> Run:
    """Run on the batched engine, or on `flower_grid` if the config asks for Flower's nodes."""
    require_files(config)
    require_strategy(config.strategy)
    experiment, grid = _connect(config, flower_grid)
    config, strategy = experiment.resolved_config(), build_strategy(experiment)
    data, evaluator = experiment.data, Evaluator(experiment.model, config.device)

    channel = strategy.channel(grid)

    def out_of_time() -> bool:
        return 0 < config.max_clock_s <= channel.now_s()

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        last = server_round == config.num_server_rounds or out_of_time()
        if not (server_round and (last or server_round % config.evaluate_every == 0)):
            return None
        return MetricRecord(asdict(evaluator(from_record(arrays), data.x_test, data.y_test)))

    folder = claim_folder(config, out)
    console.print(f"Running {config.strategy} into {folder}")
    recorder = Recorder(folder, config, channel)
    start = to_record({name: t.numpy() for name, t in experiment.model.state_dict().items()})
    with (
        RunProgress(console, config.strategy, config.num_server_rounds) as progress,
        _quick_collections(),
    ):

        def on_round(event: RoundEnded) -> bool:
            progress.show(recorder.record(event))
            return recorder.totals.time_to_target_s is not None or bool(
                event.evaluation and out_of_time()
            )

        result = strategy.start(
            grid,
            start,
            config.num_server_rounds,
            LONGEST_ROUND_S,
            evaluate_fn=evaluate,
            on_round=on_round,
        )
    if foresight := getattr(getattr(strategy, "strategy", strategy), "foresight", None):
        foresight.save_predictor(folder / "predictor.safetensors")
    recorder.finish(result.arrays)
    run = Run(folder)
    if report:
        from dtfl_flower.report.page import write_run_report

        write_run_report(run)
    console.print(_closing_lines(run))
    return run


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Hide what exists now from the garbage collector, which would keep walking all of torch."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _connect(config: Config, flower_grid: Grid | None) -> tuple[Experiment, Grid]:
    if config.engine == "batched":
        if config.fleet == "real":
            raise InputError('fleet: "real" needs SuperNodes; start it with flwr run')
        experiment = Experiment(config)
        return experiment, batched_grid(experiment)
    if flower_grid is None:
        raise InputError(
            'engine: "flower" runs under flwr run; to run it here, add --set engine=batched'
        )
    if config.fleet == "real" or (config.fleet == "auto" and not is_simulation(flower_grid)):
        return Experiment(config.model_copy(update={"fleet": "real"})), flower_grid
    node_ids = nodes_by_partition(flower_grid)
    if config.num_clients not in (0, len(node_ids)):
        raise InputError(
            f"num-clients is {config.num_clients}, but Flower has {len(node_ids)} nodes; "
            f"add --federation-config 'num-supernodes={config.num_clients}'"
        )
    experiment = Experiment(config.model_copy(update={"num_clients": len(node_ids)}))
    return experiment, fleet_grid(experiment, flower_grid, node_ids)


def _closing_lines(run: Run) -> str:
    summary, target = run.summary, run.config["target-accuracy"]
    clock = "wall" if run.config["fleet"] == "real" else "simulated"
    lines = [
        f"Accuracy {summary['final_accuracy']:.1%} after {summary['rounds']} rounds and "
        f"{summary['clock_s']:,.1f} {clock} seconds; {summary['lost_share']:.1%} of updates lost."
    ]
    if target:
        verdict = "missed" if summary["time_to_target_s"] is None else "reached"
        lines.append(f"The target of {target:.1%} was {verdict}.")
    return "\n".join([*lines, f"Results: {run.folder}"])
