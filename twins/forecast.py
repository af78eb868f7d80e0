"""The twins' latency and energy formulas: what some work would cost each device now."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twins.base.arrays import Bools, Floats, Ints
from twins.radio import Uplink
from twins.state import CPU_LOAD, LINK
from twins.store import TwinStore, typical
from twins.work import Work, free_share, reserve_s, transfer_s

UNKNOWN_LINK_MBPS = 10.0
OUTAGE_MBPS = 0.01
OVERHEAD_SWINGS = 2.5
LINK_MEMORY = 0.4
LOAD_MEMORY = 0.75
REPORTED_LINK_VARIANCE = 0.15**2
UNREPORTED_LINK_VARIANCE = 1.5**2
UNKNOWN_LINK_SWING = 0.6
LINK_MEMORY_S = 200.0
"""How long a timing speaks for a link whose logarithm swings by 1. On a steadier one, longer."""
UNTIMED_OVERHEAD_DOUBT = 0.7
LEAST_SWING, LEAST_SWING_S = 0.12, 0.1
LINK_CAUTION = 0.5
"""A device is told of transfers that are this many deviations longer than expected."""


@dataclass(frozen=True)
class Outlook:
    """Each device as its twin sees it now. Estimates are columns, to broadcast over plans."""

    devices: Ints
    sensors: Floats
    """[device, sample, sensor], oldest first."""
    pruning_history: Floats
    now_s: Floats
    age_s: Floats
    link_mbps: Floats
    log_link_factor: Floats
    link_swing: Floats
    """Typical change of the logarithm of the link rate from one sample or timing to the next."""
    link_variance: Floats
    log_idle_gflops: Floats
    gflops: Floats
    """Speed under the expected load."""
    speed_variance: Floats
    power_w: Floats
    miss_rate: Floats
    overhead_s: Floats
    overhead_variance: Floats
    overhead_swing_s: Floats
    memory_mb: Floats
    battery_wh: Floats
    """These two are NaN where the device has not said."""

    @cached_property
    def lead_s(self) -> Floats:
        """The time to allow for an exchange's fixed delay, with room for its swings."""
        return self.overhead_s + OVERHEAD_SWINGS * self.overhead_swing_s

    @property
    def links_known(self) -> Bools:
        return self.link_variance < UNREPORTED_LINK_VARIANCE

    def __getitem__(self, index: Any) -> "Outlook":
        return Outlook(*(getattr(self, field.name)[index] for field in fields(self)))


def _recent_mean(values: Floats, memory: float, default: float) -> Floats:
    """Average each row's known values, each older one counting `memory` times as much."""
    weights = memory ** np.arange(values.shape[1])[::-1] * ~np.isnan(values)
    total = weights.sum(1, keepdims=True)
    mean = (weights * np.nan_to_num(values)).sum(1, keepdims=True) / np.maximum(total, 1e-300)
    return np.where(total > 0, mean, default)


def _timed_links(twins: TwinStore, rows: NDArray[Any], now_s: float) -> Floats:
    """Return the factor, variance and swing of links that are known only from their transfers.

    One that was never timed is like those that were, and an old timing fades into that belief.
    """
    timed = ~np.isnan(twins.table["link_variance"])
    usual = typical(twins.table["log_link_factor"][timed], 0.0)
    usual_swing = typical(twins.table["link_swing"][timed], UNKNOWN_LINK_SWING)
    swing = (usual_swing + np.nan_to_num(rows["link_swing"], nan=usual_swing)) / 2
    age_s = np.fmax(now_s - rows["timed_s"], 0)
    kept = np.exp(-age_s * swing**2 / LINK_MEMORY_S) * ~np.isnan(rows["link_variance"])
    known = np.fmax(UNREPORTED_LINK_VARIANCE - rows["link_variance"], 0)
    factor = usual + kept * (rows["log_link_factor"] - usual)
    return np.stack([factor, UNREPORTED_LINK_VARIANCE - kept**2 * known, swing])[..., None]


def _overheads(twins: TwinStore, rows: NDArray[Any]) -> Floats:
    """Return the delays, their variances and their swings.

    Training may take longer to start than a query. A device that has only answered a query is taken
    to differ as those do that have trained, and to swing as they do.
    """
    timed, untimed = twins.table["overhead_swing_s"] > 0, rows["overhead_swing_s"] == 0
    seen_s, trips_s, swings_s = (
        twins.table[name][timed] for name in ("overhead_s", "round_trip_s", "overhead_swing_s")
    )
    overhead_s = rows["overhead_s"] * np.where(untimed, typical(seen_s / trips_s, 1.0), 1)
    variance = np.where(
        untimed, (UNTIMED_OVERHEAD_DOUBT * overhead_s) ** 2, rows["overhead_variance"]
    )
    usual_s = typical(swings_s / seen_s, 0.0) * overhead_s
    least_s = np.maximum(LEAST_SWING * overhead_s, LEAST_SWING_S * (overhead_s > 0))
    swing_s = np.maximum(np.where(untimed, usual_s, rows["overhead_swing_s"]), least_s)
    return np.stack([overhead_s, variance, swing_s])[..., None]


