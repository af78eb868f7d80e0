"""Turns what the twins know, and the plans under consideration, into the network's input."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twins.base.arrays import Floats
from twins.forecast import OUTAGE_MBPS, Forecast
from twins.settings import HardwareSettings
from twins.state import BATTERY, CHARGING, CPU_LOAD, DISTANCE, LINK, MEMORY_LOAD, SNR

MEASURED = ("bandwidth", "network", "distance", "cpu_load", "memory_load", "battery")
SEVEN = (*MEASURED, "pruning_ratio", *(f"{name}_missing" for name in MEASURED))
ESTIMATES = (
    "time_over_deadline",
    "expected_time_over_deadline",
    "least_time_over_deadline",
    "transfer_over_deadline",
    "step_over_deadline",
    "stops_in_time",
    "deadline",
    "link_trend",
    "link_swing",
    "link_doubt",
    "speed_doubt",
    "miss_rate",
    "age",
    "energy_over_battery",
    "memory_over_free",
)
FEATURES = {"seven": SEVEN, "full": SEVEN + ESTIMATES}
WITH_HISTORY = len(MEASURED) + 1
"""Earlier steps hold only this many features, and the flags that follow from them."""

Floats32 = NDArray[np.float32]


@dataclass(frozen=True)
class Inputs:
    """The first L - 1 steps once for each device, and the last step once for each plan."""

    history: Floats32
    """[device, L - 1, feature]; NaN where a value is missing."""
    last: Floats32
    """[device, plan, feature]."""

    def sequences(self) -> Floats32:
        """Return [device, L, feature] for each device's only plan."""
        return np.concatenate([self.history, self.last], axis=1)


def encode(forecast: Forecast, feature_set: str, hardware: HardwareSettings) -> Inputs:
    """Put each plan's bandwidth and pruning ratio into the last step of its device's history."""
    outlook, work = forecast.outlook, forecast.work
    past, now = outlook.sensors[:, :-1], outlook.sensors[:, -1:]
    history = _seven(past, past[..., LINK], outlook.pruning_history[:, :-1])
    last = _seven(now, forecast.uplink.rate_mbps(now[..., LINK], work.share), work.pruning_ratio)
    if feature_set == "full":
        last += _estimates(forecast, hardware)
    return Inputs(
        _stack(history, past.shape[:2], len(last)), _stack(last, work.steps.shape, len(last))
    )


def with_history(history: Floats32, last: Floats32) -> Floats32:
    """Return [L, feature], from [L - 1, WITH_HISTORY] and the last step [1, feature]."""
    earlier = np.full((len(history), last.shape[1]), np.nan, np.float32)
    earlier[:, : len(SEVEN)] = np.hstack([history, np.isnan(history[:, : len(MEASURED)])])
    return np.concatenate([earlier, last])


def _stack(columns: list[Floats], shape: tuple[int, ...], width: int) -> Floats32:
    stacked = np.full((width, *shape), np.nan, np.float32)
    for index, column in enumerate(columns):
        stacked[index] = column
    return np.moveaxis(stacked, 0, -1)


def _seven(sensors: Floats, bandwidth_mbps: Floats, pruning_ratio: Floats) -> list[Floats]:
    measured = [
        np.log(np.maximum(bandwidth_mbps, OUTAGE_MBPS / 100)),
        sensors[..., SNR].clip(-40, 60),
        np.log(sensors[..., DISTANCE].clip(10, 2e4)),
        sensors[..., CPU_LOAD],
        sensors[..., MEMORY_LOAD],
        sensors[..., BATTERY],
    ]
    return [*measured, pruning_ratio, *(np.isnan(column).astype(float) for column in measured)]


def _log_ratio(part: Floats, whole: Floats, limit: float = 4.0) -> Floats:
    return np.log(np.maximum(part, 1e-12) / np.maximum(whole, 1e-12)).clip(-limit, limit / 2)


def _estimates(forecast: Forecast, hardware: HardwareSettings) -> list[Floats]:
    outlook, deadline_s = forecast.outlook, forecast.working_s
    now = outlook.sensors[:, -1:]
    on_mains = np.isnan(now[..., BATTERY]) | (now[..., CHARGING] == 1)
    full_j = np.nan_to_num(outlook.battery_wh * 3600, nan=hardware.battery_j)
    battery_j = np.where(on_mains, np.inf, now[..., BATTERY] * full_j)
    memory_mb = np.nan_to_num(outlook.memory_mb, nan=hardware.memory_mb)
    free_bytes = memory_mb * 2**20 * (1 - np.nan_to_num(now[..., MEMORY_LOAD]))
    return [
        _log_ratio(forecast.total_s, deadline_s),
        _log_ratio(forecast.expected_s, deadline_s),
        _log_ratio(forecast.transfer_s + forecast.least_compute_s, deadline_s),
        _log_ratio(forecast.transfer_s, deadline_s),
        _log_ratio(forecast.step_s, deadline_s),
        np.isfinite(forecast.work.budget_s).astype(float),
        np.log(deadline_s.clip(0.3, 120)),
        _log_ratio(now[..., LINK], outlook.link_mbps),
        np.sqrt(outlook.link_swing.clip(0, 3)),
        np.sqrt(outlook.link_variance),
        np.sqrt(outlook.speed_variance),
        outlook.miss_rate,
        np.log1p(outlook.age_s.clip(0, 120)),
        (forecast.energy_j / np.maximum(battery_j, 1e-9)).clip(0, 2),
        (forecast.work.memory_bytes / np.maximum(free_bytes, 1)).clip(0, 2),
    ]
