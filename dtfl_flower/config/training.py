"""Settings of local training."""

import math
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from dtfl_flower.config.references import is_reference
from twins.settings import Settings


class TrainingSettings(Settings):
    local_epochs: int = Field(1, ge=1)
    """Passes over its data that a device makes in a round."""
    local_steps: int = Field(0, ge=0)
    """The same number of steps for every device, in place of `local-epochs`; 0 is off."""
    batch_size: int = Field(32, ge=1)
    """Examples in a local step."""
    optimiser: Literal["sgd", "adamw"] = "sgd"
    """The local optimiser, which starts afresh each round."""
    learning_rate: float = Field(0.05, gt=0)
    """Step size of the local optimiser."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """Momentum of `sgd`. Under `adamw` it is the decay of the first moment, and 0 is 0.9."""
    weight_decay: float = Field(0.0, ge=0)
    """L2 penalty of `sgd`, or the decoupled decay of `adamw`."""
    clip_norm: float = Field(0.0, ge=0)
    """The greatest norm of a device's whole gradient in a local step; 0 is off."""
    schedule: Literal["constant", "cosine", "exponential"] = "constant"
    """How the learning rate falls from round to round."""
    schedule_rounds: int = Field(0, ge=0, validate_default=True)
    """The round in which the schedule reaches its floor, where it stays. 0 is
    `num-server-rounds`."""
    schedule_floor: float = Field(0.1, gt=0, le=1)
    """The share of the learning rate at which the schedule ends."""
    client: str = "plain"
    """The client's side of an algorithm: `plain`, `scaffold` or `module:callable`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where training and evaluation run; `auto` takes a GPU if there is one."""

    @field_validator("client")
    @classmethod
    def _check_client(cls, name: str) -> str:
        if name not in ("plain", "scaffold") and not is_reference(name):
            raise ValueError("it should be 'plain', 'scaffold' or module:callable")
        return name

    @field_validator("schedule_rounds")
    @classmethod
    def _fix_length(cls, rounds: int, info: ValidationInfo) -> int:
        """A run stores the length that it began with, so more rounds cannot bend its schedule."""
        if rounds or info.data.get("schedule", "constant") == "constant":
            return rounds
        if info.data.get("max_clock_s"):
            raise ValueError(
                "with max-clock-s the last round is not known, so a schedule needs schedule-rounds"
            )
        return int(info.data.get("num_server_rounds", 0))

    def rate_share(self, server_round: int) -> float:
        """Return the share of the learning rate that the schedule leaves. Round 1 has all of it."""
        if self.schedule == "constant":
            return 1.0
        done = min(max(server_round - 1, 0) / max(self.schedule_rounds - 1, 1), 1.0)
        if self.schedule == "exponential":
            return float(self.schedule_floor**done)
        return self.schedule_floor + (1 - self.schedule_floor) * (1 + math.cos(math.pi * done)) / 2
