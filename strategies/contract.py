"""What the server and a device say to each other.

Both of Flower's APIs carry flat dictionaries of scalars beside the arrays, so each part of the
contract is a dataclass whose fields become hyphenated keys. A field left at None is not sent.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

ARRAYS, CONFIG, METRICS, REPORT = "arrays", "config", "metrics", "report"
KEPT_WEIGHTS = "kept-weights"
"""In a reply pruned after training: the array of packed bits that says which weights are sent."""
HELD_CLASSES = "held-classes"
"""In a reply trained on its own classes only: the array that says which those are."""
MAX_EXAMPLES = 10**8
LARGEST_REPORT = 1e12

Scalar = bool | int | float | str | bytes


class UnusableReplyError(Exception):
    """A reply that breaks the contract. It is recorded and left out."""


class _Scalars:
    def to_scalars(self) -> dict[str, Any]:
        return {k.replace("_", "-"): v for k, v in vars(self).items() if v is not None}

    @classmethod
    def from_scalars(cls, scalars: Mapping[str, Any]) -> Self:
        named = ((key.replace("-", "_"), value) for key, value in scalars.items())
        return cls(**{name: value for name, value in named if name in cls.__annotations__})


@dataclass(frozen=True)
class Instruction(_Scalars):
    """Sent with the arrays. Flower's own strategies send only the round, or `proximal-mu` too."""

    server_round: int = 0
    local_steps: int | None = None
    """None asks for the device's `local-epochs`."""
    mask: bytes | None = None
    """Which units the arrays hold (see `Mask`); None for the whole model."""
    activation_scaling: float | None = None
    pruning_ratio: float | None = None
    """Train the whole model, then leave this share of the weights out of the reply."""
    bandwidth_share: float | None = None
    time_budget_s: float | None = None
    """Stop computing in time to reply within this long of the invitation."""
    proximal_mu: float | None = None
    own_classes_only: bool | None = None


@dataclass(frozen=True)
class Report(_Scalars):
    """What a device says about its work. All of it is optional, and none of it is trusted."""

    local_steps: int | None = None
    loss: float | None = None
    squared_loss: float | None = None
    """The moving average of squared per-sample losses that Oort ranks by."""
    compute_s: float | None = None
    energy_j: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (
                type(value) in (int, float) and 0 <= value < LARGEST_REPORT
            ):
                raise UnusableReplyError(f"it reports {name} = {str(value)[:40]}")


@dataclass(frozen=True)
class Update:
    """A device's answer to an invitation."""

    arrays: ArrayRecord
    num_examples: int
    report: Report

    def __post_init__(self) -> None:
        count = self.num_examples
        if type(count) not in (int, float) or not 0 <= count <= MAX_EXAMPLES:
            raise UnusableReplyError(f"it claims {str(count)[:40]} examples")

    def to_content(self) -> RecordDict:
        """Lay the reply out as Flower's strategies expect: one ArrayRecord, one MetricRecord."""
        metrics = {"num-examples": self.num_examples, "train_loss": self.report.loss or 0.0}
        return RecordDict(
            {
                ARRAYS: self.arrays,
                METRICS: MetricRecord(dict(metrics)),
                REPORT: ConfigRecord(self.report.to_scalars()),
            }
        )

    @classmethod
    def from_content(cls, content: RecordDict) -> "Update":
        arrays, metrics = content.get(ARRAYS), content.get(METRICS)
        report = content.get(REPORT, ConfigRecord())
        if not (isinstance(arrays, ArrayRecord) and isinstance(metrics, MetricRecord)):
            raise UnusableReplyError(f"it lacks the records {ARRAYS!r} and {METRICS!r}")
        count: Any = metrics.get("num-examples")
        return cls(
            arrays, count, Report.from_scalars({"loss": metrics.get("train_loss"), **report})
        )


def kept_weight_count(weights: int, pruning_ratio: float) -> int:
    return math.ceil(round(weights * (1 - pruning_ratio), 6))
