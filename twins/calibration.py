"""How twins learn speed, link rate and energy cost from finished and missed rounds.

Speed and link factor are Gaussian beliefs over logarithms, updated as in a Kalman filter.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from twins.forecast import Forecast
from twins.state import Floats
from twins.store import TwinStore

SPEED_NOISE = 0.3**2
LINK_NOISE = 0.5**2
DURATION_NOISE = 0.35**2
DRIFT = 0.03**2  # Keeps a belief from hardening, since hardware and habits change.
DROPOUT_CHANCE = 0.05
SMOOTHING = 0.3
LARGEST_SURPRISE = 5.0


@dataclass(frozen=True)
class Measurements:
    """One entry per invited device. NaN throughout if it missed the round, or where unreported."""

    elapsed_s: Floats
    """From invitation to reply, on the server's clock."""
    compute_s: Floats
    steps: Floats
    energy_j: Floats


def calibrate(twins: TwinStore, forecast: Forecast, measured: Measurements) -> None:
    """Update the twins from one round, given the single plan that each device was sent."""
    outlook, devices = forecast.outlook, forecast.outlook.devices
    missed = np.isnan(measured.elapsed_s)
    variance = np.stack([outlook.speed_variance[:, 0], outlook.link_variance[:, 0]]) + DRIFT
    shift, shrink = np.where(
        missed, _censored_step(forecast, variance), _measured_step(forecast, measured, variance)
    )
    rows = twins.table[devices]
    rows["log_gflops"] = twins.log_gflops(devices) + shift[0]
    rows["log_link_factor"] += shift[1]
    rows["speed_variance"], rows["link_variance"] = variance * (1 - shrink)

    power_w = measured.energy_j / np.maximum(measured.elapsed_s, 1e-9)
    smoothed_w = rows["power_w"] + SMOOTHING * np.nan_to_num(power_w - rows["power_w"])
    rows["power_w"] = np.where(np.isnan(smoothed_w), power_w, smoothed_w)
    rows["miss_rate"] += SMOOTHING * (missed - rows["miss_rate"])
    rows["finished_rounds"] += ~missed
    rows["pruning_ratio"] = forecast.work.pruning_ratio[:, 0]
    twins.table[devices] = rows


def _measured_step(forecast: Forecast, measured: Measurements, variance: Floats) -> Floats:
    """Return the shift of both means and the share by which both variances shrink."""
    flops = forecast.work[:, 0].flops(np.nan_to_num(measured.steps))
    expected_s = np.stack(
        [flops / (forecast.outlook.gflops[:, 0] * 1e9), forecast.transfer_s[:, 0]]
    )
    actual_s = np.stack([measured.compute_s, measured.elapsed_s - measured.compute_s])
    usable = (expected_s > 0) & (actual_s > 0)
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
    slack = np.log(forecast.deadline_s[:, 0] / total_s) / deviation
    density = (1 - DROPOUT_CHANCE) * np.exp(-(slack**2) / 2) / np.sqrt(2 * np.pi)
    hazard = density / (DROPOUT_CHANCE + (1 - DROPOUT_CHANCE) * ndtr(-slack))
    shrink = covariance**2 / variance / deviation**2 * hazard * (hazard - slack)
    return np.stack([-covariance / deviation * hazard, shrink.clip(0, 0.9)])
