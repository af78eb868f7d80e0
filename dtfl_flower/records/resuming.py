"""Checks that a folder can be resumed with a config, before anything in it is touched."""

from pathlib import Path

from dtfl_flower.config.schema import DEFAULTS, Config, Values, is_path, read_stored
from dtfl_flower.records.folder import require_unused
from twins.base.errors import InputError

CHECKPOINT = Path("checkpoint", "state.safetensors")
MAY_CHANGE = (
    "num-server-rounds",
    "target",
    "target-accuracy",
    "max-clock-s",
    "evaluate-every",
    "evaluate-devices",
    "fine-tune-steps",
    "checkpoint-every-s",
    "engine",
    "device",
    "data-dir",
    "out-dir",
    "resume",
    "tensorboard",
)
FIXED_CONTENTS = {
    "client-column": "client column",
    "fleet": "fleet file",
    "incentive.validation-data": "validation set",
}
"""The keys whose contents a resumed run must keep, and what checkpoints call them."""


def saved_values(folder: Path) -> Values:
    """Return a run's settings; none if it was stopped before it had written them."""
    if not (folder / "config.toml").exists():
        require_unused(folder)
        return {}
    return read_stored(folder / "config.toml")


def require_same_run(config: Config, folder: Path) -> None:
    """Name every setting that differs. A file may move: the checkpoint checks its contents."""
    if (folder / "summary.json").exists() and not (folder / CHECKPOINT).exists():
        raise InputError(f"{folder} is a finished run with no checkpoint to resume from")
    require_same_settings(config, saved_values(folder), folder)


def require_same_settings(config: Config, saved: Values, folder: Path) -> None:
    if not saved:
        return
    changes = [
        f"{key} was {then!r} and is now {now!r}"
        for key, now in config.values().items()
        if key not in MAY_CHANGE
        and (then := saved.get(key, DEFAULTS[key])) != now
        and not (is_path(key, then) and is_path(key, now))
        and not (key in ("num-clients", "link-sensor") and config.fleet == "real")
    ]
    if changes:
        raise InputError(f"cannot resume {folder} with other settings: {'; '.join(changes)}")
