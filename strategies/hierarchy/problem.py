"""One round's drift-plus-penalty problem, and the best frequencies for a given association."""

from dataclasses import dataclass

import numpy as np

from twins.base.arrays import Floats, Ints
from twins.integrator import phases_energy_j
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.work import transfer_s

DETACHED = -1
NEWTON_STEPS = 30
LONGEST_STRETCH = 10.0  # Of the soonest finish. Where time costs nothing, there is no other limit.


@dataclass(frozen=True)
class Outcome:
    """Of an edge round. Devices are on the last axis, where detached ones have zeros."""

    objective: Floats
    clock_share: Floats
    time_s: Floats
    energy_j: Floats


@dataclass(frozen=True)
class Problem:
    """Maximise the attached devices' gains, less the priced time and energy of an edge round.

    An association gives each device's edge, or DETACHED. Methods take [association, device].
    """

    gain: Floats
    """V rho alpha."""
    energy_price: Floats
    """kappa2 H."""
    time_price: float
    """V (1 - rho) kappa2."""
    link_mbps: Floats
    """[device, edge]; 0 where an edge is out of reach."""
    size_bytes: Floats
    compute_s: Floats
    """At the highest frequency."""
    lead_s: Floats
    uplink: Uplink
    hardware: HardwareSettings
    broadcast: bool = True
    stretch: bool = True
    """Lower the frequencies where that pays; otherwise everyone runs at the highest."""
    latest_s: float = np.inf
    """Nobody is stretched beyond this."""

    @property
    def strongest(self) -> Ints:
        return self.link_mbps.argmax(1)

    def transfers_s(self, edges: Ints) -> tuple[Floats, Floats]:
        """Return the times to download and to upload. The attached split the band equally."""
        attached, edge = edges != DETACHED, edges.clip(0)
        link_mbps = self.link_mbps[np.arange(edges.shape[1]), edge]
        share = 1 / np.maximum(attached.sum(1, keepdims=True), 1)
        upload_s = transfer_s(self.size_bytes, self.uplink.rate_mbps(link_mbps, share)) * attached
        download_s = transfer_s(self.size_bytes, link_mbps) * attached
        if self.broadcast:
            slot = edge + self.link_mbps.shape[1] * np.arange(len(edges))[:, None]
            slowest_s = np.zeros(len(edges) * self.link_mbps.shape[1])
            np.maximum.at(slowest_s, slot.ravel(), download_s.ravel())
            download_s = slowest_s[slot] * attached
        return download_s, upload_s

    def solve(self, edges: Ints, clock_share: Floats | None = None) -> Outcome:
        """Return what each association is worth at these frequencies, or else at its best."""
        attached = edges != DETACHED
        download_s, upload_s = self.transfers_s(edges)
        waits_s, fastest_s = (download_s + upload_s + self.lead_s) * attached, self.compute_s
        if clock_share is None and self.stretch:
            common_s = self._common_time_s(waits_s, fastest_s * attached)
            clock_share = fastest_s / np.maximum(common_s - waits_s, fastest_s)
        clock_share = np.ones(edges.shape) if clock_share is None else clock_share
        compute_s = fastest_s / clock_share * attached
        time_s = waits_s + compute_s
        energy_j = phases_energy_j(download_s, compute_s, upload_s, clock_share, self.hardware)
        objective = attached @ self.gain - energy_j @ self.energy_price
        objective -= self.time_price * time_s.max(1)
        if not self.energy_price.all():  # An empty round is only good for draining every queue.
            objective[~attached.any(1)] = -np.inf
        return Outcome(objective, clock_share * attached, time_s, energy_j)

    def _common_time_s(self, waits_s: Floats, fastest_s: Floats) -> Floats:
        """Everyone stretches to one finishing time t, which minimises the convex
        time_price t + sum of weight / (t - wait)^2, and is no sooner than the slowest can finish.

        Newton's method runs on the slope's sum to the power -1/3, which is concave and nearly
        straight, so it climbs to the root from below in a few steps.
        """
        time_s = (waits_s + fastest_s).max(1, keepdims=True)
        most_s = np.clip(self.latest_s, time_s, LONGEST_STRETCH * time_s)
        queued = np.flatnonzero(self.energy_price)
        weight = self.energy_price[queued] * self.hardware.compute_w * fastest_s[:, queued] ** 3
        waits_s, goal = waits_s[:, queued], np.cbrt(2 / max(self.time_price, 1e-12))
        for _ in range(NEWTON_STEPS):
            inverse = 1 / np.maximum(time_s - waits_s, 1e-12)
            terms = weight * inverse * inverse * inverse
            total = terms.sum(1, keepdims=True)
            slope = (terms * inverse).sum(1, keepdims=True)
            step_s = np.maximum(goal * np.cbrt(total) - 1, 0) * total / np.maximum(slope, 1e-300)
            time_s = time_s + step_s
            if (step_s <= 1e-7 * time_s).all():
                break
        return np.minimum(time_s, most_s)
