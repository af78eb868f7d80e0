"""Runs a cell, in whichever process was given it."""

import traceback

from dtfl_flower.config.schema import Config, Values, make_config
from dtfl_flower.console import plain_console
from dtfl_flower.sweep.attempt import Attempt
from twins.base.errors import InputError
from twins.base.storage import WriteError


def run_attempt(values: Values, attempt: Attempt, cores: int = 1) -> str:
    """Run a cell. Return why it failed, or "" if it finished."""
    try:
        config = make_config(values)
        if config.engine == "flower":
            from dtfl_flower.sweep.pools.flower import run_through_flower

            run_through_flower(config, attempt, cores)
        else:
            _run_batched(config, attempt)
    except (Exception, SystemExit) as error:
        attempt.note(traceback.format_exc())
        plain = isinstance(error, InputError | WriteError)
        return str(error) if plain else f"{type(error).__name__}: {error}"
    return ""


def _run_batched(config: Config, attempt: Attempt) -> None:
    import torch

    from dtfl_flower.running.runner import run_config

    torch.set_num_threads(1)
    run_config(
        config,
        console=plain_console(quiet=True),
        out=attempt.run_folder,
        report=False,
        checkpoints=False,
    )
