"""Takes a run through its rounds: when it evaluates, records, saves and stops."""

import math
from contextlib import ExitStack

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import Grid
from rich.console import Console

from dtfl_flower.evaluators import Scorer
from dtfl_flower.memory import steady_memory
from dtfl_flower.progress import RunProgress
from dtfl_flower.records.checkpoint import Checkpoint
from dtfl_flower.records.tensorboard import TensorBoardLog
from strategies.loop import RoundEnded, RoundStrategy


def run_rounds(
    strategy: RoundStrategy,
    grid: Grid,
    model: ArrayRecord,
    score: Scorer,
    checkpoint: Checkpoint,
    saves: bool,
    console: Console,
) -> ArrayRecord:
    recorder = checkpoint.recorder
    config, totals = recorder.config, recorder.totals
    first_round = totals.rounds + 1

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        out_of_time = 0 < config.max_clock_s <= checkpoint.channel.now_s()
        last = server_round == config.num_server_rounds or out_of_time
        due = server_round and (last or server_round % config.evaluate_every == 0)
        return score(arrays) if due else None

    def finished() -> bool:
        return totals.time_to_target_s is not None or 0 < config.max_clock_s <= totals.clock_s

    with ExitStack() as stack:
        progress = stack.enter_context(
            RunProgress(console, config.strategy, config.num_server_rounds)
        )
        stack.enter_context(steady_memory())
        board = TensorBoardLog(recorder.folder, first_round) if config.tensorboard else None
        if board:
            stack.callback(board.close)

        def on_round(event: RoundEnded) -> bool:
            progress.show(row := recorder.record(event))
            if board:
                board.add(row)
            if saves:
                checkpoint.save_if_due(event.arrays, config.checkpoint_every_s)
            return finished()

        if not finished():
            model = strategy.start(
                grid,
                model,
                config.num_server_rounds,
                timeout=math.inf,
                evaluate_fn=evaluate,
                on_round=on_round,
                first_round=first_round,
            ).arrays
    if saves:
        checkpoint.save(model)
    return model
