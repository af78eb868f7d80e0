import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simulation.fleets.fleet import TraceProcess, trace_fleet
from simulation.fleets.settings import TraceSettings
from simulation.fleets.trace import Trace, joined
from simulation.fleets.trace_file import read_trace
from twins.base.errors import InputError
from twins.settings import HardwareSettings
from twins.state import BATTERY, CHARGING, LINK, SENSORS, SNR

HARDWARE = HardwareSettings(gflops=0.5)
HEADER = "time_s,link_mbps\n"
NAN = np.nan


def written(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return folder


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **keys):
        path = written(tmp_path, {"pi.4.csv": text}) / "pi.4.csv"
        return read_trace(path, HARDWARE, TraceSettings(**keys))

    return write_and_read


def rates(fleet, *times_s):
    devices = np.arange(len(fleet.names))
    states = fleet.process.states_at(devices, np.tile(times_s, (len(devices), 1)))
    return dict(zip(fleet.names, states.sensors[..., LINK].tolist(), strict=True))


def test_a_published_log_is_one_device_named_after_its_file(read, caplog):
    trace = read(
        "id,Timestamp,Mode,RSRP,Up\n1,2019.12.31_23.59.59,LTE,-99,300\n"
        "2,2020.01.01_00.00.00,LTE,-98,10\n3,2020.01.01_00.00.00,LTE,-99,20\n"
        "4,2020.01.01_00.00.02,HSPA,-97,-1\n5,2020.01.01_00.00.03,HSPA,-97,50\n",
        time_column="Timestamp",
        link_column="Up",
        link_unit="kbit/s",
    )
    assert (trace.names, trace.time_s.tolist()) == (["pi.4"], [0, 1, 3, 4])
    assert trace.sensors[:, LINK] == pytest.approx([0.3, 0.02, 0.02, 0.05])
    assert "one device's log, ignoring columns id, Mode, RSRP" in caplog.text
    assert "missing in row 5 (1 in all)" in caplog.text


@pytest.mark.parametrize("mark", ["?", "-1", "-1.0", "-1.000e+00", "\N{MINUS SIGN}1", "NA", ""])
def test_missing_readings(read, mark):
    rows = "3,?,?,?,?,?\n0,?,0.5,1,1,2\n1,4,?,0,1,2\n2,?,?,?,0,?\n4,6,?,?,?,?\n".replace("?", mark)
    trace = read("time_s,link_mbps,battery,charging,online,gflops\n" + rows)
    np.testing.assert_array_equal(
        trace.sensors[:, [LINK, BATTERY, CHARGING]].T,
        [[4, 4, 0, 4, 6], [0.5, NAN, NAN, NAN, NAN], [1, 0, NAN, NAN, NAN]],
    )
    assert trace.online.tolist() == [True, True, False, True, True]
    assert trace.gflops.tolist() == [2, 2, 0.5, 0.5, 0.5]


def test_minus_one_is_a_signal_and_other_negative_rates_are_refused(read):
    assert read("time_s,snr_db\n0,-1\n").sensors[0, SNR] == -1
    with pytest.raises(InputError, match=r"'-1\.5' is outside"):
        read(HEADER + "0,-1\n1,-1.5\n")


def test_a_rate_holds_only_for_its_own_device(read):
    text = "device,time_s,link_mbps\na,0,1\nb,0,?\na,1,-1\nb,1,2\n"
    assert read(text).sensors[:, LINK].tolist() == [1, 1, 2, 2]
    with pytest.raises(InputError, match="row 6: needs a value"):
        read(text + "c,0,?\n")


@pytest.mark.parametrize(
    ("title", "rows"),
    [
        ("Gerät", "a,0 b,0 a,5 b,5"),
        ("unit", "1,0 2,0 3,0"),
        ("Gerät", "a,0 a,5 b,1 b,6"),
        ("Node ID", "1,0 1,5 2,10 2,15"),
        ("phone", "a,0 b,1"),
    ],
)
def test_devices_under_another_title_are_not_merged(read, title, rows):
    text = f"{title},{HEADER}" + "".join(f"{row},1\n" for row in rows.split())
    with pytest.raises(InputError, match=f'set trace.device-column = "{title}"'):
        read(text)
    assert len(read(text, device_column=title).names) > 1