def outlook_of(twins: TwinStore, devices: Ints, now_s: float) -> Outlook:
    rows = twins.table[devices]
    sensors = rows["sensors"].astype(float)
    log_link = np.log(np.maximum(sensors[..., LINK], OUTAGE_MBPS))
    reported = _recent_mean(log_link, LINK_MEMORY, np.log(UNKNOWN_LINK_MBPS))
    beliefs = (
        rows["log_link_factor"][:, None],
        np.fmin(rows["link_variance"], REPORTED_LINK_VARIANCE)[:, None],
        _recent_mean(np.abs(np.diff(log_link)), 0.9, np.nan),
    )
    unreported = np.isnan(log_link).all(1, keepdims=True)
    factor, variance, swing = np.where(unreported, _timed_links(twins, rows, now_s), beliefs)
    overhead_s, overhead_variance, overhead_swing_s = _overheads(twins, rows)
    load = _recent_mean(sensors[..., CPU_LOAD], LOAD_MEMORY, 0.0)
    log_idle_gflops = twins.log_gflops(devices)[:, None]
    return Outlook(
        devices=devices,
        sensors=sensors,
        pruning_history=rows["pruning_history"].astype(float),
        age_s=now_s - rows["time_s"][:, -1:],
        now_s=np.full((len(rows), 1), now_s),
        link_mbps=np.exp(reported + factor),
        log_link_factor=factor,
        link_swing=swing,
        link_variance=variance,
        log_idle_gflops=log_idle_gflops,
        gflops=np.exp(log_idle_gflops) * free_share(load),
        speed_variance=rows["speed_variance"][:, None],
        power_w=twins.power_w(devices)[:, None],
        miss_rate=rows["miss_rate"][:, None],
        overhead_s=overhead_s,
        overhead_variance=overhead_variance,
        overhead_swing_s=overhead_swing_s,
        memory_mb=rows["memory_mb"][:, None],
        battery_wh=rows["battery_wh"][:, None],
    )


@dataclass(frozen=True)
class Forecast:
    """Expected times for [device, plan]."""

    outlook: Outlook
    work: Work
    uplink: Uplink
    deadline_s: Floats
    download_s: Floats
    compute_s: Floats
    """For all the steps asked, whether or not the device would stop before."""
    upload_s: Floats

    @classmethod
    def of(cls, outlook: Outlook, work: Work, uplink: Uplink, deadline_s: ArrayLike) -> "Forecast":
        return cls(
            outlook,
            work,
            uplink,
            np.broadcast_to(np.asarray(deadline_s, float), work.steps.shape),
            transfer_s(work.download_bytes, np.minimum(outlook.link_mbps, work.broadcast_mbps)),
            work.effort(work.steps) / (outlook.gflops * 1e9),
            transfer_s(work.upload_bytes, uplink.rate_mbps(outlook.link_mbps, work.share)),
        )

    def __getitem__(self, rows: Any) -> "Forecast":
        return Forecast.of(self.outlook[rows], self.work[rows], self.uplink, self.deadline_s[rows])

    @cached_property
    def transfer_s(self) -> Floats:
        return self.download_s + self.upload_s

    @cached_property
    def total_s(self) -> Floats:
        return self.transfer_s + self.compute_s

    @cached_property
    def before_computing_s(self) -> Floats:
        return self.outlook.lead_s + self.download_s

    @cached_property
    def as_told(self) -> Work:
        """The work, with the times that a device is told so that it can stop."""
        doubt = self.outlook.link_variance + np.nan_to_num(self.outlook.link_swing) ** 2
        caution = np.exp(LINK_CAUTION * np.sqrt(doubt))
        lead_s = self.outlook.lead_s + caution * self.download_s
        return replace(self.work, told_lead_s=lead_s, told_upload_s=caution * self.upload_s)

    @cached_property
    def turnaround_s(self) -> Floats:
        return self.outlook.lead_s + self.total_s

    @cached_property
    def working_s(self) -> Floats:
        """What the overhead leaves of the deadline, for transfers and computing."""
        return np.maximum(self.deadline_s - self.outlook.lead_s, 1e-9)

    @cached_property
    def step_s(self) -> Floats:
        return self.compute_s / np.maximum(self.work.steps, 1)

    @cached_property
    def least_compute_s(self) -> Floats:
        """The computing that the device does however late it runs."""
        return np.where(np.isfinite(self.work.budget_s), self.step_s, self.compute_s)

    @cached_property
    def expected_steps(self) -> Floats:
        """The steps that the device should take before it stops to upload."""
        told = self.as_told
        spare_s = told.budget_s - told.told_lead_s - reserve_s(self.step_s, told.told_upload_s)
        return np.minimum(self.work.steps, np.maximum(spare_s / (self.step_s + 1e-12) + 0.5, 1))

    @cached_property
    def expected_s(self) -> Floats:
        return self.transfer_s + self.expected_steps * self.step_s

    @cached_property
    def energy_j(self) -> Floats:
        return self.outlook.power_w * self.expected_s
