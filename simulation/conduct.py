"""Settings of the simulated participants' conduct."""

from typing import Self

from pydantic import Field, model_validator

from twins.settings import Settings

BEHAVIOURS = ("honest", "inflating", "stalling", "free-riding", "mislabelling")


class ParticipantSettings(Settings):
    """In simulation. Devices with none of the four misbehaviours are honest."""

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
    cannot_shrink: float = Field(0.0, ge=0, le=1)
    """Share that pad a sub-model and train at the whole model's cost, saving only transfer."""
    cannot_limit_steps: float = Field(0.0, ge=0, le=1)
    """Share that train for `local-epochs`, whatever steps they are asked for."""
    cannot_stop_early: float = Field(0.0, ge=0, le=1)
    """Share that ignore the time budget. With equal shares, the same devices lack each ability."""

    @property
    def unable(self) -> tuple[float, ...]:
        return self.cannot_shrink, self.cannot_limit_steps, self.cannot_stop_early

    @property
    def shares(self) -> tuple[float, ...]:
        return self.inflating, self.stalling, self.free_riding, self.mislabelling

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if sum(self.shares) > 1 + 1e-9:
            raise ValueError("the shares of the behaviours should sum to at most 1")
        return self
