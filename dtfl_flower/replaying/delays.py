"""Tells the fixed delay of an exchange from its two transfers."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
import pandas as pd

EMPTY_KINDS = ("query", "rehearsal")
COLD_S = 3.0
"""A node that never answers sooner than this starts a process for each message."""
COLD_SPREAD_S = 4.5
"""What such a node's three polling loops add, from one message to the next. Load adds more."""
CLOCK_SLACK_S, CLOCK_DRIFT = 0.05, 1e-4


class Basis(Enum):
    """What a device's delay was taken from."""

    OWN = "its own rehearsals"
    OTHERS = "other nodes' rehearsals"
    QUICKEST = "the quickest exchange"
    COLD = "the quickest training"


@dataclass(frozen=True)
class Delay:
    most_s: float
    """Of an exchange's time outside computing, up to this much is delay. The rest is transfer."""
    basis: Basis


def delays_of(exchanges: pd.DataFrame, devices: list[str]) -> dict[str, Delay]:
    answered = exchanges[exchanges.outcome == "answered"]
    empty = answered[answered.kind.isin(EMPTY_KINDS)]
    quickest_s = answered.groupby("device").outside_s.min()
    warm = set(quickest_s.index[quickest_s < COLD_S])
    rehearsed = empty[(empty.kind == "rehearsal") & empty.device.isin(warm)]
    rehearsals = rehearsed.groupby("device").took_s.agg(["median", "size"])
    trained = answered[answered.kind == "train"]
    cold_s = float(np.fmax(trained.outside_s[~trained.device.isin(warm)].min(), COLD_S))
    queries = empty.device.value_counts()

    def delay_of(device: str) -> Delay:
        # A slow answer or two prove nothing: a warm node's first waits for the app to load.
        if device not in warm and (not warm or queries.get(device, 0) > 2):
            return Delay(cold_s + max(COLD_SPREAD_S, cold_s / 2), Basis.COLD)
        if rehearsals["size"].get(device, 0) > 1:
            return Delay(float(rehearsals["median"][device]), Basis.OWN)
        if len(rehearsals):
            return Delay(float(rehearsed.took_s.median()), Basis.OTHERS)
        return Delay(float(quickest_s.min()), Basis.QUICKEST)

    return {device: delay_of(device) for device in devices}


def clock_offset_s(own: pd.DataFrame, delay_s: float) -> float:
    """Return how far a node's clock is ahead of the run's, or NaN if no one offset fits.

    A reply is made after its invitation was sent and worked on, and before it arrives. So each
    exchange bounds the offset from both sides, and the quickest ones bound it closely.
    """
    stamped = own[(own.outcome == "answered") & np.isfinite(own.replied_s)]
    if not len(stamped):
        return np.nan
    least_s = (stamped.replied_s - stamped.ended_s).max()
    most_s = (stamped.replied_s - stamped.compute_s.fillna(0) - stamped.sent_s).min()
    if least_s - most_s > CLOCK_SLACK_S + CLOCK_DRIFT * np.ptp(stamped.sent_s):
        return np.nan
    # Without a quick exchange in each direction, only the way up is known: a query's is empty.
    return float(least_s + min(most_s - least_s, delay_s) / 2)
