"""A cell's run, on any engine: no report, no checkpoints, and perhaps a rule for stopping."""

from pathlib import Path
from typing import TYPE_CHECKING

from dtfl_flower.config.schema import Config
from dtfl_flower.console import plain_console
from dtfl_flower.sweep.stopping import Referee, Rule

if TYPE_CHECKING:
    from flwr.serverapp import Grid


def run_cell(config: Config, folder: Path, rule: Rule | None, grid: "Grid | None" = None) -> None:
    from dtfl_flower.running.runner import run_config

    referee = Referee(rule) if rule else None
    run_config(
        config,
        console=plain_console(quiet=grid is None),
        out=folder,
        flower_grid=grid,
        report=False,
        checkpoints=False,
        gives_up=referee.gives_up if referee else None,
    )
    if referee:
        referee.write_verdict(folder)