def test_each_log_of_a_folder_keeps_its_own_start_and_end(tmp_path, caplog):
    files = {
        "p10.csv": "time_s,link_mbps,note\n1700000000,1,x\n1700000010,2,y\n",
        "p2.CSV.gz": "note;link_mbps;time_s\n;3,5;2024-01-01 10:00:00\n;4;2024-01-01 10:00:15\n",
        "bus/p2.tsv": "time_s\tlink_mbps\n7\t5\n",
        "x.csv": "device," + HEADER + "tram,9,6\n",
        **dict.fromkeys(["notes.txt", "._p10.csv", "~$p10.csv", "__MACOSX/p.csv"], "\0"),
    }
    fleet = trace_fleet(written(tmp_path, files), 0, HARDWARE)
    assert list(rates(fleet, 0, 12, 22, 31).items()) == [
        ("bus/p2", [5, 5, 5, 5]),
        ("p2", [3.5, 3.5, 4, 3.5]),
        ("p10", [1, 2, 1, 2]),
        ("tram", [6, 6, 6, 6]),
    ]
    assert "ignoring the files notes.txt, ~$p10.csv" in caplog.text
    assert caplog.text.count("ignoring columns note") == 1


def test_text_files_are_logs_where_there_are_no_others(tmp_path):
    written(tmp_path, {"a.log": HEADER + "0,1", "b.txt": HEADER + "0,1", "README.txt": "Hello"})
    assert read_trace(tmp_path, HARDWARE).names == ["a", "b"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"photo.png": ""}, "holds no logs"),
        ({"a.csv": HEADER + "0,1", "a.csv.gz": HEADER + "0,1"}, "both logs of 'a'"),
        ({"a.csv": HEADER + "0,1", "b.csv": HEADER}, r"b\.csv: has no rows"),
        ({"a.csv": HEADER + "0,1", "b.csv": HEADER + "0,?"}, r"b\.csv, row 2: needs a value"),
        ({"a.csv": HEADER + "0,1\n1,1", "b.csv": HEADER + "0,1\n1,1"}, "more than 3 rows"),
    ],
)
def test_a_faulty_folder_is_refused(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr("simulation.fleets.trace_file.MAX_ROWS", 3)
    with pytest.raises(InputError, match=message):
        read_trace(written(tmp_path, files), HARDWARE)


@given(st.integers(0, 10**6), st.integers(0, 300))
def test_logs_behave_together_in_any_order_as_they_do_alone(seed, now_s):
    rng, logs = np.random.default_rng(seed), []
    for name, count in enumerate(rng.integers(1, 6, 3)):
        time_s = np.append(0.0, np.cumsum(rng.integers(1, 9, count - 1)))
        sensors, flags = rng.integers(0, 2, (count, len(SENSORS))), rng.random(count) < 0.5
        logs.append(Trace([str(name)], np.array([0, count]), time_s, sensors, flags, time_s))

    def seen(process, device):
        devices = np.array([device])
        states = process.states_at(devices, now_s + np.arange(20.0)[None])
        changes = process.changes_after(devices, now_s, 7)
        return {**vars(states), "at": changes, "last": process.last_charged_s(devices, now_s)}

    order = rng.permutation(3)
    together = TraceProcess(joined(logs).reordered(order))
    for device, log in enumerate(order):
        np.testing.assert_equal(seen(together, device), seen(TraceProcess(logs[log]), 0))


@pytest.fixture
def fleet_for(tmp_path):
    def matched(devices, clients, count=0):
        """A device's rate is its place in the file."""
        rows = "".join(f"{name},0,{place}\n" for place, name in enumerate(devices.split()))
        path = written(tmp_path, {"f.csv": f"device,{HEADER}{rows}"}) / "f.csv"
        found = rates(trace_fleet(path, count, HARDWARE, clients=clients), 0)
        return [(name, rate) for name, (rate,) in found.items()]

    return matched


def test_each_client_gets_the_device_of_its_name(fleet_for):
    assert fleet_for("c x a b", "abc") == [("a", 2), ("b", 3), ("c", 0), ("x", 1)]
    assert fleet_for("c x a b", "abc", 3) == [("a", 2), ("b", 3), ("c", 0)]
    assert fleet_for("10 07 7 002", [2, 7, 10.0], 3) == [("002", 3), ("7", 2), ("10", 0)]
    assert fleet_for("x e\N{COMBINING ACUTE ACCENT}", ["é"])[0][1] == 1


def test_clients_that_name_no_device_go_in_order(fleet_for, caplog):
    assert fleet_for("y x", "ab") == [("y", 0), ("x", 1)]
    assert "matched in order: a is on y, b is on x" in caplog.text


def test_a_partial_match_is_refused(fleet_for):
    with pytest.raises(InputError, match=r"none named b, c \(its other devices: B\)"):
        fleet_for("B a", "abc")
    with pytest.raises(InputError, match="num-clients is 2, but each of the 3 clients"):
        fleet_for("c a b", "abc", 2)
