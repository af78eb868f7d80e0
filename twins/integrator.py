"""Time and energy of downloading, computing and uploading, over a state that changes."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twins.base.arrays import Floats, Ints
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.state import BATTERY, CHARGING, CPU_LOAD, LINK, MEMORY_LOAD, StateProcess, States
from twins.work import Transfers, Work, free_share, should_stop

FIRST_SEGMENTS = 8
LEAST_REPLY_BYTES = 1e-3
"""A score takes no time to speak of, but it too must wait for a link."""


class Fate(IntEnum):
    COMPLETED = 0
    OFFLINE = 1
    BATTERY = 2
    MEMORY = 3
    LATE = 4


@dataclass(frozen=True)
class Execution:
    """What became of some work. Times count from dispatch and are infinite if never reached."""

    fate: Ints
    steps: Ints
    began_s: Floats
    """Half of the exchange's fixed delay comes before the download, and half after the upload."""
    downloaded_s: Floats
    computed_s: Floats
    uploaded_s: Floats
    ended_s: Floats
    """When the reply arrived or the device failed."""
    clock_share: Floats
    link_mbps: Floats
    """The device's own mean link rate while it downloaded."""
    queued_s: Floats
    """How long it waited, idle, for its turn to upload."""

    @property
    def uploading_s(self) -> Floats:
        return self.computed_s + self.queued_s

    def __getitem__(self, index: Any) -> "Execution":
        return Execution(*(getattr(self, field.name)[index] for field in fields(self)))

    def energy_j(self, until_s: ArrayLike, hardware: HardwareSettings) -> Floats:
        active_s = np.minimum(np.minimum(self.ended_s, self.uploaded_s), until_s)
        downloaded_s = np.minimum(self.downloaded_s, active_s)
        computed_s = np.minimum(self.computed_s, active_s)
        return phases_energy_j(
            downloaded_s - np.minimum(self.began_s, active_s),
            computed_s - downloaded_s,
            active_s - np.minimum(self.uploading_s, active_s),
            self.clock_share,
            hardware,
        )


def phases_energy_j(
    download_s: ArrayLike,
    compute_s: ArrayLike,
    upload_s: ArrayLike,
    clock_share: ArrayLike,
    hardware: HardwareSettings,
) -> Floats:
    """Return the energy of the three phases. The clock and the planners both use it."""
    transfers_s = np.add(np.multiply(download_s, hardware.receive_share), upload_s)
    computing_w = hardware.compute_w * np.power(clock_share, 3)
    return np.asarray(hardware.transfer_w * transfers_s + np.multiply(computing_w, compute_s))


class _Integral:
    """The integral of a rate that is constant between `edges_s`, for [device, segment]."""

    def __init__(self, edges_s: Floats, rate: Floats) -> None:
        self.edges_s, self.rate = edges_s, rate
        self.totals = np.zeros_like(edges_s)
        np.cumsum(rate * np.diff(edges_s), axis=1, out=self.totals[:, 1:])
        self.rows = np.arange(len(rate))[:, None]

    def segment_of(self, time_s: Floats) -> Ints:
        return (self.edges_s[:, None, 1:-1] <= time_s[..., None]).sum(-1)

    def at(self, time_s: Floats) -> Floats:
        time_s = np.clip(time_s, self.edges_s[:, :1], self.edges_s[:, -1:])
        where = self.rows, self.segment_of(time_s)
        return self.totals[where] + self.rate[where] * (time_s - self.edges_s[where])

    def time_of(self, total: Floats) -> Floats:
        """Return when the integral first reaches `total`; infinity if after the last edge."""
        where = self.rows, (self.totals[:, None, 1:-1] < total[..., None]).sum(-1)
        time_s = self.edges_s[where] + (total - self.totals[where]) / np.maximum(
            self.rate[where], 1e-300
        )
        return np.where(total <= self.totals[:, -1:], time_s, np.inf)

    def finish_s(self, start_s: Floats, amount: Floats) -> Floats:
        return np.maximum(start_s, self.time_of(self.at(start_s) + amount))


def execute(
    process: StateProcess,
    devices: Ints,
    start_s: float,
    work: Work,
    limit_s: ArrayLike,
    uplink: Uplink,
    hardware: HardwareSettings,
    drain_j: ArrayLike = 0.0,
    delay_s: ArrayLike = 0.0,
) -> Execution:
    """Run each device's work from `start_s`; what has not ended within `limit_s` is late.

    `drain_j` is the energy that earlier training has taken since the device last charged.
    """
    limit, drain, delay = (
        np.broadcast_to(np.asarray(each, float), devices.shape)
        for each in (limit_s, drain_j, delay_s)
    )
    fate, steps = np.zeros((2, len(devices)), np.int64)
    result = Execution(fate, steps, *np.zeros((8, len(devices))))
    open_rows, segments = np.arange(len(devices)), FIRST_SEGMENTS
    while len(open_rows):
        edges_s, states = _segments(process, devices[open_rows], start_s, segments)
        with np.errstate(over="ignore", invalid="ignore"):
            part = _execute_within(
                edges_s,
                states,
                work[open_rows, None],
                uplink,
                hardware,
                drain[open_rows, None],
                delay[open_rows, None],
            )
        for field in fields(result):
            getattr(result, field.name)[open_rows] = getattr(part, field.name)
        open_rows = open_rows[np.isinf(part.ended_s) & (edges_s[:, -1] < limit[open_rows])]
        segments *= 4
    result.fate[result.ended_s > limit] = Fate.LATE
    return result


