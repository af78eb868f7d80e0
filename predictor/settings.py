"""Settings of the predictor."""

from typing import Literal

from pydantic import Field

from twins.settings import Settings


class PredictorSettings(Settings):
    rule: bool = False
    """Do without the network: a plan counts as sure if the twin expects it to fit the deadline with
    a tenth to spare."""
    features: Literal["full", "seven"] = "full"
    """`seven` is the paper's seven features alone; `full` adds the twin's estimates."""
    window: int = Field(8, ge=2, le=64)
    """States kept for each device (the paper's L)."""
    file: str = ""
    """A saved predictor to start from, instead of pre-training one."""
    pretrain: bool = True
    """Pre-train on the twins' rollouts; `false` starts from random weights."""
    fine_tune: bool = True
    """Keep learning from the outcomes of real rounds."""
    explain_rounds: int = Field(500, ge=0)
    """For how many of the last rounds `dtfl explain` can take a probability apart; 0 is none. Each
    keeps about 115 kB when 256 devices are polled."""
