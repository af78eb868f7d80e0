"""Uploads that take turns on a shared band: whoever is ready first goes first."""

from dataclasses import replace

import numpy as np

from simulation.world import World
from twins.base.arrays import Floats, Ints
from twins.work import Work


def band_free_s(world: World, devices: Ints, sent_s: float, work: Work, ttl_s: Floats) -> Floats:
    """Return when each device's turn comes. One that fails gives the band up at once."""
    ready_s = world.execute(devices, sent_s, work, ttl_s).computed_s
    free_s, last_s = np.zeros(len(devices)), 0.0
    for row in np.argsort(ready_s, kind="stable").tolist():
        own = slice(row, row + 1)
        free_s[row] = last_s
        run = world.execute(
            devices[own], sent_s, replace(work[own], band_free_s=free_s[own]), ttl_s[own]
        )
        left_s = min(run.uploaded_s[0], run.ended_s[0], ttl_s[row])
        if left_s > run.uploading_s[0]:
            last_s = float(left_s)
    return free_s
