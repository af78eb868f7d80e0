import numpy as np
import pytest

from simulation.fleets.settings import TraceSettings
from simulation.fleets.trace_file import read_trace
from twins.base.errors import InputError
from twins.settings import HardwareSettings
from twins.state import CPU_LOAD, DISTANCE, LINK

HEADER = "device,time_s,link_mbps,cpu_load\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **keys):
        (path := tmp_path / "fleet.csv").write_text(text, encoding="utf-8")
        return read_trace(path, HardwareSettings(), TraceSettings(**keys))

    return write_and_read


def test_own_titles_and_units(read):
    trace = read(
        "\ufeffMessung\n\nGERÄT;Stamp;Upload (kbps);CPU %;Mast\n"
        "a;1706709907500;310;-;0,25\n\na;1706709900000;1250,5;55;2\na;1706709901000;0;7 %;-\n",
        device_column="Gerät",
        time_column="Stamp",
        time_unit="ms",
        link_column="Upload (kbps)",
        link_unit="kbit/s",
        cpu_load_column="CPU %",
        cpu_load_unit="percent",
        distance_column="Mast",
        distance_unit="km",
    )
    assert trace.time_s.tolist() == [0, 1, 7.5]
    np.testing.assert_allclose(
        trace.sensors[:, [LINK, CPU_LOAD, DISTANCE]],
        [[1.2505, 0.55, 2000], [0, 0.07, np.nan], [0.31, np.nan, 250]],
    )


@pytest.mark.parametrize(
    ("unit", "rate"),
    [("bit/s", 4e6), ("Gbit/s", 0.004), ("B/s", 5e5), ("kB/s", 500), ("MB/s", 0.5)],
)
def test_four_megabits(read, unit, rate):
    assert read(f"{HEADER}a,0,{rate},\n", link_unit=unit).sensors[0, LINK] == pytest.approx(4)


@pytest.mark.parametrize(
    ("unit", "later"),
    [("ns", 21600e9), ("us", 21600e6), ("min", 360), ("h", 6), ("days", 0.25)],
)
def test_six_hours(read, unit, later):
    trace = read(f"{HEADER}a,45323,1,\na,{45323 + later},1,\n", time_unit=unit)
    assert trace.time_s[1] == pytest.approx(21600)


def test_a_small_b_means_bits(read):
    assert read("time_s,Up (Mb/s)\n0,4\n", link_column="Up (Mb/s)").sensors[0, LINK] == 4


def test_a_stated_decimal_mark(read):
    trace = read("device;time_s;link_mbps\na;0;1,234\n", decimal_mark="comma")
    assert trace.sensors[0, LINK] == 1.234


def test_fractions_read_as_percent_are_reported(read, caplog):
    read(HEADER + "a,0,1,0.55\n", cpu_load_unit="percent")
    assert "cpu_load never exceeds 1%" in caplog.text


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (HEADER + "a,0,1,55\n", {}, 'row 2, column cpu_load.*trace.cpu-load-unit = "percent"'),
        (HEADER + "a,0,1,155\n", {"cpu_load_unit": "percent"}, "'155' is outside 0 to 100"),
        (HEADER + "a,1706709900000,1,0\n", {}, "row 2.*trace.time-unit"),
        (HEADER + "a,0,1,0\n", {"battery_column": "Akku"}, "lacks Akku; set trace.battery-column"),
        ("phone,time_s,link_mbps\na,0,1\nb,0,1\n", {}, "lacks device.*set trace.device-column"),
        ("device,time_s,snr_db,Battery (%)\na,0,1,5\n", {}, "set trace.battery-column"),
        ("device,time_s,up_kbps\na,0,1\n", {"link_column": "up_kbps"}, 'link-unit = "kbit/s"'),
        ("time_s,Up kb/s\n0,1\n", {"link_column": "Up kb/s"}, 'link-unit = "kbit/s"'),
        ("time_s,Up MBps\n0,1\n", {"link_column": "Up MBps"}, 'link-unit = "MB/s"'),
        ("time_s,link_mbps\n100,1\n-1,4\n103,1\n", {}, "row 3.*every row needs a time"),
        ("device,t (ms),snr_db\na,0,1\n", {"time_column": "t (ms)"}, 'time-unit = "ms"'),
    ],
)
def test_refusals_name_the_key(read, text, keys, message):
    with pytest.raises(InputError, match=message):
        read(text, **keys)


def test_delays_and_download_rates_have_their_own_titles_and_units(read):
    text = "device,time_s,link_mbps,Down (kbps),Ping\nb,5,1,,250\nb,0,1,3000,\n"
    keys = {"downlink_column": "Down (kbps)", "latency_column": "Ping", "latency_unit": "ms"}
    trace = read(text, downlink_unit="kbit/s", **keys)
    np.testing.assert_allclose(trace.network, [[3, np.nan], [np.nan, 0.25]])
    with pytest.raises(InputError, match=r"set trace\.downlink-unit"):
        read(text, **keys)


def test_a_negative_delay_is_refused_by_its_row(read):
    with pytest.raises(InputError, match=r"row 2.*latency_s"):
        read("device,time_s,link_mbps,latency_s\na,0,1,-2\n")
