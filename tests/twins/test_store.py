import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from toys import telemetry_of, toy_work, twin_of

from twins.forecast import Forecast, outlook_of
from twins.radio import Uplink
from twins.store import TwinStore

NAN = np.nan


def test_overlapping_polls_merge_into_one_history():
    twins = TwinStore(4)
    twins.observe(telemetry_of(0, [NAN, 5, 10], link_mbps=[NAN, 1, 2]))
    assert_array_equal(twins[0].history["link_mbps"], [NAN, NAN, 1, 2])
    twins.observe(telemetry_of(0, [10, 15, 20, 25], link_mbps=[2, 3, 4, 5]))
    assert_array_equal(twins[0].history["time_s"], [10, 15, 20, 25])
    assert_array_equal(twins[0].history["link_mbps"], [2, 3, 4, 5])
    assert twins[0].age_s(32.0) == 7


@given(st.lists(st.sets(st.integers(0, 12), min_size=1, max_size=6), min_size=1, max_size=5))
def test_a_history_holds_the_newest_report_of_each_of_the_last_times(polls):
    twins, expected = TwinStore(4), {}
    for number, times_s in enumerate(polls):
        twins.observe(telemetry_of(2, sorted(times_s), link_mbps=number))
        expected |= dict.fromkeys(times_s, number)
    kept = sorted(expected)[-4:]
    padding = [NAN] * (4 - len(kept))
    assert_array_equal(twins[2].history["time_s"], padding + kept)
    assert_array_equal(twins[2].history["link_mbps"], padding + [expected[t] for t in kept])


def test_a_state_keeps_the_pruning_ratio_of_its_own_time():
    twins = TwinStore(4)
    twins.observe(telemetry_of(0, [5, 10], link_mbps=1))
    twins.table["pruning_ratio"][0] = 0.5
    twins.observe(telemetry_of(0, [5, 10, 15], link_mbps=1))
    twins.table["pruning_ratio"][0] = 0.25
    twins.observe(telemetry_of(0, [5, 10, 15, 20], link_mbps=1))
    assert_array_equal(twins[0].history["pruning_ratio"], [0, 0, 0.5, 0.25])


def test_missing_readings_stay_missing():
    twins = TwinStore(3)
    twins.observe(telemetry_of(0, [5], link_mbps=1, battery=0.5))
    twins.observe(telemetry_of(1, [5], link_mbps=1, snr_db=7))
    twins.observe(telemetry_of(0, [10], samples=NAN, link_mbps=2))
    assert_array_equal(twins[0].history["battery"], [NAN, 0.5, NAN])
    assert np.isnan(twins[0].history["snr_db"]).all()
    assert twins.table["samples"][0] == 40


def test_a_new_device_leaves_the_others_as_they_were():
    twins = twin_of(link_mbps=3)
    twins.observe(telemetry_of(500, [5], link_mbps=9))
    assert_array_equal(twins[0].history["link_mbps"], [3] * 4)
    assert np.isnan(twins[250].age_s(10.0))


def test_an_unmeasured_device_is_taken_to_be_typical():
    twins = TwinStore(2)
    twins.make_room(np.arange(3))
    twins.table["log_gflops"][:2] = np.log([1, 4])
    assert [twins[device].idle_gflops for device in range(3)] == pytest.approx([1, 4, 2])


def test_a_forecast_by_hand():
    outlook = outlook_of(twin_of(gflops=3, link_mbps=4, cpu_load=0.75), np.array([0]), 23.0)
    forecast = Forecast.of(outlook, toy_work((1, 2), share=np.array([1, 0.25])), Uplink(), 60.0)
    # 8 Mbit at 4 Mbit/s is 2 s, or 8 s on a quarter; 6 GFLOP at a quarter of 3 GFLOP/s is 8 s.
    assert forecast.total_s[0] == pytest.approx([2 + 8 + 2, 2 + 8 + 8])
    assert forecast.expected_s == pytest.approx(forecast.total_s)
    assert outlook.age_s.item() == 3


def test_a_twin_with_no_readings_still_forecasts_but_doubts_its_link():
    blind, seeing = (
        outlook_of(twins, np.array([0]), 20.0) for twins in (twin_of(), twin_of(link_mbps=5))
    )
    assert np.isnan(blind.sensors).all()
    assert np.isfinite(Forecast.of(blind, toy_work((1, 1)), Uplink(), 10.0).energy_j).all()
    assert blind.link_variance > seeing.link_variance
