"""The twins' latency and energy formulas: what some work would cost each device now."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twins.base.arrays import Bools, Floats, Ints
from twins.radio import Uplink
from twins.state import CPU_LOAD, LINK
from twins.store import TwinStore
from twins.work import Work, free_share, reserve_s, transfer_s

UNKNOWN_LINK_MBPS = 10.0
OUTAGE_MBPS = 0.01
OVERHEAD_SWINGS = 2.5
LINK_MEMORY = 0.4
LOAD_MEMORY = 0.75
REPORTED_LINK_VARIANCE = 0.15**2
UNREPORTED_LINK_VARIANCE = 1.5**2


@dataclass(frozen=True)
class Outlook:
    """Each device as its twin sees it now. Estimates are columns, to broadcast over plans."""

    devices: Ints
    sensors: Floats
    """[device, sample, sensor], oldest first."""
    pruning_history: Floats
    age_s: Floats
    link_mbps: Floats
    link_swing: Floats
    """Typical change of the logarithm of the link rate from one sample to the next."""
    link_variance: Floats
    log_idle_gflops: Floats
    gflops: Floats
    """Speed under the expected load."""
    speed_variance: Floats
    power_w: Floats
    miss_rate: Floats
    overhead_s: Floats
    overhead_swing_s: Floats
    memory_mb: Floats
    battery_wh: Floats
    """These two are NaN where the device has not said."""

    @cached_property
    def lead_s(self) -> Floats:
        """The time to allow for Flower's fixed cost per message, with room for its swings."""
        return self.overhead_s + OVERHEAD_SWINGS * self.overhead_swing_s

    @cached_property
    def untimed(self) -> Bools:
        """Real nodes whose overhead is known only from an empty message."""
        return (self.overhead_s > 0) & (self.overhead_swing_s == 0)

    def __getitem__(self, index: Any) -> "Outlook":
        return Outlook(*(getattr(self, field.name)[index] for field in fields(self)))


def _recent_mean(values: Floats, memory: float, default: float) -> Floats:
    """Average each row's known values, each older one counting `memory` times as much."""
    weights = memory ** np.arange(values.shape[1])[::-1] * ~np.isnan(values)
    total = weights.sum(1, keepdims=True)
    mean = (weights * np.nan_to_num(values)).sum(1, keepdims=True) / np.maximum(total, 1e-300)
    return np.where(total > 0, mean, default)


def outlook_of(twins: TwinStore, devices: Ints, now_s: float) -> Outlook:
    rows = twins.table[devices]
    sensors = rows["sensors"].astype(float)
    log_link = np.log(np.maximum(sensors[..., LINK], OUTAGE_MBPS))
    reported = _recent_mean(log_link, LINK_MEMORY, np.log(UNKNOWN_LINK_MBPS))
    prior_variance = np.where(
        np.isnan(log_link).all(1), UNREPORTED_LINK_VARIANCE, REPORTED_LINK_VARIANCE
    )
    load = _recent_mean(sensors[..., CPU_LOAD], LOAD_MEMORY, 0.0)
    log_idle_gflops = twins.log_gflops(devices)[:, None]
    return Outlook(
        devices=devices,
        sensors=sensors,
        pruning_history=rows["pruning_history"].astype(float),
        age_s=now_s - rows["time_s"][:, -1:],
        link_mbps=np.exp(reported + rows["log_link_factor"][:, None]),
        link_swing=_recent_mean(np.abs(np.diff(log_link)), 0.9, np.nan),
        link_variance=np.fmin(rows["link_variance"], prior_variance)[:, None],
        log_idle_gflops=log_idle_gflops,
        gflops=np.exp(log_idle_gflops) * free_share(load),
        speed_variance=rows["speed_variance"][:, None],
        power_w=twins.power_w(devices)[:, None],
        miss_rate=rows["miss_rate"][:, None],
        overhead_s=rows["overhead_s"][:, None],
        overhead_swing_s=rows["overhead_swing_s"][:, None],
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
        spare_s = (
            self.work.budget_s - self.before_computing_s - reserve_s(self.step_s, self.upload_s)
        )
        return np.minimum(self.work.steps, np.maximum(spare_s / (self.step_s + 1e-12) + 0.5, 1))

    @cached_property
    def expected_s(self) -> Floats:
        return self.transfer_s + self.expected_steps * self.step_s

    @cached_property
    def energy_j(self) -> Floats:
        return self.outlook.power_w * self.expected_s
