import gzip

import numpy as np
import pytest

from simulation.fleets.trace_file import read_trace
from twins.base.errors import InputError
from twins.settings import HardwareSettings
from twins.state import CHARGING, CPU_LOAD, LINK, SNR

NAN = np.nan
PLAIN = """\
device,time_s,link_mbps,cpu_load,charging,online,gflops
NA,100,1.5,0.25,0,1,2.125
007,102.5,0,,1,0,
NA,110,3,0.5,,,2.125
"""
HEADER = "device,time_s,link_mbps\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="fleet.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, HardwareSettings(gflops=0.5, band_mhz=1.0))

    return write_and_read


def at_times(*times):
    return HEADER + "".join(f'a,"{time}",1\n' for time in times)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.rstrip(),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", ",\n"),
        PLAIN.replace("\n", "\n\n,,,,,,\n"),
        PLAIN.replace("device,time_s,link_mbps", "Device,Time (s),LINK MBPS"),
        PLAIN.replace(",,,", ",-,n/a,").replace("0,1,2", "FALSE,True,2"),
        PLAIN.replace("0.25", "25%"),
        'Fleet of "March; by device\n\n' + PLAIN,
        PLAIN + PLAIN,
    ],
)
def test_forms_of_one_file(read, text):
    trace = read(text)
    assert trace.names == ["NA", "007"]
    assert trace.offsets.tolist() == [0, 2, 3]
    assert trace.time_s.tolist() == [0, 10, 2.5]
    np.testing.assert_array_equal(
        trace.sensors[:, [LINK, SNR, CPU_LOAD, CHARGING]],
        [[1.5, NAN, 0.25, 0], [3, NAN, 0.5, NAN], [0, NAN, NAN, 1]],
    )
    assert trace.online.tolist() == [True, True, False]
    assert trace.gflops.tolist() == [2.125, 2.125, 0.5]


def test_an_apostrophe_that_guards_a_formula_is_no_part_of_a_name(read):
    assert read(HEADER + "'=a,0,1\n'b,0,1\n").names == ["=a", "'b"]


def test_gzip(read):
    packed = gzip.compress(PLAIN.encode())
    assert read(packed, "fleet.csv.gz").time_s.tolist() == [0, 10, 2.5]
    for content in (packed[:-20], PLAIN):
        with pytest.raises(InputError, match=r"fleet\.csv\.gz: not a readable"):
            read(content, "fleet.csv.gz")


def test_rows_are_sorted_and_the_last_repeat_wins(read, caplog):
    trace = read(HEADER + "b,9,1\na,5,2\nb,5,3\nb,9.0,4\n")
    assert trace.names == ["b", "a"]
    assert trace.time_s.tolist() == [0, 4, 0]
    assert trace.sensors[:, LINK].tolist() == [3, 4, 2]
    assert "replaces row 2" in caplog.text


def test_link_follows_from_signal_then_distance(read):
    trace = read(
        "device,time_s,link_mbps,snr_db,distance_m,online\n"
        "a,0,7,0,1000,1\na,1,,0,1000,1\na,2,,,1000,1\na,3,,,,0\n"
    )
    # At 1 km on 1 MHz: 20 dBm - 128.1 dB + 174 dBm/Hz - 60 dB = 5.9 dB.
    assert trace.sensors[:, LINK] == pytest.approx([7, 1, np.log2(1 + 10**0.59), 0])
    assert np.isnan(trace.sensors[2, SNR])


