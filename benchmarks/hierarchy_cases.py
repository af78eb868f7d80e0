"""Random association problems at the figures of the hierarchy's paper."""

import numpy as np

from strategies.hierarchy.problem import Problem
from twins.radio import SHADOWING_DB, Uplink, link_mbps_at, snr_db_at
from twins.settings import HardwareSettings

BAND_MHZ = 40.0
HARDWARE = HardwareSettings(compute_w=1.5625, transfer_w=0.1, receive_share=0.0, band_mhz=BAND_MHZ)


def random_problem(
    rng: np.random.Generator, devices: int, edges: int, most_queue_j: float = 0.07
) -> Problem:
    places_m, sites_m = (rng.uniform(0, 500, (count, 2)) @ [1, 1j] for count in (devices, edges))
    snr_db = snr_db_at(np.abs(places_m[:, None] - sites_m), BAND_MHZ)
    importance = np.exp(rng.normal(0, 0.4, devices))
    return Problem(
        gain=0.01 * 0.5 * importance / importance.mean(),
        energy_price=10 * rng.uniform(0, most_queue_j, devices),
        time_price=0.01 * 0.5 * 10,
        link_mbps=link_mbps_at(snr_db + rng.normal(0, SHADOWING_DB, snr_db.shape), BAND_MHZ),
        size_bytes=np.full(devices, 1e6 / 8),
        compute_s=5 * 500 * rng.uniform(1e4, 3e4, devices) / 2.5e9,
        lead_s=np.zeros(devices),
        uplink=Uplink(True, BAND_MHZ),
        hardware=HARDWARE,
    )
