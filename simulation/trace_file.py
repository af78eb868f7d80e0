"""Reads a fleet file: one row for each device and time."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simulation.table_file import Column, read_table
from simulation.table_values import decimal_mark, read_flags, read_numbers, read_times_s
from twins.errors import InputError
from twins.radio import link_mbps_at, snr_db_at
from twins.settings import HardwareSettings
from twins.state import DISTANCE, LINK, SENSOR_HIGH, SENSOR_LOW, SENSORS, SNR, Bools, Floats, Ints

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


def read_trace(path: Path, hardware: HardwareSettings) -> Trace:
    """Read and check a fleet file; `hardware` supplies what it leaves out."""
    table = read_table(path, ("device", "time_s"), (*SENSORS, "online", "gflops"))
    columns = dict(table.columns)
    if not columns.keys() & LINK_SOURCES:
        raise InputError(f"{path}: needs one of the columns {', '.join(LINK_SOURCES)}")
    device = columns.pop("device")
    device.reject(device.texts.isin(["", "-"]), "is missing, but every row needs a device")
    # A stray quotation mark swallows the following lines into one name.
    device.reject(device.texts.str.contains(r"[\x00-\x1f]"), "holds a line break or control code")
    mark = decimal_mark(list(columns.values()), table.delimiter)
    time_s = read_times_s(columns.pop("time_s"), mark)
    values = {name: _read_values(column, mark) for name, column in columns.items()}
    absent = np.full(len(time_s), np.nan)

    sensors = np.column_stack([values.get(name, absent) for name in SENSORS])
    online = values.get("online", absent) != 0
    sensors[:, LINK] = _link_mbps(sensors, online, hardware.band_mhz)
    if (unknown := np.isnan(sensors[:, LINK])).any():
        raise InputError(
            f"{path}, row {device.rows[unknown][0]}: needs a value in one of the columns "
            f"{', '.join(LINK_SOURCES)}; write an outage as link_mbps 0"
        )
    gflops = np.nan_to_num(values.get("gflops", absent), nan=hardware.gflops)

    order = _sorted_rows(device, time_s)
    offsets = np.searchsorted(device.codes[order], np.arange(len(device.texts) + 1))
    return Trace(
        device.texts.tolist(), offsets, time_s[order], sensors[order], online[order], gflops[order]
    )


def _read_values(column: Column, mark: str) -> Floats:
    if column.name in FLAGS:
        return read_flags(column, mark)
    return read_numbers(column, mark, *RANGES[column.name])


def _link_mbps(sensors: Floats, online: Bools, band_mhz: float) -> Floats:
    """Fill gaps from the signal, else the distance. An offline device has nothing to measure."""
    snr_db = sensors[:, SNR]
    snr_db = np.where(np.isnan(snr_db), snr_db_at(sensors[:, DISTANCE], band_mhz), snr_db)
    link_mbps = sensors[:, LINK]
    link_mbps = np.where(np.isnan(link_mbps), link_mbps_at(snr_db, band_mhz), link_mbps)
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
