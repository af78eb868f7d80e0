"""The Python API."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dtfl_flower.config.runnable import require_runnable
from dtfl_flower.config.schema import Config, flatten, make_config, read_config
from dtfl_flower.console import messages_to, plain_console
from dtfl_flower.records.folder import Run, require_unused
from dtfl_flower.records.resuming import saved_values
from twins.base.errors import InputError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


def load_config(source: ConfigSource = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Check a TOML file or a mapping of config keys, with `overrides` laid over it."""
    values = read_config(Path(source)) if isinstance(source, str | os.PathLike) else source or {}
    config = make_config({**flatten(values), **flatten(overrides or {})})
    require_runnable(config)
    return config


def run(
    source: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    quiet: bool = False,
    report: bool = True,
) -> Run:
    """Run a config on the batched engine and return its records. Bad input raises InputError.

    With `resume`, continue the run in `out`. Its own settings apply unless `source` is given.
    """
    folder, overrides = None if out is None else Path(out), flatten(overrides or {})
    if resume and folder is None:
        raise InputError("--resume needs --out, the folder of the run to continue")
    resumed = folder if resume else overrides.get("resume")
    if source is None and resumed:
        source = saved_values(Path(resumed))
        if not source and not overrides:
            raise InputError(f"{resumed} holds no run to resume")
    if resume and folder and folder.is_dir():
        overrides["resume"] = str(folder)
    config = load_config(source, overrides)
    if resume and folder:  # A run that was stopped before it made its folder starts from round 1.
        folder.mkdir(parents=True, exist_ok=True)
        config = config.model_copy(update={"resume": str(folder.resolve())})
    if folder and not config.resume:
        require_unused(folder)
    from dtfl_flower.running.runner import run_config

    console = plain_console(quiet=quiet)
    with messages_to(console):
        return run_config(config, console=console, out=folder, report=report)
