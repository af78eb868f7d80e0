"""Settings of the baselines."""

from typing import Literal

from pydantic import Field

from twins.settings import Settings


class OverSelectionSettings(Settings):
    factor: float = Field(1.3, ge=1)
    """Devices invited for each update wanted."""


class OortSettings(Settings):
    preset: Literal["oort", "fedscale"] = "oort"
    """Whose defaults to use: those of Oort's own repository, or FedScale's."""
    percentile: float = Field(0.0, ge=0, le=100)
    """The starting percentile of durations above which a device is penalised; 0 is the preset's."""
    explore_by_speed: bool = True
    """Penalise untried devices whose telemetry says that they will be slow."""


class FedCsSettings(Settings):
    fraction: float = Field(0.1, gt=0, le=1)
    """Share of the online devices asked for their resources; at least `cohort-size` are."""
    time_share: float = Field(1.0, gt=0, le=1)
    """Share of the deadline that a device's estimated time must fit in."""
    uploads: Literal["sequential", "parallel"] = "parallel"
    """On a shared band, devices split it equally or take turns on all of it. With `strategy =
    "fedcs"` the default is `sequential`, as in the paper."""


class PowerOfChoiceSettings(Settings):
    factor: float = Field(2.0, ge=1)
    """Candidates drawn for each place (d / K)."""
    losses: Literal["polled", "reported"] = "polled"
    """Ask candidates for their loss (pow-d), or reuse the one last reported (rpow-d)."""
    poll_share: float = Field(0.33, gt=0)
    """The longest wait for the candidates' losses, as a share of the deadline."""


class ReflSettings(Settings):
    factor: float = Field(1.3, ge=1)
    """Devices invited, as a multiple of `cohort-size`."""
    target_ratio: float = Field(0.8, gt=0, le=1)
    """The round closes when this share of the invited devices has replied."""
    max_staleness: int = Field(5, ge=0)
    """Rounds for which a late update is still awaited."""


class HeteroFlSettings(Settings):
    """These also apply to `fedrolex`."""

    assignment: Literal["fitted", "fixed", "redrawn"] = "fitted"
    """Give each device the widest rate that should fit the deadline, or a random rate that it
    keeps, or a new random rate each round."""
    rates: int = Field(5, ge=1, le=10)
    """How many of the rates 1, 1/2, 1/4 ... are used."""
    masked_loss: bool = True
    """Zero the logits of classes that a device lacks, and ignore its weights for them."""
    scaling: float = Field(0.5, ge=0, le=1)
    """In training, activations are multiplied by the rate to the power of minus this. The source
    has 1, which diverges on a model without normalisation."""


class DropoutSettings(Settings):
    keep: float = Field(0.75, gt=0, le=1)
    """Share of each layer's units that a device trains."""
    scaling: float = Field(1.0, ge=0, le=1)
    """In training, activations are multiplied by `keep` to the power of minus this."""


class FedBuffSettings(Settings):
    buffer: int = Field(10, ge=1)
    """Updates in each server step. `cohort-size` devices train at once."""


class PyramidFlSettings(Settings):
    """The keys of `oort` apply too."""

    confidence: float = Field(1.0, ge=0, le=1)
    """Share of a device's idle time that is filled with more steps (beta)."""
    least_dropout: float = Field(0.1, ge=0, lt=1)
    """The chance that the device with the largest update leaves each tensor out of its upload."""
    most_dropout: float = Field(0.6, ge=0, lt=1)
    """The chance for the others rises towards this with their rank."""
    spares: bool = True
    """Invite all of Oort's 1.3 K choices and keep the first K replies; `false` invites only the K
    that are expected to be quickest."""


class FedBalancerSettings(Settings):
    """The keys of `oort` apply too."""

    window: int = Field(20, ge=1)
    """Rounds between changes of the loss threshold's ratio and the deadline's (w)."""
    threshold_step: float = Field(0.05, ge=0, le=1)
    """How far the loss threshold's ratio moves in a change (lss)."""
    deadline_step: float = Field(0.05, ge=0, le=1)
    """How far the deadline's ratio moves in a change (dss)."""
    hard_share: float = Field(1.0, ge=0.5, le=1)
    """Share of a device's chosen examples that are drawn from above the threshold (p)."""
    slack: float = Field(0.2, ge=0)
    """A round waits this share longer than the deadline that work is fitted to, since times are
    only estimates."""


class PiscesSettings(Settings):
    staleness_penalty: float = Field(0.5, ge=0, le=10)
    """Exponent of a device's recent staleness in its score (beta)."""
    staleness_bound: float = Field(1.0, gt=0)
    """The steps that the model may take while the slowest device works, as a multiple of
    `cohort-size` (b / C). A lower bound makes fewer and larger steps."""


class FlowerSettings(Settings):
    arguments: str = ""
    """Arguments of a Flower strategy class, as in a TOML inline table: `proximal_mu=0.1`."""
