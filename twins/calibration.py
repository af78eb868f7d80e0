"""How twins learn speed, link rate, overhead and energy cost from finished and missed rounds.

Speed, link factor and overhead are Gaussian beliefs over logarithms, updated as in a Kalman filter.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtri

from twins.base.arrays import Floats
from twins.forecast import Forecast
from twins.store import TwinStore
from twins.work import reserve_s

SPEED_NOISE = 0.3**2
LINK_NOISE = 0.5**2
DRIFT = 0.03**2  # Keeps a belief from hardening, since hardware and habits change.
DROPOUT_CHANCE = 0.05
SMOOTHING = 0.3
LARGEST_SURPRISE = 5.0
OVERHEAD_DRIFT = 0.15
SPEED, LINK, OVERHEAD = range(3)
SPLITS = expit(np.linspace(-9, 9, 121))
"""The shares of the time outside computing that may have gone on transfers."""
LATTICE = ndtri((np.outer([1, 76, 671], np.arange(1021)) % 1021 + 0.5) / 1021)
"""Evenly spread draws from three standard normal distributions."""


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
    rows, overhead_s = twins.table[devices], outlook.overhead_s[:, 0]
    scale_s = np.where(overhead_s > 0, overhead_s, 1)
    overhead_doubt = np.minimum(outlook.overhead_variance[:, 0] / scale_s**2, 1) + OVERHEAD_DRIFT**2
    variance = np.stack(
        [outlook.speed_variance[:, 0] + DRIFT, outlook.link_variance[:, 0] + DRIFT, overhead_doubt]
    )
    noise = np.stack(np.broadcast_arrays(SPEED_NOISE, LINK_NOISE, 0 * scale_s))
    noise[OVERHEAD] = np.log1p(outlook.overhead_swing_s[:, 0] / scale_s) ** 2
    spread = variance + noise

    # How much longer than expected each part took, as a logarithm, and the doubt that is left.
    excess, left = _timed(forecast, measured, spread)
    if missed.any():
        excess[:, missed], left[:, missed] = _censored(forecast[missed], spread[:, missed])
    gain = variance / spread
    shift = gain * excess.clip(-LARGEST_SURPRISE, LARGEST_SURPRISE)
    variance -= gain**2 * np.maximum(spread - left, 0)

    rows["log_gflops"] = outlook.log_idle_gflops[:, 0] - shift[SPEED]
    rows["log_link_factor"] = outlook.log_link_factor[:, 0] - shift[LINK]
    again = ~np.isnan(rows["link_variance"])
    swing = np.sqrt(excess[LINK] ** 2 + missed * left[LINK])
    rows["link_swing"] = np.where(again, _smoothed(outlook.link_swing[:, 0], swing), np.nan)
    rows["speed_variance"], rows["link_variance"] = variance[:OVERHEAD]
    rows["timed_s"] = outlook.now_s[:, 0]

    rows["overhead_s"] = overhead_s * np.exp(shift[OVERHEAD])
    rows["overhead_variance"] = variance[OVERHEAD] * rows["overhead_s"] ** 2
    swing_s = outlook.overhead_swing_s[:, 0]
    # A first surprise was our ignorance, and not the delay's swing.
    swung_s = np.where(
        rows["overhead_swing_s"] > 0, overhead_s * np.abs(np.expm1(excess[OVERHEAD])), swing_s
    )
    rows["overhead_swing_s"] = np.where(missed, swing_s, _smoothed(swing_s, swung_s))

    power_w = measured.energy_j / np.maximum(measured.elapsed_s, 1e-9)
    rows["power_w"] = _smoothed(rows["power_w"], power_w)
    if not late:
        rows["miss_rate"] += SMOOTHING * (missed - rows["miss_rate"])
        rows["finished_rounds"] += ~missed
    rows["pruning_ratio"] = forecast.work.pruning_ratio[:, 0]
    twins.table[devices] = rows


def _smoothed(before: Floats, seen: Floats) -> Floats:
    """Either may be NaN, for unknown."""
    return np.where(np.isnan(before), seen, before + SMOOTHING * np.nan_to_num(seen - before))


def _timed(forecast: Forecast, measured: Measurements, spread: Floats) -> Floats:
    """Return the mean and the variance of each part's excess, for replies that came.

    The device times its computing. Of the transfers and the overhead only the sum is known, so each
    way of splitting it counts by its likelihood.
    """
    outlook, flops = forecast.outlook, forecast.work[:, 0].effort(np.nan_to_num(measured.steps))
    expected_s = np.stack(
        [flops / (outlook.gflops[:, 0] * 1e9), forecast.transfer_s[:, 0], outlook.overhead_s[:, 0]]
    )
    outside_s = np.maximum(measured.elapsed_s - measured.compute_s, expected_s[LINK] / 100)
    actual_s = np.stack([measured.compute_s, outside_s, outside_s])
    usable = (expected_s > 0) & (actual_s > 0)
    excess = np.log(np.where(usable, actual_s, 1) / np.where(usable, expected_s, 1))
    left = np.where(usable, 0, spread)

    both = usable[LINK] & usable[OVERHEAD]
    splits = excess[LINK:, both, None] + np.log([SPLITS, 1 - SPLITS])[:, None]
    log_weights = -(splits**2 / spread[LINK:, both, None]).sum(0) / 2
    weights = np.exp(log_weights - log_weights.max(-1, keepdims=True))
    excess[LINK:, both], left[LINK:, both] = _moments(splits, weights)
    return np.stack([excess, left])


def _censored(forecast: Forecast, spread: Floats) -> Floats:
    """As `_timed`, knowing only that the work outlasted the deadline or that the device left."""
    draws = np.sqrt(spread)[..., None] * LATTICE[:, None]
    speed, link, overhead = np.exp(draws)
    told, step_s = forecast.as_told, forecast.step_s * speed
    allowed_s = told.budget_s - told.told_lead_s - reserve_s(step_s, told.told_upload_s)
    compute_s = np.minimum(forecast.compute_s * speed, np.maximum(allowed_s + step_s / 2, step_s))
    total_s = compute_s + forecast.transfer_s * link + forecast.outlook.overhead_s * overhead
    weights = np.where(total_s > forecast.deadline_s, 1, DROPOUT_CHANCE)
    moments = _moments(draws, weights)
    # A part that takes no time has no blame, whatever the draws happen to say.
    parts_s = np.stack([forecast.compute_s, forecast.transfer_s, forecast.outlook.overhead_s])
    return np.where(parts_s[..., 0] > 0, moments, [0 * spread, spread])


def _moments(values: Floats, weights: Floats) -> Floats:
    weights = weights / weights.sum(-1, keepdims=True)
    mean = (weights * values).sum(-1)
    return np.stack([mean, (weights * (values - mean[..., None]) ** 2).sum(-1)])
