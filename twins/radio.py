"""Path loss, and the rate that a share of the band gives."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twins.base.arrays import Floats, Ints
from twins.settings import HardwareSettings

TRANSMIT_DBM = 20.0
NOISE_DBM_PER_HZ = -174.0
SHADOWING_DB = 8.0
NEAREST_M = 10.0

Places = NDArray[np.complex128]
"""Metres east and north of the centre."""


class Terrain(Protocol):
    """Where devices are, and what stands between them and a receiver."""

    @property
    def hardware(self) -> HardwareSettings: ...

    def place_m(self, purpose: tuple[str, str], *keys: Ints) -> Places:
        """Return uniform draws from the area, with a purpose for each of the two coordinates."""

    def position_m(self, device: Ints, time_s: Floats) -> Places: ...

    def gain_db(self, device: Ints, path: Ints, time_s: Floats) -> Floats:
        """Return shadowing and fading, which are independent between paths."""


def snr_db_at(distance_m: ArrayLike, band_mhz: float) -> Floats:
    """Return the signal-to-noise ratio on the whole band, before shadowing and fading."""
    path_loss_db = 128.1 + 37.6 * np.log10(np.maximum(distance_m, NEAREST_M) / 1000)
    return TRANSMIT_DBM - path_loss_db - NOISE_DBM_PER_HZ - 10 * np.log10(band_mhz * 1e6)


def channel_to(
    terrain: Terrain, device: Ints, time_s: Floats, receiver: Ints | int, sites_m: Places
) -> tuple[Floats, Floats]:
    """Return the distance and the signal-to-noise ratio to a receiver, which indexes `sites_m`."""
    distance_m = np.abs(terrain.position_m(device, time_s) - sites_m[receiver])
    gain_db = terrain.gain_db(device, device + (receiver << 32), time_s)
    snr_db = snr_db_at(distance_m, terrain.hardware.band_mhz) + gain_db
    return np.maximum(distance_m, NEAREST_M), snr_db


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
