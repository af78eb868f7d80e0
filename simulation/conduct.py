"""Settings of the simulated participants' conduct."""

from typing import Self

from pydantic import Field, model_validator

from twins.settings import Settings

BEHAVIOURS = ("honest", "inflating", "stalling", "free-riding", "mislabelling")


class ParticipantSettings(Settings):
    """In simulation. Devices in none of the four shares are honest."""

    inflating: float = Field(0.0, ge=0, le=1)
    """Share of the devices that report more than their cost."""
    stalling: float = Field(0.0, ge=0, le=1)
    """Share that hold their reply back, so that the server's clock bears out a higher cost."""
    free_riding: float = Field(0.0, ge=0, le=1)
    """Share that send the model back without training."""
    mislabelling: float = Field(0.0, ge=0, le=1)
    """Share that train on flipped labels: the last class for the first, and so on."""
    inflation: float = Field(2.0, ge=1)
    """The multiple of its cost that an inflating or stalling device aims for."""
    noise: float = Field(0.0, ge=0)
    """Deviation of the noise that a free rider adds to each weight."""
    adaptation: float = Field(0.0, ge=0, le=1)
    """The chance of copying another device's behaviour, if it made a mean payment more profit."""

    @property
    def shares(self) -> tuple[float, ...]:
        return self.inflating, self.stalling, self.free_riding, self.mislabelling

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if sum(self.shares) > 1 + 1e-9:
            raise ValueError("the shares of the behaviours should sum to at most 1")
        return self
