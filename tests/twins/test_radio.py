import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from twins.radio import Uplink, link_mbps_at, snr_db_at


def test_signal_by_hand():
    # Noise on 10 MHz is -174 + 70 = -104 dBm. At 1 km, 20 - 128.1 + 104 = -4.1 dB.
    assert snr_db_at(1000, 10) == pytest.approx(-4.1)
    assert snr_db_at(100, 10) == pytest.approx(-4.1 + 37.6)
    assert snr_db_at(1000, 1) == pytest.approx(5.9)
    assert math.isfinite(snr_db_at(0, 10))


def test_rates_by_hand():
    # A ratio of 3 gives 10 log2(4) = 20 Mbit/s. On a fifth of the band it is 15: 2 log2(16) = 8.
    assert link_mbps_at(10 * math.log10(3), 10) == pytest.approx(20)
    assert Uplink(band_mhz=10).rate_mbps(20, 0.2) == pytest.approx(8)
    assert Uplink().rate_mbps(20, 0.2) == pytest.approx(4)
    assert Uplink(shared=False, band_mhz=10).rate_mbps(20, 0.2) == 20
    assert Uplink(band_mhz=10).rate_mbps(0, 0.2) == 0


@given(st.floats(10, 5000), st.floats(0.001, 1), st.floats(1, 40))
def test_a_share_follows_the_formula_in_watts(distance_m, share, band_mhz):
    gain = 10 ** (-(128.1 + 37.6 * math.log10(distance_m / 1000)) / 10)
    band_hz, noise_w_per_hz = share * band_mhz * 1e6, 10 ** (-17.4) / 1000
    expected = band_hz * math.log2(1 + 0.1 * gain / (band_hz * noise_w_per_hz)) / 1e6
    link_mbps = link_mbps_at(snr_db_at(distance_m, band_mhz), band_mhz)
    assert Uplink(band_mhz=band_mhz).rate_mbps(link_mbps, share) == pytest.approx(expected)
