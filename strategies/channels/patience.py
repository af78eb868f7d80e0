"""Waiting for devices that a run cannot do without: long enough for any that is slow, but not
for ever for one that is dead."""

from collections.abc import Iterator

import numpy as np

from strategies.channels.channel import Channel
from twins.base.arrays import Floats
from twins.forecast import OUTAGE_MBPS, Forecast
from twins.state import LINK, TELEMETRY_INTERVAL_S

LEAST_PATIENCE_S = 300.0
"""A twin may know nothing yet of a device's speed, or of a real node's link."""
SLACK = 3.0
LONGEST_TRANSFER_S = 8 * 3600.0
"""A link that would need longer counts as dead."""


def patience_s(job: Forecast) -> Floats:
    """Return how long to wait for each device's job."""
    reported_mbps = job.outlook.sensors[:, -1, LINK]
    with np.errstate(divide="ignore", invalid="ignore"):
        # Twins take no link to be below an outage, but this one may be.
        transfer_s = job.transfer_s[:, 0] * np.fmax(1, OUTAGE_MBPS / reported_mbps)
    expected_s = job.outlook.lead_s[:, 0] + job.compute_s[:, 0] + transfer_s
    alive = transfer_s <= LONGEST_TRANSFER_S
    return np.maximum(LEAST_PATIENCE_S, np.where(alive, SLACK * expected_s, 0))


def final_wait_s(deadline_s: float) -> float:
    """Return how long a run's last evaluation waits for a node, which may still be working."""
    return max(LEAST_PATIENCE_S, SLACK * deadline_s)


def looks_s(channel: Channel, awaited: dict[int, float]) -> Iterator[float]:
    """Yield the times until which to wait, for as long as any device is `awaited`.

    A device drops out of that at its own time, or once it is seen to have left. The caller takes
    out those that answer.
    """
    began_s = channel.now_s()
    while awaited:
        there, now_s = set(channel.connected().tolist()), channel.now_s()
        for device in [d for d, until_s in awaited.items() if d not in there or until_s <= now_s]:
            del awaited[device]
        if awaited:
            pause_s = max(TELEMETRY_INTERVAL_S, (now_s - began_s) / 10)
            yield min(now_s + pause_s, max(awaited.values()))
