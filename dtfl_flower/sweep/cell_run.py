"""Runs a cell, in whichever process was given it."""

import traceback

from dtfl_flower.config.schema import Values, make_config
from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.refereed import run_cell
from dtfl_flower.sweep.stopping import Rule
from twins.base.errors import InputError
from twins.base.storage import WriteError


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
