import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import fleet_of, toy_work

from simulation.fleets.fleet import ideal_fleet, trace_fleet
from twins.base.errors import InputError
from twins.integrator import Fate, execute
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.state import CHARGING, LINK

HARDWARE = HardwareSettings(gflops=1.5)
FIRST = np.array([0])


def test_a_trace_starts_again_when_it_ends():
    rows = {0: {"link_mbps": 1}, 10: {"link_mbps": 2}, 20: {"link_mbps": 3}}
    process = fleet_of(rows, lasting=False).process  # The last row lasts 10 s like the others.
    time_s = np.array([[0, 9.9, 10, 29.9, 30, 45, 3020]])
    assert process.states_at(FIRST, time_s).sensors[0, :, LINK].tolist() == [1, 1, 2, 3, 1, 2, 3]
    assert process.changes_after(FIRST, 50.0, 4).tolist() == [[60, 70, 80, 90]]


def test_work_carries_on_across_the_end_of_a_trace():
    process = fleet_of({0: {"link_mbps": 8}, 10: {"link_mbps": 0.8}}, lasting=False).process
    run = execute(process, FIRST, 15.0, toy_work(), 60.0, Uplink(), HARDWARE)
    # Half of the megabyte in the 5 s that are left, and the other half in 0.5 s.
    assert (run.downloaded_s[0], run.ended_s[0]) == pytest.approx((5.5, 10.5))


@given(st.integers(0, 10**6), st.integers(0, 300))
def test_a_trace_agrees_with_its_rows_written_out_second_by_second(seed, now_s):
    rng = np.random.default_rng(seed)
    devices = [
        {
            int(time_s): {"link_mbps": rng.random(), "charging": rng.random() < 0.3}
            for time_s in [0, *rng.integers(1, 30, rng.integers(0, 4))]
        }
        for _ in range(3)
    ]
    devices.append({time_s: {"charging": False} for time_s in range(31)})  # Sets a period of 31 s.
    process = fleet_of(*devices, lasting=False).process
    seconds = np.arange(now_s - 40, now_s + 1)
    for device, rows in enumerate(devices[:3]):
        held = [rows[max(t for t in rows if t <= second % 31)] for second in seconds]
        sensors = process.states_at(np.array([device]), seconds[None] + 0.5).sensors[0]
        assert sensors[:, LINK].tolist() == [row["link_mbps"] for row in held]
        ended_s = np.where(sensors[:, CHARGING] == 1, seconds + 1, -np.inf).max()
        assert process.last_charged_s(np.array([device]), now_s + 0.5) == min(ended_s, now_s + 0.5)
        changes = [t for t in range(now_s + 1, now_s + 200) if t % 31 in rows][:5]
        assert process.changes_after(np.array([device]), now_s, 5)[0].tolist() == changes


def test_nobody_on_the_ideal_fleet_is_slow_or_fails():
    fleet = ideal_fleet(3, HARDWARE)
    run = execute(fleet.process, np.arange(3), 3599.0, toy_work((3,)), 60.0, Uplink(), HARDWARE)
    assert (run.fate == Fate.COMPLETED).all()
    assert run.ended_s == pytest.approx([0.08 + 4 + 0.08] * 3)  # 8 Mbit at 100 Mbit/s, twice.


def test_a_fleet_is_the_first_devices_of_its_file(tmp_path):
    path = tmp_path / "fleet.csv"
    path.write_text("device,time_s,link_mbps\nb,0,1\na,0,2\nc,0,3\n")
    assert trace_fleet(path, 2, HARDWARE).names == ["b", "a"]
    assert trace_fleet(path, 0, HARDWARE).names == ["b", "a", "c"]
    with pytest.raises(InputError, match="has 3 devices"):
        trace_fleet(path, 4, HARDWARE)
