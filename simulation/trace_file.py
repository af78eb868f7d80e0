"""Reads a fleet file: one row for each device and time."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from simulation.settings import TraceSettings
from simulation.table_file import Column, read_table
from simulation.table_values import decimal_mark, read_flags, read_numbers, read_times_s
from simulation.trace_columns import Source, sources
from twins.errors import InputError
from twins.radio import link_mbps_at, snr_db_at
from twins.settings import HardwareSettings
from twins.state import DISTANCE, LINK, SENSOR_HIGH, SENSOR_LOW, SENSORS, SNR, Bools, Floats, Ints

MAX_DEVICES = 1_000_000
REQUIRED = ("device", "time_s")
MARKS = {"point": ".", "comma": ","}
FLAGS = ("charging", "online")
RANGES = {
    **{name: (SENSOR_LOW[index], SENSOR_HIGH[index]) for index, name in enumerate(SENSORS)},
    "gflops": (1e-6, 1e7),
}
LINK_SOURCES = (SENSORS[LINK], SENSORS[SNR], SENSORS[DISTANCE])


@dataclass(frozen=True)
class Trace:
    """A fleet file's rows, sorted by device and then by time."""

    names: list[str]
    """The devices, in order of first appearance."""
    offsets: Ints
    """Device `d` has the rows `offsets[d]:offsets[d + 1]`."""
    time_s: Floats
    """Since the file's earliest time; strictly increasing within a device."""
    sensors: Floats
    """[row, sensor]; NaN where the file gives no value. The link rate is always filled."""
    online: Bools
    gflops: Floats
    sources: tuple[Source, ...] = ()
    """The columns that the file has."""


def read_trace(
    path: Path, hardware: HardwareSettings, settings: TraceSettings | None = None
) -> Trace:
    """Read and check a fleet file; `hardware` supplies what it leaves out."""
    settings = settings or TraceSettings()
    source = sources(settings)
    columns, delimiter = _read_columns(path, list(source.values()))
    found = tuple(source[name] for name in columns)
    device = columns.pop("device")
    _check_devices(device)
    mark = MARKS.get(settings.decimal_mark) or decimal_mark(
        list(columns.values()), delimiter, ", or set trace.decimal-mark"
    )
    time = source["time_s"]
    time_s = read_times_s(columns.pop("time_s"), mark, time.scale, time.advice)
    # Each column's text is freed as soon as it has been read.
    values = {name: _read_values(columns.pop(name), mark, source[name]) for name in list(columns)}
    pa.default_memory_pool().release_unused()
    absent = np.full(len(time_s), np.nan)

    sensors = np.column_stack([values.pop(name, absent) for name in SENSORS])
    online = values.get("online", absent) != 0
    gaps = np.isnan(sensors[:, LINK])
    sensors[gaps, LINK] = _derived_mbps(sensors[gaps], online[gaps], hardware.band_mhz)
    if (unknown := np.isnan(sensors[:, LINK])).any():
        raise InputError(
            f"{path}, row {device.rows[unknown][0]}: needs a value in one of the columns "
            f"{', '.join(LINK_SOURCES)}; write an outage as link_mbps 0"
        )
    gflops = np.nan_to_num(values.get("gflops", absent), nan=hardware.gflops)

    order = _sorted_rows(device, time_s)
    offsets = np.searchsorted(device.codes[order], np.arange(len(device.texts) + 1))
    names = device.texts.tolist()
    return Trace(names, offsets, time_s[order], sensors[order], online[order], gflops[order], found)


def _read_columns(path: Path, wanted: list[Source]) -> tuple[dict[str, Column], str]:
    """Return the columns by their standard names, and the delimiter."""
    # A column that the config names must be there, or a typing error would pass for a gap.
    required = [each.title for each in wanted if each.name in REQUIRED or each.title != each.name]
    table = read_table(
        path,
        required,
        [each.title for each in wanted if each.title not in required],
        measured=[each.title for each in wanted if each.name in RANGES and each.name not in FLAGS],
        keys={each.title: f"{each.key}-column" for each in wanted},
    )
    columns = {}
    for each in wanted:
        if column := table.columns.get(each.title):
            each.require_unit(column)
            columns[each.name] = column
    if not columns.keys() & LINK_SOURCES:
        raise InputError(
            f"{path}: needs one of the columns {', '.join(LINK_SOURCES)}; "
            "for another title, set trace.link-column"
        )
    return columns, table.delimiter


def _check_devices(device: Column) -> None:
    names = device.texts
    if len(names) > MAX_DEVICES:
        raise InputError(f"{device.path}: has more than {MAX_DEVICES:,} devices; keep fewer")
    device.reject(names.isin(["", "-"]), "is missing, but every row needs a device")
    # A stray quotation mark swallows the following lines into one name.
    device.reject(names.str.contains(r"[\x00-\x1f]"), "holds a line break or control code")
    # Only a warning, as generated ids may differ by case alone.
    plain = names.str.normalize("NFKC").str.lower().str.rstrip(".")
    if len(again := plain[plain.duplicated()]):
        logging.getLogger("dtfl").warning(
            "%s: %r and %r look alike, but count as two devices",
            device.path,
            *names[plain == again.iloc[0]].iloc[:2],
        )


def _read_values(column: Column, mark: str, source: Source) -> Floats:
    if source.name in FLAGS:
        return read_flags(column, mark)
    values = read_numbers(column, mark, *RANGES[source.name], source.scale, source.advice)
    if source.unit == "percent" and 0 < np.fmax.reduce(values) <= 0.01:
        logging.getLogger("dtfl").warning(
            "%s: column %s never exceeds 1%%%s", column.path, column.name, source.advice
        )
    return values


def _derived_mbps(sensors: Floats, online: Bools, band_mhz: float) -> Floats:
    """Go by the signal, else the distance. An offline device has nothing to measure."""
    snr_db = sensors[:, SNR]
    snr_db = np.where(np.isnan(snr_db), snr_db_at(sensors[:, DISTANCE], band_mhz), snr_db)
    link_mbps = link_mbps_at(snr_db, band_mhz)
    return np.where(np.isnan(link_mbps) & ~online, 0.0, link_mbps)


def _sorted_rows(device: Column, time_s: Floats) -> Ints:
    """Return rows by device and time. Of those that share both, the file's last one wins."""
    order = np.lexsort((time_s, device.codes))
    replaced = np.append((np.diff(device.codes[order]) == 0) & (np.diff(time_s[order]) == 0), False)
    if replaced.any():
        # Worth a word, because spreadsheets cause it by dropping the seconds from dates.
        logging.getLogger("dtfl").warning(
            "%s: a later row for the same device and time replaces row %d (%d in all)",
            device.path,
            device.rows[order[replaced]].min(),
            replaced.sum(),
        )
    return order[~replaced]
