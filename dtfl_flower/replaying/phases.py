"""Divides a device's invitations into the phases that the simulated clock charges."""

import numpy as np
import pandas as pd

from twins.work import transfer_s

FASTEST_MBPS = 1000.0
"""The rate of a transfer that was too quick to be told from the delay."""
OVERRUN = 1.5
"""Work that was never answered is taken to need this many times as long as it was waited for."""


def phases_of(trained: pd.DataFrame, delay_s: float, offset_s: float) -> pd.DataFrame:
    """Add `latency_s`, `down_s` and `up_s`. With `compute_s`, they sum to the time taken."""
    least_down_s = transfer_s(trained.bytes_down, FASTEST_MBPS)
    least_up_s = transfer_s(trained.bytes_up, FASTEST_MBPS)
    least_s, outside_s = least_down_s + least_up_s, trained.outside_s
    latency_s = (outside_s - least_s).clip(0, delay_s)
    transfers_s = np.maximum(outside_s - latency_s, least_s)
    by_size_s = transfers_s * trained.bytes_up / (trained.bytes_up + trained.bytes_down)
    by_clock_s = trained.ended_s - (trained.replied_s - offset_s) - latency_s / 2
    up_s = by_clock_s.fillna(by_size_s).clip(least_up_s, transfers_s - least_down_s)
    return trained.assign(latency_s=latency_s, down_s=transfers_s - up_s, up_s=up_s)


def downloads_in(exchanges: pd.DataFrame, delay_s: float) -> pd.DataFrame:
    """Return the evaluations, with the `downlink_mbps` that each shows. They compute little and
    upload nothing, and may be all that a slow device is asked for. One that had to queue behind an
    earlier message shows nothing."""
    queued = exchanges.sent_s < exchanges.ended_s.cummax().shift()
    scored = exchanges[(exchanges.kind == "evaluate") & (exchanges.outcome == "answered") & ~queued]
    down_s = np.maximum(scored.outside_s - delay_s, transfer_s(scored.bytes_down, FASTEST_MBPS))
    return scored.assign(downlink_mbps=scored.bytes_down * 8e-6 / down_s)


def usual_of(phases: pd.DataFrame) -> pd.Series:
    """Return the median delay, rates and speed."""
    return pd.Series(
        {
            "latency_s": phases.latency_s.median(),
            "downlink_mbps": (phases.bytes_down * 8e-6 / phases.down_s).median(),
            "link_mbps": (phases.bytes_up * 8e-6 / phases.up_s).median(),
            "gflops": (phases.gflop / phases.compute_s).median(),
            "compute_s": phases.compute_s.median(),
            "bytes_ratio": (phases.bytes_up / phases.bytes_down).median(),
        }
    )


def censored(unanswered: pd.DataFrame, usual: pd.Series) -> pd.DataFrame:
    """Add the rates that explain why no reply came: the usual ones, slowed alike. Leave out work
    that was not waited for long enough to tell anything."""
    down_s = transfer_s(unanswered.bytes_down, usual.downlink_mbps)
    up_s = transfer_s(unanswered.bytes_down * usual.bytes_ratio, usual.link_mbps)
    spare_s = unanswered.took_s - usual.latency_s - np.nan_to_num(usual.compute_s)
    slowing = OVERRUN * spare_s / (down_s + up_s)
    rates = {name: usual[name] / slowing for name in ("downlink_mbps", "link_mbps")}
    return unanswered.assign(**rates)[slowing > OVERRUN]


def slowness_at_first(phases: pd.DataFrame) -> tuple[float, float]:
    """Return how much longer the first download and computing took than at the rates seen next."""
    first, later = phases.iloc[0], usual_of(phases.iloc[1:4])
    download_s = first.down_s - transfer_s(first.bytes_down, later.downlink_mbps)
    computing_s = first.compute_s - first.gflop / later.gflops
    return float(np.fmax(download_s, 0)), float(np.fmax(computing_s, 0))


def warmed(phases: pd.DataFrame, download_s: float, computing_s: float) -> pd.DataFrame:
    """Take this much out of the first invitation, as if it had been sent so much later."""
    first, saved_s = np.arange(len(phases)) == 0, download_s + computing_s
    return phases.assign(
        down_s=phases.down_s - first * download_s,
        compute_s=phases.compute_s - first * computing_s,
        sent_s=phases.sent_s + first * saved_s,
    )
