"""The work that an invitation asks of a device, and the rule for cutting it short."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twins.base.arrays import Bools, Floats, Ints

TRAINING_PASSES = 3  # A backward pass costs about two forward passes.
IDLE_FLOOR = 0.05
UPLOAD_MARGIN = 1.6
STEP_MARGIN = 1.5
DEFAULTS = {
    "forward_flops_per_sample": np.nan,
    **dict.fromkeys(("scoring_flops", "decoding_flops", "encoding_flops"), 0.0),
    "clock_share": 1.0,
    **dict.fromkeys(("broadcast_mbps", "gather_mbps"), np.inf),
    **dict.fromkeys(("told_lead_s", "told_upload_s", "band_free_s"), 0.0),
}


@dataclass(frozen=True)
class Work:
    """Arrays that broadcast together, with devices on the first axis."""

    download_bytes: NDArray[Any]
    upload_bytes: NDArray[Any]
    flops_per_sample: NDArray[Any]
    forward_flops_per_sample: NDArray[Any]
    """What scoring would take in place of those."""
    scoring_flops: Floats
    """Spent once, before the first step."""
    decoding_flops: NDArray[Any]
    encoding_flops: NDArray[Any]
    """For a compressed download and upload."""
    memory_bytes: NDArray[Any]
    pruning_ratio: Floats
    samples: NDArray[Any]
    """Examples that the device holds."""
    batch_size: NDArray[Any]
    steps: NDArray[Any]
    share: Floats
    budget_s: Floats
    """The device stops computing in time to reply within this; infinite if it never stops."""
    clock_share: Floats
    """The processor's frequency over its highest. Power goes with its cube."""
    broadcast_mbps: Floats
    """The download is no faster than this."""
    gather_mbps: Floats
    """The upload is no faster than this."""
    told_lead_s: Floats
    told_upload_s: Floats
    """What the device is told of the budget, which it cannot measure: how much goes on the delay
    and the download, and how much on the upload."""
    band_free_s: Floats
    """Where devices upload in turn, how long after dispatch this one may begin."""

    @classmethod
    def of(cls, **values: ArrayLike) -> "Work":
        """Build from scalars and arrays, broadcast to one shape."""
        values = {**DEFAULTS, **values}
        return cls(**dict(zip(values, np.broadcast_arrays(*values.values()), strict=True)))

    def __getitem__(self, index: Any) -> "Work":
        return Work(**{field.name: getattr(self, field.name)[index] for field in fields(self)})

    def flops(self, steps: ArrayLike) -> Floats:
        training = self.flops_per_sample * examples_in(steps, self.samples, self.batch_size)
        coding = self.decoding_flops + self.encoding_flops
        return training + self.scoring_flops * np.greater(steps, 0) + coding

    def effort(self, steps: ArrayLike) -> Floats:
        """Return the FLOPs that would take as long at the highest frequency."""
        return self.flops(steps) / self.clock_share


class Transfers(NamedTuple):
    """The fields of `Work` that decide how its bytes go."""

    download_bytes: NDArray[Any]
    upload_bytes: NDArray[Any]
    share: Floats
    broadcast_mbps: Floats
    gather_mbps: Floats


def steps_per_epoch(samples: ArrayLike, batch_size: ArrayLike) -> Ints:
    return np.ceil(np.divide(samples, batch_size)).astype(np.int64)


def examples_in(steps: ArrayLike, samples: ArrayLike, batch_size: ArrayLike) -> Floats:
    """Count the examples in the first `steps` steps; an epoch's last batch may be short."""
    epochs, rest = np.divmod(np.asarray(steps), np.maximum(steps_per_epoch(samples, batch_size), 1))
    return np.asarray(epochs * np.asarray(samples) + rest * np.asarray(batch_size), float)


def free_share(cpu_load: Floats) -> Floats:
    """Return the share of the processor that training gets. An unknown load counts as idle."""
    return np.maximum(IDLE_FLOOR, 1 - np.nan_to_num(cpu_load))


def transfer_s(size_bytes: ArrayLike, rate_mbps: ArrayLike) -> Floats:
    return np.asarray(size_bytes) * 8e-6 / np.maximum(rate_mbps, 1e-9)


def reserve_s(step_s: ArrayLike, upload_s: ArrayLike) -> Floats:
    """Return the time that a device wants in hand before it starts another step."""
    return STEP_MARGIN * np.asarray(step_s) + UPLOAD_MARGIN * np.asarray(upload_s)


def should_stop(
    computing_s: ArrayLike,
    steps: ArrayLike,
    lead_s: ArrayLike,
    upload_s: ArrayLike,
    budget_s: ArrayLike,
) -> Bools:
    """Say whether to upload now rather than take another step.

    Simulated and real devices both ask this after each step. They measure only their own computing,
    and are told the other times.
    """
    reserve = reserve_s(np.divide(computing_s, steps), upload_s)
    return np.asarray(np.add(lead_s, computing_s) + reserve > np.asarray(budget_s))