@pytest.mark.parametrize(
    ("times", "elapsed_s"),
    [
        (("2024-02-28 23:59:50", "2024-03-01"), 86410),
        (("2024-01-01T12:00:00Z", "2024-01-01T14:00:00.5+02:00"), 0.5),
        (("01.02.2024 23:59", "02.02.2024 00:01"), 120),
        (("1/12/2024 11:59:00 PM", "1/13/2024 12:01:00 AM"), 120),
        (("12/01/2024 23:59", "13/01/2024 00:01"), 120),
        (("01/02/24 10:00:00", "01/02/24 10:00:05"), 5),
        (("1 Feb 2024 10:00", "2 Feb 2024 10:00"), 86400),
        (("2020.03.14_23.59.58", "2020.03.15_00.00.01"), 3),
        (("2020.03.14 09.15.00.250", "2020.03.14 09.15.01.000"), 0.75),
        (("2020.3.14_9.15", "2020.3.14_10.16"), 3660),
        (("2020-03-14_09-15-00", "2020-03-14T09:15:07"), 7),
        (("2020_03_14_09_15_00", "2020_03_15_09_15_00"), 86400),
        (("01.02.2020 23.59.00", "02.02.2020_00.01.00"), 120),
        (("2020.03.14_09:15:00", "2020.03.14_09:15:30"), 30),
        (("2024-01-01 12:00-05", "2024-01-01 12:00-06"), 3600),
        (("-1", "4"), 5),
        (("45323.5", "48923.5"), 3600),
        (("1700000000", "1.700000005e9"), 5),
    ],
)
def test_times(read, times, elapsed_s):
    assert read(at_times(*times)).time_s.tolist() == [0, elapsed_s]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("device,when\na,0\n", "'device,when' lacks time_s"),
        ("device,time_s\na,0\n", "one of the columns link_mbps"),
        ("device,time_s,link_kbps\na,0,1\n", "'link_kbps'; did you mean link_mbps"),
        ("device,time_s,snr_db,SNR_dB\na,0,1,2\n", "snr_db appears more than once"),
        (PLAIN.encode("utf-16"), "UTF-8"),
        ("Title\n\n" + PLAIN.replace("0.5", "55"), "row 6, column cpu_load: '55' is outside"),
        (PLAIN.replace("0,1,2", "0,2,2"), "row 2, column online: '2'"),
        (PLAIN.replace("2.125", "0"), "row 2, column gflops: '0'"),
        (PLAIN[:-12], "row 4: has 4 values"),
        (HEADER + "a,0,1,5\n", "row 2: has 4 values"),
        (HEADER + "a,0,1\n\na,1,fast\n", "row 4, column link_mbps: 'fast'"),
        (HEADER + "a,0,inf\n", "'inf' is not a number"),
        (HEADER + "a,0,1\na,1,\n", "row 3: needs a value"),
        (HEADER + ",0,1\n", "row 2, column device"),
        (HEADER + 'a,0,"1,234"\n', "'1,234' could have a decimal mark or a thousands"),
        (HEADER + 'a,0.5,"1,234"\n', "'1,234' does not fit the decimal mark"),
        ("device;time_s;link_mbps\na;1.200;1\n", "'1.200' could have a decimal mark"),
        ("device;time_s;link_mbps\na;1.200;1,5\n", "'1.200' does not fit the decimal mark"),
        (at_times(0, ""), "row 3, column time_s: '' is missing"),
        (at_times(1700000000, -1), "row 3, column time_s: '-1' is missing"),
        (at_times("2020.03.14_09.61.00"), "neither seconds nor a date"),
        (at_times(45323.5, 45323.75), "row 2.*count of days"),
        (HEADER + '"a,0,1\nb",5,1\n', "row 2, column device.*line break"),
        (at_times(1700000000000), "milliseconds"),
        (at_times(0, "2024-01-01"), "row 3.*is not a number"),
        (at_times("2024-01-01", 2025), "row 3.*neither seconds nor a date"),
        (at_times("2024-02-30"), "neither seconds nor a date"),
        (at_times("23:59:00", "00:01:00"), "neither seconds nor a date"),
        (at_times("13/01/2024", "01/14/2024"), "neither seconds nor a date"),
        (at_times("01/02/2024", "02/02/2024"), "row 3.*the day or the month"),
        (at_times("2024-01-01 10:00Z", "2024-01-01 11:00"), "row 3.*time zone"),
    ],
)
def test_refusals_name_the_place(read, content, message):
    with pytest.raises(InputError, match=rf"fleet\.csv.*{message}"):
        read(content)


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv"):
        read_trace(tmp_path / "absent.csv", HardwareSettings())


def test_unknown_columns_are_reported(read, caplog):
    read("device,time_s,link_mbps,CPU\na,0,1,0.5\n")
    assert "ignoring columns CPU" in caplog.text


def test_row_limit(read, monkeypatch):
    monkeypatch.setattr("simulation.tables.cells.MAX_ROWS", 2)
    assert len(read(at_times(0, 1)).time_s) == 2
    with pytest.raises(InputError, match="more than 2 rows"):
        read(at_times(0, 1, 2))


def test_rows_of_other_widths_keep_their_place(read):
    text = HEADER + 'a,0,1\n  \nb,0,2,,\n,\na, "5", 3\n'
    assert read(text).sensors[:, LINK].tolist() == [1, 3, 2]
    with pytest.raises(InputError, match="row 7, column link_mbps"):
        read(text + "b,9,x,\n")


def test_an_unclosed_quote_does_not_swallow_rows(read):
    with pytest.raises(InputError, match="row 2: has an unclosed quote"):
        read('device,time_s,link_mbps,note\na,0,1,"so\nb,0,2,\n')


def test_names_that_look_alike_are_reported(read, caplog):
    assert len(read(HEADER + "x,0,1\nPi,0,1\npi,5,1\n").names) == 3
    assert "'Pi' and 'pi' look alike" in caplog.text


@pytest.mark.parametrize(
    ("limit", "rows", "message"),
    [
        ("tables.cells.MAX_BYTES", "a,0,1\n" * 20, "GB of text"),
        ("tables.cells.MAX_CELLS", "\n" * 40, "more than 100 cells"),
        ("tables.cells.MAX_LINE", "a" * 300, "a line of more than 100"),
        ("fleets.trace_file.MAX_DEVICES", "".join(f"{n},0,1\n" for n in range(101)), "100 devices"),
    ],
    ids=["bytes", "cells", "line", "devices"],
)
def test_limits(read, monkeypatch, limit, rows, message):
    monkeypatch.setattr(f"simulation.{limit}", 100)
    with pytest.raises(InputError, match=message):
        read(HEADER + rows)
    with pytest.raises(InputError, match=message):
        read(gzip.compress((HEADER + rows).encode()), "fleet.csv.gz")


@pytest.mark.parametrize(("byte", "message"), [(b"\0", "binary"), (b"a", "line"), (b"\n", "rows")])
def test_unpacking_stops_at_a_limit(read, byte, message):
    # Reading on to the damaged end would give another message.
    with pytest.raises(InputError, match=message):
        read(gzip.compress(byte * 1_000_000) * 30 + b"damage", "fleet.csv.gz")


def test_endless_expansion_is_refused_early(read, monkeypatch):
    monkeypatch.setattr("simulation.tables.cells.EXPANSION_AFTER_BYTES", 1_000_000)
    with pytest.raises(InputError, match="expands over 200-fold"):
        read(gzip.compress(b"a,0,1\n" * 200_000) * 200, "fleet.csv.gz")


@pytest.mark.parametrize("clock", ["", "12", "1205", "120500"])
def test_compact_dates_are_not_taken_for_seconds(read, clock):
    with pytest.raises(InputError, match="date without separators"):
        read(at_times(f"20240131{clock}", f"20240201{clock}"))
    read(at_times(1706702700, 1706702760))
    read(at_times(20240131, 20240161))
