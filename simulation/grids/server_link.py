"""The server's own link, which transfers share."""

import math

import numpy as np

from simulation.grids.flights import Flights
from strategies.channels.orders import Orders
from twins.base.arrays import Floats


class ServerLink:
    """Each direction is divided equally at dispatch, and a transfer keeps its part to its end."""

    STATE = ("parts_mbps",)

    def __init__(self, mbps: float) -> None:
        self.mbps = mbps or math.inf
        self.parts_mbps: dict[int, list[float]] = {}
        """What each device's last training got, for work that is taken back on resuming."""

    def divide(self, together: list[Orders], earlier: Flights, now_s: float) -> Floats:
        """Return the rates down and up for orders that leave now, beside unfinished transfers."""
        if self.mbps == math.inf:
            return np.full(2, math.inf)
        since_s, trained = now_s - earlier["sent_s"], [o.devices for o in together if o.trains]
        going = earlier["ended_s"] > since_s
        downloads = going & (earlier["downloaded_s"] > since_s)
        uploads = going & (earlier["uploaded_s"] > since_s) & (earlier["bytes_up"] > 0)
        counts = (
            downloads.sum() + sum(len(orders.devices) for orders in together),
            uploads.sum() + sum(map(len, trained)),
        )
        parts_mbps = self.mbps / np.maximum(counts, 1)
        for devices in trained:
            self.parts_mbps.update(dict.fromkeys(devices.tolist(), parts_mbps.tolist()))
        return np.asarray(parts_mbps)

    def part_of(self, device: int) -> Floats:
        return np.array(self.parts_mbps.get(device, [self.mbps] * 2))
