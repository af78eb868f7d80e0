"""Settings of local training."""

from typing import Literal

from pydantic import Field

from twins.settings import Settings


class TrainingSettings(Settings):
    local_epochs: int = Field(1, ge=1)
    """Passes over its data that a device makes in a round."""
    batch_size: int = Field(32, ge=1)
    """Examples in a local step."""
    learning_rate: float = Field(0.05, gt=0)
    """Step size of local SGD."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """Momentum of local SGD, which starts from zero each round."""
    weight_decay: float = Field(0.0, ge=0)
    """L2 penalty of local SGD."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where training and evaluation run; `auto` takes a GPU if there is one."""
