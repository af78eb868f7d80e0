import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from twins.base.streams import normal_field, uniform_field
from twins.process import SyntheticProcess
from twins.radio import snr_db_at
from twins.settings import HardwareSettings, SyntheticSettings
from twins.state import (
    BATTERY,
    CHARGING,
    CPU_LOAD,
    DISTANCE,
    MEMORY_LOAD,
    SENSOR_HIGH,
    SENSOR_LOW,
    SNR,
)

SETTINGS = SyntheticSettings(
    radius_m=600.0, fading_db=3.0, gflops_spread=0.5, cpu_load=0.5, availability=0.8
)


def process_of(seed=0, settings=SETTINGS):
    return SyntheticProcess(seed, settings, HardwareSettings(gflops=2.0, band_mhz=10.0))


@pytest.fixture(scope="module")
def states():
    """Two thousand devices over 200 s."""
    return process_of().states_at(np.arange(2000), np.tile(5.0 * np.arange(40), (2000, 1)))


@given(st.integers(0, 2**31 - 1))
def test_states_do_not_depend_on_the_order_or_company_of_queries(seed):
    rng = np.random.default_rng(seed)
    devices, time_s = rng.integers(10**6, size=5), rng.uniform(-100, 1e6, (5, 3))
    whole, fresh = process_of(seed).states_at(devices, time_s), process_of(seed)
    for row in rng.permutation(5):
        column = rng.integers(3)
        alone = fresh.states_at(devices[[row]], time_s[[row]][:, [column]])
        np.testing.assert_allclose(alone.sensors[0, 0], whole.sensors[row, column], rtol=1e-9)
        assert alone.online[0, 0] == whole.online[row, column]
        assert fresh.online_at(devices[[row]], time_s[row, column]) == whole.online[row, column]


def test_state_changes_only_when_the_process_says_so():
    process, devices = process_of(), np.arange(20)
    edges_s = process.changes_after(devices, 12.3, 6)
    assert edges_s[0].tolist() == [15, 20, 25, 30, 35, 40]
    early, late = (process.states_at(devices, t) for t in (edges_s[:, :-1], edges_s[:, 1:] - 0.01))
    np.testing.assert_array_equal(early.sensors, late.sensors)
    np.testing.assert_array_equal(early.online, late.online)


def test_another_seed_is_another_fleet(states):
    other = process_of(1).states_at(np.arange(2000), np.zeros((2000, 1)))
    assert abs(np.corrcoef(other.sensors[:, 0, SNR], states.sensors[:, 0, SNR])[0, 1]) < 0.08


def test_the_fleet_matches_its_settings(states):
    assert ((states.sensors >= SENSOR_LOW) & (states.sensors <= SENSOR_HIGH)).all()
    assert states.online.mean() == pytest.approx(0.8, abs=0.03)
    assert states.sensors[..., CPU_LOAD].mean() == pytest.approx(0.5, abs=0.02)
    assert states.sensors[..., MEMORY_LOAD].mean() == pytest.approx(0.71, abs=0.02)
    assert 550 < states.sensors[..., DISTANCE].max() <= 600
    assert stats.kstest(np.log(states.gflops[:, 0]), stats.norm(np.log(2), 0.5).cdf).pvalue > 0.01


def test_the_signal_scatters_around_the_path_loss_by_shadowing_and_fading(states):
    scatter_db = states.sensors[..., SNR] - snr_db_at(states.sensors[..., DISTANCE], 10.0)
    assert scatter_db.mean() == pytest.approx(0, abs=0.5)
    assert scatter_db.std() == pytest.approx(np.hypot(8, 3), rel=0.05)


def test_load_comes_in_bursts_that_fade(states):
    load = states.sensors[..., CPU_LOAD]
    own = load - load.mean(1, keepdims=True)
    next_sample, much_later = ((own[:, k:] * own[:, :-k]).mean() / own.var() for k in (1, 12))
    assert next_sample > 0.3
    assert abs(much_later) < 0.15


def test_full_availability_keeps_everyone_online():
    process = process_of(settings=SyntheticSettings(availability=1.0))
    assert process.online_at(np.arange(5000), 1234.0).all()


def test_batteries_rise_only_on_the_charger_and_remember_when():
    process, devices, time_s = process_of(), np.arange(20), np.arange(0, 2e5, 100)
    sensors = process.states_at(devices, np.tile(time_s, (20, 1))).sensors
    charging, change = sensors[..., CHARGING] == 1, np.diff(sensors[..., BATTERY])
    assert (change[charging[:, 1:] & charging[:, :-1]] > 0).all()
    assert (change[~charging[:, 1:] & ~charging[:, :-1]] < 0).all()
    last_seen_s = np.where(charging, time_s, -np.inf).max(1)
    np.testing.assert_allclose(process.last_charged_s(devices, time_s[-1]), last_seen_s, atol=100)


def test_the_hashed_fields_have_their_distributions():
    devices, ticks = np.arange(100)[:, None], np.arange(-50, 50)
    uniform, normal = uniform_field(3, "a", devices, ticks), normal_field(3, "b", devices, ticks)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.01
    assert len(np.unique(uniform)) == uniform.size
