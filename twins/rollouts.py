"""Rounds that the twins play among themselves, to pre-train the predictor.

Each world draws its own radio, delay, hardware, churn and sensors, so no fleet that a run meets
has been seen before. The twins of a world start ignorant and calibrate as they would in a run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twins.base.arrays import Bools, Floats
from twins.base.streams import stream
from twins.calibration import Measurements, calibrate
from twins.forecast import Forecast, Outlook, outlook_of
from twins.integrator import Fate, execute
from twins.process import CongestedProcess
from twins.radio import Uplink
from twins.settings import HardwareSettings, SyntheticSettings
from twins.state import LINK, SENSORS, StateProcess, Telemetry, recent_sensors
from twins.store import TwinStore
from twins.work import Work

# Seeds of runs are smaller, so no run's synthetic fleet is a world of pre-training.
FIRST_WORLD_SEED = 2**31
SENSING_WORLDS, INSTANT_WORLDS = 0.3, 0.15
SENSOR_ABSENCE = (0.08, 0.3, 0.3, 0.15, 0.15, 0.25, 0.25)

PlanSampler = Callable[[np.random.Generator, Outlook, Uplink], Forecast]


@dataclass(frozen=True)
class Trial:
    forecast: Forecast
    finished: Bools


def log_uniform(rng: np.random.Generator, low: float, high: float, count: int) -> Floats:
    return np.exp(rng.uniform(np.log(low), np.log(high), (count, 1)))


def any_plans(rng: np.random.Generator, outlook: Outlook, uplink: Uplink) -> Forecast:
    """Draw work of any size, with transfers and computing that are near the deadline's scale."""
    count = len(outlook.devices)
    working_s = log_uniform(rng, 0.3, 120, count)
    deadline_s = outlook.lead_s + working_s
    share = log_uniform(rng, 0.005, 1, count)
    steps = log_uniform(rng, 1, 48, count).round().astype(np.int64)
    upload_s = working_s * log_uniform(rng, 0.02, 1.6, count)
    upload_bytes = upload_s * uplink.rate_mbps(outlook.link_mbps, share) * 1e6 / 8
    stops = rng.random((count, 1)) < 0.6
    compute_s = working_s * log_uniform(rng, 0.03, 1.5, count) * np.where(stops, 3, 1)
    work = Work.of(
        download_bytes=upload_bytes,
        upload_bytes=upload_bytes,
        flops_per_sample=compute_s * outlook.gflops * 1e9 / steps,
        memory_bytes=log_uniform(rng, 1e5, 8e8, count),
        pruning_ratio=rng.uniform(-0.3, 0.95, (count, 1)).clip(0),
        samples=1,
        batch_size=1,
        steps=steps,
        share=share,
        budget_s=np.where(stops, deadline_s, np.inf),
    )
    return Forecast.of(outlook, work, uplink, deadline_s)


