"""Runs a cell, in whichever process was given it."""

import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from dtfl_flower.config.schema import Config, Values, make_config
from dtfl_flower.console import plain_console
from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.stopping import Referee, Rule
from twins.base.errors import InputError
from twins.base.storage import WriteError

if TYPE_CHECKING:
    from flwr.serverapp import Grid


def run_attempt(values: Values, attempt: Attempt, cores: int = 1, rule: Rule | None = None) -> str:
    """Run a cell. Return why it failed, or "" if it finished."""
    try:
        config = make_config(values)
        if config.engine == "flower":
            from dtfl_flower.sweep.pools.flower import run_through_flower

            run_through_flower(config, attempt, cores, rule)
        else:
            import torch

            torch.set_num_threads(1)
            run_cell(config, attempt.run_folder, rule)
    except (Exception, SystemExit) as error:
        attempt.note(traceback.format_exc())
        plain = isinstance(error, InputError | WriteError)
        return str(error) if plain else f"{type(error).__name__}: {error}"
    return ""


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
