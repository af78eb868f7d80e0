"""How twins learn speed, link rate, overhead and energy cost from finished and missed rounds.

Speed and link factor are Gaussian beliefs over logarithms, updated as in a Kalman filter.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from twins.base.arrays import Floats
from twins.forecast import Forecast
from twins.store import TwinStore

SPEED_NOISE = 0.3**2
LINK_NOISE = 0.5**2
DURATION_NOISE = 0.35**2
DRIFT = 0.03**2  # Keeps a belief from hardening, since hardware and habits change.
DROPOUT_CHANCE = 0.05
SMOOTHING = 0.3
LARGEST_SURPRISE = 5.0
OVERHEAD_DRIFT = 0.15
FRESH_GAIN = 0.8
LEAST_SWING = 0.12


@dataclass(frozen=True)
class Measurements:
    """One entry per invited device. NaN throughout if it missed the round, or where unreported."""

    elapsed_s: Floats
    """From invitation to reply, on the server's clock."""
    compute_s: Floats
    steps: Floats
    energy_j: Floats


def calibrate(
    twins: TwinStore, forecast: Forecast, measured: Measurements, late: bool = False
) -> None:
    """Update the twins from one round, given the single plan that each device was sent.

    `late` measurements belong to rounds that were already counted as missed.
    """
    outlook, devices = forecast.outlook, forecast.outlook.devices
    missed = np.isnan(measured.elapsed_s)
    variance = np.stack([outlook.speed_variance[:, 0], outlook.link_variance[:, 0]]) + DRIFT
    rows = twins.table[devices]
    transfer_s, link_share = _calibrate_overhead(rows, forecast, measured, variance[1])
    seen = _measured_step(forecast, measured, transfer_s, variance)
    seen[1, 1] *= link_share
    shift, shrink = np.where(missed, _censored_step(forecast, variance), seen)
    rows["log_gflops"] = outlook.log_idle_gflops[:, 0] + shift[0]
    rows["log_link_factor"] += shift[1]
    rows["speed_variance"], rows["link_variance"] = variance * (1 - shrink)

    power_w = measured.energy_j / np.maximum(measured.elapsed_s, 1e-9)
    smoothed_w = rows["power_w"] + SMOOTHING * np.nan_to_num(power_w - rows["power_w"])
    rows["power_w"] = np.where(np.isnan(smoothed_w), power_w, smoothed_w)
    if not late:
        rows["miss_rate"] += SMOOTHING * (missed - rows["miss_rate"])
        rows["finished_rounds"] += ~missed
    rows["pruning_ratio"] = forecast.work.pruning_ratio[:, 0]
    twins.table[devices] = rows


def _calibrate_overhead(
    rows: NDArray[Any], forecast: Forecast, measured: Measurements, link_variance: Floats
) -> tuple[Floats, Floats]:
    """Split the time spent outside computing between overhead and transfers, by their uncertainty.

    Return the time that transfers took, and how much of the surprise was theirs.
    """
    overhead_s, swing_s = rows["overhead_s"].copy(), rows["overhead_swing_s"].copy()
    expected_s, missed = forecast.transfer_s[:, 0], np.isnan(measured.elapsed_s)
    surprise_s = measured.elapsed_s - np.nan_to_num(measured.compute_s) - overhead_s - expected_s
    doubt = rows["overhead_variance"] + (OVERHEAD_DRIFT * overhead_s) ** 2
    link_doubt = expected_s**2 * link_variance
    total = np.maximum(doubt + link_doubt + swing_s**2, 1e-300)
    gain, link_share = doubt / total, link_doubt / total

    # A miss says only that it took longer than the deadline: go halfway, and expect to be wrong.
    unused_s = np.maximum(forecast.deadline_s[:, 0] - overhead_s - forecast.expected_s[:, 0], 0)
    moved_s = np.where(missed, (overhead_s > 0) * unused_s / 2, gain * surprise_s)
    rows["overhead_s"] = np.maximum(overhead_s + moved_s, overhead_s / 10)
    rows["overhead_variance"] = np.where(missed, doubt + (2 * moved_s) ** 2, doubt * (1 - gain))
    swung_s = np.where(missed, swing_s, np.abs(surprise_s) * (1 - link_share))
    least_s = LEAST_SWING * rows["overhead_s"]
    afresh = ~missed & (gain > FRESH_GAIN)  # The surprise was our ignorance, not the node's swing.
    smoothed_s = np.where(afresh, 0, swing_s + SMOOTHING * (swung_s - swing_s))
    rows["overhead_swing_s"] = np.maximum(smoothed_s, least_s)
    return expected_s + link_share * surprise_s, link_share


def _measured_step(
    forecast: Forecast, measured: Measurements, transfer_s: Floats, variance: Floats
) -> Floats:
    """Return the shift of both means and the share by which both variances shrink."""
    flops = forecast.work[:, 0].effort(np.nan_to_num(measured.steps))
    expected_s = np.stack(
        [flops / (forecast.outlook.gflops[:, 0] * 1e9), forecast.transfer_s[:, 0]]
    )
    actual_s = np.stack([measured.compute_s, np.maximum(transfer_s, expected_s[1] / 100)])
    usable = (expected_s > 0) & (actual_s > 0) & ~np.isnan(measured.compute_s)
    surprise = np.log(np.where(usable, expected_s, 1) / np.where(usable, actual_s, 1))
    gain = usable * variance / (variance + np.array([[SPEED_NOISE], [LINK_NOISE]]))
    return np.stack([gain * surprise.clip(-LARGEST_SURPRISE, LARGEST_SURPRISE), gain])


def _censored_step(forecast: Forecast, variance: Floats) -> Floats:
    """As `_measured_step`, knowing only that the work outlasted the deadline or the device left.

    This matches the moments of the truncated Gaussian over the logarithm of the duration. Speed
    and link take the blame in proportion to their part of the time and to their uncertainty.
    """
    parts_s = np.stack([forecast.least_compute_s[:, 0], forecast.transfer_s[:, 0]])
    total_s = np.maximum(parts_s.sum(0), 1e-9)
    covariance = variance * parts_s / total_s
    deviation = np.sqrt((covariance * parts_s / total_s).sum(0) + DURATION_NOISE)
    slack = (
        np.log(
            np.maximum(forecast.deadline_s - forecast.outlook.overhead_s, total_s[:, None] / 1e3)[
                :, 0
            ]
            / total_s
        )
        / deviation
    )
    density = (1 - DROPOUT_CHANCE) * np.exp(-(slack**2) / 2) / np.sqrt(2 * np.pi)
    hazard = density / (DROPOUT_CHANCE + (1 - DROPOUT_CHANCE) * ndtr(-slack))
    shrink = covariance**2 / variance / deviation**2 * hazard * (hazard - slack)
    return np.stack([-covariance / deviation * hazard, shrink.clip(0, 0.9)])
