"""Settings of devices and of the synthetic state process."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """A frozen group of config keys, spelt with hyphens outside Python."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def part_of(cls, wider: "Settings") -> Self:
        """Take this group's keys out of a config that has more, as a cache key must."""
        return cls(**{name: getattr(wider, name) for name in cls.model_fields})


class HardwareSettings(Settings):
    """What simulated devices are made of."""

    gflops: float = Field(0.7, gt=0)
    """Idle training speed: the synthetic fleet's median, and a trace's where it gives none."""
    compute_w: float = Field(3.0, ge=0)
    """Power drawn while computing at the highest frequency."""
    max_ghz: float = Field(2.5, gt=0)
    """That frequency. At the share s of it, speed is s times as high and power s cubed."""
    transfer_w: float = Field(1.0, ge=0)
    """Power drawn while uploading."""
    receive_share: float = Field(1.0, ge=0)
    """Power drawn while downloading, as a share of that."""
    battery_wh: float = Field(10.0, gt=0)
    """Battery capacity. A real node's own takes its place."""
    memory_mb: float = Field(2048.0, gt=0)
    """Memory, before other work takes its share. A real node's own takes its place."""
    band_mhz: float = Field(10.0, gt=0)
    """The radio band, where rates follow from signal or distance."""

    @property
    def battery_j(self) -> float:
        return self.battery_wh * 3600


class SyntheticSettings(Settings):
    """The synthetic fleet."""

    radius_m: float = Field(800.0, ge=50)
    """Radius of the cell."""
    speed_m_s: float = Field(1.5, ge=0)
    """Typical speed of a moving device."""
    fading_db: float = Field(3.0, ge=0)
    """Deviation of fast fading, averaged over a telemetry interval."""
    gflops_spread: float = Field(0.6, ge=0)
    """Deviation of the logarithm of training speed between devices."""
    cpu_load: float = Field(0.53, ge=0, le=1)
    """Mean share of the processor that other work takes."""
    availability: float = Field(0.85, gt=0, le=1)
    """Mean share of the time that a device is online."""
    session_s: float = Field(300.0, ge=5)
    """How often a device may go offline or come back."""
    slow_devices: int = Field(0, ge=0)
    """How many of the first devices are also four times slower, with a signal 10 dB weaker."""


class SquareSettings(Settings):
    """The fleet of the hierarchy's paper: still, idle devices on mains power, in a square."""

    side_m: float = Field(500.0, ge=50)
    """Side of the square."""
    least_cycles: float = Field(1e4, gt=0)
    """Processor cycles to train on an example, whatever the model, on the best device."""
    most_cycles: float = Field(3e4, gt=0)
    """The same on the worst device. Devices are uniform in between."""
