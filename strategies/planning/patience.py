"""How long to wait for a device that a run cannot do without: long enough for any that is slow,
but not for ever for one that is dead."""

import numpy as np

from twins.base.arrays import Floats
from twins.forecast import OUTAGE_MBPS, Forecast
from twins.state import LINK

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