def play_rounds(
    process: StateProcess,
    num_devices: int,
    uplink: Uplink,
    hardware: HardwareSettings,
    *,
    window: int,
    rounds: int,
    rng: np.random.Generator,
    sample_plans: PlanSampler = any_plans,
    hidden_sensors: Bools | None = None,
    delay_s: float = 0.0,
    delay_swing: float = 0.0,
    link_sensor: bool = True,
) -> Iterator[Trial]:
    """Invite every online device with a random plan, `rounds` times, and see who finishes.

    Without a `link_sensor`, each has one new reading a round, which may be a minute old.
    """
    twins, now_s = TwinStore(window), 0.0
    everyone, known = np.arange(num_devices), np.zeros(num_devices, bool)
    for _ in range(rounds):
        now_s += log_uniform(rng, 5, 400, 1).item()
        devices = everyone[process.online_at(everyone, now_s)]
        if not len(devices):
            continue
        time_s, sensors = recent_sensors(process, devices, now_s, window)
        if not link_sensor:
            time_s = now_s - rng.uniform(0, 60, (len(devices), 1)).clip(max=now_s - 1) ** 2 / 60
            sensors = process.states_at(devices, time_s).sensors.copy()
            sensors[..., LINK] = np.nan
        if hidden_sensors is not None:
            sensors = np.where(hidden_sensors[devices, -time_s.shape[1] :], np.nan, sensors)
        own_s = process.states_at(devices, np.full((len(devices), 1), now_s)).latency_s
        delays_s = np.ravel(np.nan_to_num(own_s, nan=delay_s)) * rng.lognormal(
            0, delay_swing, (2, len(devices))
        )
        round_trip_s = np.where(known[devices] | (delays_s[0] == 0), np.nan, delays_s[0])
        known[devices] = True
        twins.observe(Telemetry(devices, time_s, sensors, np.ones(len(devices)), round_trip_s))
        now_s += rng.exponential(20) if rng.random() < 0.15 else 0.2  # Readings can be stale.
        forecast = sample_plans(rng, outlook_of(twins, devices, now_s), uplink)
        deadline_s = forecast.deadline_s[:, 0]
        job = devices, now_s, forecast.as_told[:, 0], deadline_s
        run = execute(process, *job, forecast.uplink, hardware, delay_s=delays_s[1])
        finished = run.fate == Fate.COMPLETED
        yield Trial(forecast, finished)
        seen = replace(run, downloaded_s=np.where(finished, run.downloaded_s, np.nan))
        measured = (
            seen.ended_s,
            seen.computed_s - seen.downloaded_s,
            seen.steps,
            seen.energy_j(deadline_s, hardware) * (1 if link_sensor else np.nan),
        )
        calibrate(twins, forecast, Measurements(*np.where(finished, measured, np.nan)))


def rollouts(
    seed: int, worlds: int, window: int, sample_plans: PlanSampler = any_plans, **network: Any
) -> Iterator[Trial]:
    """Play about 1,500 invitations in each of `worlds` random synthetic worlds.

    `network` fixes arguments of `play_rounds` that each world would otherwise draw.
    """
    num_devices = 230
    for world in range(worlds):
        rng = stream(seed, "rollout", world)
        hardware = HardwareSettings(
            gflops=log_uniform(rng, 0.2, 3, 1).item(), band_mhz=log_uniform(rng, 2, 40, 1).item()
        )
        settings = SyntheticSettings(
            radius_m=log_uniform(rng, 400, 2000, 1).item(),
            speed_m_s=log_uniform(rng, 0.3, 15, 1).item(),
            fading_db=rng.uniform(0.3, 4),
            gflops_spread=rng.uniform(0.2, 0.9),
            cpu_load=rng.uniform(0.1, 0.65),
            availability=rng.uniform(0.7, 1),
            session_s=log_uniform(rng, 150, 3000, 1).item(),
        )
        hidden = rng.random((num_devices, 1, len(SENSORS))) < SENSOR_ABSENCE
        known_samples = np.where(rng.random(num_devices) < 0.2, rng.integers(1, window + 1), window)
        too_old = np.arange(window)[::-1, None] >= known_samples[:, None, None]
        drawn: dict[str, Any] = {
            "delay_s": log_uniform(rng, 0.05, 10, 1).item() * (rng.random() > INSTANT_WORLDS),
            "delay_swing": max(0.0, rng.uniform(-0.25, 0.25)),
            "link_sensor": rng.random() < SENSING_WORLDS,
        }
        world_seed = FIRST_WORLD_SEED + int(rng.integers(2**31))
        congestion = max(0.0, rng.uniform(-0.3, 1.0)), log_uniform(rng, 5, 100, 1).item()
        downlink = max(1.0, log_uniform(rng, 0.3, 4, 1).item())
        yield from play_rounds(
            CongestedProcess(world_seed, settings, hardware, -np.inf, *congestion, downlink),
            num_devices,
            Uplink(rng.random() < 0.85, hardware.band_mhz if rng.random() < 0.4 else None),
            hardware,
            window=window,
            rounds=8,
            rng=rng,
            sample_plans=sample_plans,
            hidden_sensors=hidden | too_old,
            **drawn | network,
        )
