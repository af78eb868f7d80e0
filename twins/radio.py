"""Path loss, and the rate that a share of the band gives."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from twins.state import Floats

TRANSMIT_DBM = 20.0
NOISE_DBM_PER_HZ = -174.0
SHADOWING_DB = 8.0
NEAREST_M = 10.0


def snr_db_at(distance_m: ArrayLike, band_mhz: float) -> Floats:
    """Return the signal-to-noise ratio on the whole band, before shadowing and fading."""
    path_loss_db = 128.1 + 37.6 * np.log10(np.maximum(distance_m, NEAREST_M) / 1000)
    return TRANSMIT_DBM - path_loss_db - NOISE_DBM_PER_HZ - 10 * np.log10(band_mhz * 1e6)


def link_mbps_at(snr_db: ArrayLike, band_mhz: float) -> Floats:
    """Return Shannon's rate on the whole band."""
    return band_mhz * np.log2(1 + 10 ** (np.asarray(snr_db) / 10))


@dataclass(frozen=True)
class Uplink:
    """How a bandwidth share becomes an upload rate. The clock and the allocator both use it."""

    shared: bool = True
    band_mhz: float | None = None
    """Set where the radio formula holds; otherwise the rate is proportional to the share."""

    def rate_mbps(self, link_mbps: ArrayLike, share: ArrayLike) -> Floats:
        link, part = np.broadcast_arrays(np.asarray(link_mbps, float), np.asarray(share, float))
        if not self.shared:
            return link
        if self.band_mhz is None:
            return link * part
        # b log2(1 + snr / share), rearranged so that no link rate can overflow it. The same
        # transmit power on a narrower band meets less noise, which is the second term.
        signal_share = -np.expm1(-link / self.band_mhz * np.log(2))
        return part * (link + self.band_mhz * np.log1p(signal_share * (1 / part - 1)) / np.log(2))