def bytes_moved(
    process: StateProcess,
    devices: Ints,
    start_s: float,
    work: Transfers,
    run: Execution,
    until_s: Floats,
    uplink: Uplink,
) -> Floats:
    """Return the bytes, [direction, device], that had gone down and up by `until_s`."""
    segments = FIRST_SEGMENTS
    while (process.changes_after(devices, start_s, segments)[:, -1] - start_s < until_s).any():
        segments *= 4
    edges_s, states = _segments(process, devices, start_s, segments)
    directions = _transfers(edges_s, states, Transfers(*(each[:, None] for each in work)), uplink)
    moved = [
        np.diff(direction.at(np.column_stack([began_s, until_s])))[:, 0]
        for direction, began_s in zip(directions, (run.began_s, run.uploading_s), strict=True)
    ]
    return np.clip(moved, 0, [work.download_bytes, work.upload_bytes])


def _segments(
    process: StateProcess, devices: Ints, start_s: float, count: int
) -> tuple[Floats, States]:
    """Return the edges of the next spans of constant state, from `start_s`, and those states."""
    edges_s = np.zeros((len(devices), count + 1))
    edges_s[:, 1:] = process.changes_after(devices, start_s, count) - start_s
    return edges_s, process.states_at(devices, start_s + (edges_s[:, :-1] + edges_s[:, 1:]) / 2)


def _transfers(
    edges_s: Floats, states: States, work: Work | Transfers, uplink: Uplink
) -> list[_Integral]:
    """Return the bytes that can go down, and those that can go up."""
    rates_mbps = (
        np.minimum(states.downlink_mbps, work.broadcast_mbps),
        np.minimum(uplink.rate_mbps(states.sensors[..., LINK], work.share), work.gather_mbps),
    )
    return [_Integral(edges_s, mbps * 1e6 / 8) for mbps in rates_mbps]


def _execute_within(
    edges_s: Floats,
    states: States,
    work: Work,
    uplink: Uplink,
    hardware: HardwareSettings,
    drain_j: Floats,
    delay_s: Floats,
) -> Execution:
    down, up = _transfers(edges_s, states, work, uplink)
    computing = _Integral(edges_s, states.gflops * 1e9 * free_share(states.sensors[..., CPU_LOAD]))

    began_s = delay_s / 2
    downloaded_s = down.finish_s(began_s, work.download_bytes)
    steps = _steps_taken(work, computing, downloaded_s)
    computed_s = computing.finish_s(downloaded_s, work.effort(steps))
    queued_s = np.maximum(work.band_free_s - computed_s, 0)
    uploaded_s = up.finish_s(
        computed_s + queued_s, np.maximum(work.upload_bytes, LEAST_REPLY_BYTES)
    )
    uploaded_s[uploaded_s > edges_s[:, -1:]] = np.inf  # The delay alone may outlast the segments.

    phases_s = np.hstack([began_s, downloaded_s, computed_s, computed_s + queued_s, uploaded_s])
    downloading, working, uploading = np.eye(4)[[0, 1, 3]]  # One second of each phase.
    power_w = phases_energy_j(downloading, working, uploading, work.clock_share, hardware)
    energy = _Integral(np.minimum(phases_s, edges_s[:, -1:]), power_w)
    free_bytes = hardware.memory_mb * 2**20 * (1 - np.nan_to_num(states.sensors[..., MEMORY_LOAD]))
    ends_s = np.stack(  # In the order of Fate: a failure must come strictly before the finish.
        [
            uploaded_s[:, 0],
            np.where(states.online, np.inf, edges_s[:, :-1]).min(1),
            _battery_empty_s(edges_s, states.sensors, energy, drain_j, hardware),
            np.where(work.memory_bytes > free_bytes, edges_s[:, :-1], np.inf).min(1),
        ]
    )
    fate = ends_s.argmin(0)
    ended_s = ends_s.min(0) + (fate == Fate.COMPLETED) * began_s[:, 0]
    span_s = downloaded_s.clip(1e-9, edges_s[:, -1:])
    own_mbps = _Integral(edges_s, states.sensors[..., LINK]).at(span_s) / span_s
    columns = (began_s, downloaded_s, computed_s, uploaded_s, ended_s, work.clock_share, own_mbps)
    return Execution(fate, steps[:, 0], *map(np.ravel, (*columns, queued_s)))


def _steps_taken(work: Work, computing: _Integral, downloaded_s: Floats) -> Ints:
    if np.isinf(work.budget_s).all() or work.steps.max() <= 1:
        return work.steps
    done = np.arange(1, work.steps.max() + 1)[None]
    computing_s = computing.finish_s(downloaded_s, work.effort(done)) - downloaded_s
    stops = should_stop(computing_s, done, work.told_lead_s, work.told_upload_s, work.budget_s)
    return np.minimum((stops | (done >= work.steps)).argmax(1)[:, None] + 1, work.steps)


def _battery_empty_s(
    edges_s: Floats, sensors: Floats, energy: _Integral, drain_j: Floats, hardware: HardwareSettings
) -> Floats:
    charging = sensors[..., CHARGING] == 1
    used_j = energy.at(edges_s[:, 1:])
    recharged_j = np.maximum.accumulate(np.where(charging, drain_j + used_j, 0), axis=1)
    allowance_j = sensors[..., BATTERY] * hardware.battery_j + recharged_j - drain_j
    empties = ~charging & (used_j > allowance_j)  # False where NaN marks mains power.
    first = energy.rows, empties.argmax(1)[:, None]
    empty_s = np.maximum(edges_s[first], energy.time_of(np.maximum(allowance_j[first], 0)))
    return np.where(empties.any(1), empty_s[:, 0], np.inf)
