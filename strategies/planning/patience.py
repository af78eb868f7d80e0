"""How long to wait for a device that a run cannot do without: long enough for any that is slow,
but not for ever for one that is dead."""

import numpy as np
from numpy.typing import ArrayLike

from strategies.settings import DEFAULT_DEADLINE_S
from twins.base.arrays import Floats
from twins.forecast import OUTAGE_MBPS, Forecast
from twins.state import LINK
from twins.store import TwinStore

LEAST_PATIENCE_S = 300.0
UNTIMED_PATIENCE_S = 1800.0
"""For a device that has yet to answer anything: its twin cannot know how slow it is."""
SLACK = 3.0
LONGEST_TRANSFER_S = 8 * 3600.0
"""A link that would need longer counts as dead."""


def patience_s(job: Forecast, least_s: ArrayLike = LEAST_PATIENCE_S) -> Floats:
    """Return how long to wait for each device's job. `least_s` holds unless its link is dead,
    or it has never answered a query."""
    reported_mbps = job.outlook.sensors[:, -1, LINK]
    with np.errstate(divide="ignore", invalid="ignore"):
        # Twins take no link to be below an outage, but this one may be.
        transfer_s = job.transfer_s[:, 0] * np.fmax(1, OUTAGE_MBPS / reported_mbps)
    expected_s = job.outlook.lead_s[:, 0] + job.compute_s[:, 0] + transfer_s
    alive = (transfer_s <= LONGEST_TRANSFER_S) & ~np.isnan(job.outlook.age_s[:, 0])
    return np.where(alive, np.maximum(least_s, SLACK * expected_s), LEAST_PATIENCE_S)


def final_wait_s(deadline_s: float) -> float:
    """Return how long a run's last evaluation waits for a node, which may still be working."""
    return max(UNTIMED_PATIENCE_S, SLACK * deadline_s)


def grace_s(deadline_s: float, twins: TwinStore) -> float:
    """Return the grace of a chosen deadline. Until a reply is timed, it is a guess."""
    return max((SLACK - 1) * deadline_s, twins.untimed * DEFAULT_DEADLINE_S - deadline_s)
