"""A run's checkpoint: one file, replaced atomically, that holds all that changes in a run."""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from dtfl_flower.config.migration import as_stored
from dtfl_flower.records.frozen_store import FrozenStore
from dtfl_flower.records.recorder import Recorder
from dtfl_flower.records.resuming import CHECKPOINT, require_same_settings
from dtfl_flower.tasks.models.frozen import Frozen
from strategies.channels.channel import Channel
from strategies.rounds.algorithm import Algorithm
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.snapshot import UnsavableError, capture, restore
from twins.base.storage import read_arrays, write_arrays

FORMAT_VERSION = 5


class Checkpoint:
    """`fingerprints` describes the model, data and fleet, which must not change on resuming."""

    STATE = ("model", "strategy", "channel", "recorder")

    def __init__(
        self,
        strategy: Algorithm,
        channel: Channel,
        recorder: Recorder,
        fingerprints: Callable[[], dict[str, str]],
        frozen: Frozen,
    ) -> None:
        self.strategy, self.channel, self.recorder = strategy, channel, recorder
        self.model: Arrays = {}
        self._path, self._fingerprint = recorder.folder / CHECKPOINT, fingerprints
        self._frozen = FrozenStore(frozen, recorder.folder)
        self._saved_s, self._warned = time.monotonic(), False

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return self._fingerprint()

    def save_if_due(self, model: Arrays, interval_s: float) -> None:
        if time.monotonic() - self._saved_s >= interval_s:
            self.save(model)

    def save(self, model: Arrays) -> None:
        self.model = model
        self.recorder.sync()
        arrays: Arrays = {}
        details: dict[str, Any] = {"fingerprints": self._fingerprints}
        details["settings"] = self.recorder.config.values()  # config.toml may be edited.
        details["frozen"] = self._frozen.save()
        try:
            details["state"] = capture(self, arrays)
        except UnsavableError as error:
            arrays, details["unsavable"] = {}, str(error)
            if not self._warned:
                logging.getLogger("dtfl").warning("This run cannot be resumed: %s.", error)
            self._warned = True
        write_arrays(self._path, "checkpoint", FORMAT_VERSION, arrays, details)
        self._saved_s = time.monotonic()
        self._tell_parts()

    def _tell_parts(self) -> None:
        for part in self.strategy.parts:
            part.saved()

    def load(self) -> Arrays | None:
        """Restore everything and return the model; None if no checkpoint was written yet."""
        if not self._path.exists():
            return None
        arrays, details = read_arrays(self._path, "checkpoint", FORMAT_VERSION)
        try:
            if "unsavable" in details:
                raise InputError(f"{self._path}: cannot resume, as {details['unsavable']}")
            config, folder = self.recorder.config, self.recorder.folder
            require_same_settings(config, as_stored(details.get("settings", {})), folder)
            for what, then in details["fingerprints"].items():
                if (now := self._fingerprints.get(what)) != then:
                    raise InputError(
                        f"cannot resume with another {what}: it was {then}, and is now {now}"
                    )
            state = _from_version_1(details["state"])
            restore(self, self._frozen.restore(details.get("frozen"), state, arrays), arrays)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{self._path}: the checkpoint does not fit this run ({error!r})"
            ) from error
        self._tell_parts()
        return self.model


def _from_version_1(state: Any) -> Any:
    """There, `api = "fit"` wrapped the strategy in another, and `twin`'s planner held growth."""
    strategy = state["object"]["strategy"]
    strategy = state["object"]["strategy"] = strategy["object"].get("strategy", strategy)
    planner = strategy["object"].get("planner")
    if "growth" not in strategy["object"] and "foresight" in (
        own := (planner or {}).get("object", ())
    ):
        strategy["object"]["growth"] = own.pop("growth")
    return state
