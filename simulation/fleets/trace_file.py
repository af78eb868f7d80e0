"""Reads a fleet file, which has one row for each device and time, or a folder of such files."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from simulation.fleets.settings import LONGEST_LATENCY_S, TraceSettings
from simulation.fleets.trace import Trace, joined
from simulation.fleets.trace_columns import NETWORK, Source, sources
from simulation.fleets.trace_logs import log_files, log_name, report_other_files, require_one_device
from simulation.tables.cells import MAX_ROWS
from simulation.tables.file import Column, read_table
from simulation.tables.values import decimal_mark, read_flags, read_numbers, read_times_s
from twins.base.arrays import Bools, Floats, Ints
from twins.base.errors import InputError
from twins.radio import link_mbps_at, snr_db_at
from twins.settings import HardwareSettings
from twins.state import DISTANCE, LINK, SENSOR_HIGH, SENSOR_LOW, SENSORS, SNR

MAX_DEVICES = 1_000_000
MARKS = {"point": ".", "comma": ","}
FLAGS = ("charging", "online")
RANGES = {
    **{name: (SENSOR_LOW[index], SENSOR_HIGH[index]) for index, name in enumerate(SENSORS)},
    "gflops": (1e-6, 1e7),
    "downlink_mbps": (SENSOR_LOW[LINK], SENSOR_HIGH[LINK]),
    "latency_s": (0, LONGEST_LATENCY_S),
}
LINK_SOURCES = (SENSORS[LINK], SENSORS[SNR], SENSORS[DISTANCE])
MAY_BE_MINUS_ONE = ("device", "time_s", SENSORS[SNR])
MINUS_ONE = "[\N{MINUS SIGN}-]1([.,]0*)?([eE][+-]?0+)? ?%?"

Warnings = defaultdict[str, list[str]]
"""By topic, since the logs of a folder tend to share their faults."""
AS_TEXT = tuple(f"'{mark}" for mark in "=+-@'")


def read_trace(
    path: Path, hardware: HardwareSettings, settings: TraceSettings | None = None
) -> Trace:
    """Read and check a fleet file or a folder of logs; `hardware` supplies what they leave out."""
    reader = _Reader(hardware, settings or TraceSettings(), defaultdict(list))
    trace = reader.folder(path) if path.is_dir() else reader.file(path)
    for first, *others in reader.warnings.values():
        more = f" (and likewise {len(others):,} more of the logs)" if others else ""
        logging.getLogger("dtfl").warning("%s%s", first, more)
    return trace


@dataclass(frozen=True)
class _Reader:
    hardware: HardwareSettings
    settings: TraceSettings
    warnings: Warnings

    def folder(self, folder: Path) -> Trace:
        logs, traces, rows = log_files(folder), [], 0
        report_other_files(folder, logs)
        homes: dict[str, Path] = {}
        for path in logs:
            traces.append(trace := self.file(path, folder))
            for name in trace.names:
                if homes.setdefault(name, path) != path:
                    raise InputError(
                        f"{homes[name]} and {path} are both logs of {name!r}; keep one"
                    )
            rows += len(trace.time_s)
            if rows > MAX_ROWS or len(homes) > MAX_DEVICES:
                raise InputError(
                    f"{folder}: has more than {MAX_ROWS:,} rows or {MAX_DEVICES:,} devices; "
                    "keep fewer"
                )
        return joined(traces)

    def file(self, path: Path, folder: Path | None = None) -> Trace:
        source = sources(self.settings)
        columns, ignored, delimiter = _read_columns(path, list(source.values()))
        found = tuple(source[name] for name in columns)
        device, rows = columns.pop("device", None), columns["time_s"].rows
        is_log = device is None
        if titles := ", ".join(column.name for column in ignored):
            reading = "read as one device's log, " if is_log else ""
            self.warnings["ignored"].append(f"{path}: {reading}ignoring columns {titles}")
        mark = MARKS.get(self.settings.decimal_mark) or decimal_mark(
            list(columns.values()), delimiter, ", or set trace.decimal-mark"
        )
        time = source["time_s"]
        time_s = read_times_s(columns.pop("time_s"), mark, time.scale, time.advice)
        if is_log:
            require_one_device(time_s, ignored, alone=folder is None)
        del ignored
        name = log_name(path.relative_to(folder or path.parent))
        device = device or Column(path, "device", pd.Series([name]), np.zeros_like(rows), rows)
        self._check_devices(device)
        blank = np.all(
            [_is_blank(columns[each]) for each in LINK_SOURCES if each in columns], axis=0
        )
        # Each column's text is freed as soon as it has been read.
        values = {name: self._values(columns.pop(name), mark, source[name]) for name in [*columns]}
        pa.default_memory_pool().release_unused()
        absent = np.full(len(time_s), np.nan)

        sensors = np.column_stack([values.pop(name, absent) for name in SENSORS])
        online = values.get("online", absent) != 0
        gaps = np.isnan(sensors[:, LINK])
        sensors[gaps, LINK] = _derived_mbps(sensors[gaps], self.hardware.band_mhz)
        gflops = np.nan_to_num(values.get("gflops", absent), nan=self.hardware.gflops)

        order = self._sorted_rows(device, time_s)
        offsets = np.searchsorted(device.codes[order], np.arange(len(device.texts) + 1))
        # An apostrophe keeps a spreadsheet from running a name as a formula, and is no part of it.
        names = [name[1:] if name[:2] in AS_TEXT else name for name in device.texts.tolist()]
        trace = Trace(
            names, offsets, time_s[order], sensors[order], online[order], gflops[order], found
        )
        self._fill_links(path, trace, rows[order], blank[order] & (not is_log))
        if values.keys() & NETWORK:
            network = np.column_stack([values.get(name, absent)[order] for name in NETWORK])
            trace = replace(trace, network=network)
        return trace

    def _fill_links(self, path: Path, trace: Trace, rows: Ints, forbidden: Bools) -> None:
        """Let a device's last rate hold over missing readings. Offline, it has none to measure."""
        link_mbps = trace.sensors[:, LINK]
        if (gaps := np.isnan(link_mbps) & trace.online).any():
            held = pd.Series(link_mbps).where(trace.online).groupby(trace.owners).ffill()
            link_mbps[gaps] = held.groupby(trace.owners).bfill()[gaps]
            if (unknown := gaps & (np.isnan(link_mbps) | forbidden)).any():
                raise InputError(
                    f"{path}, row {rows[unknown].min()}: needs a value in one of the columns "
                    f"{', '.join(LINK_SOURCES)}; write an outage as link_mbps 0"
                )
            self.warnings["link"].append(
                f"{path}: the link's rate is missing in row {rows[gaps].min()} "
                f"({gaps.sum()} in all), so the reading before it holds"
            )
        link_mbps[np.isnan(link_mbps)] = 0

    def _check_devices(self, device: Column) -> None:
        names = device.texts
        if len(names) > MAX_DEVICES:
            raise InputError(f"{device.path}: has more than {MAX_DEVICES:,} devices; keep fewer")
        device.reject(names.isin(["", "-"]), "is missing, but every row needs a device")
        # A stray quotation mark swallows the following lines into one name.
        device.reject(names.str.contains(r"[\x00-\x1f]"), "holds a line break or control code")
        # Only a warning, as generated ids may differ by case alone.
        plain = names.str.normalize("NFKC").str.lower().str.rstrip(".")
        if len(again := plain[plain.duplicated()]):
            first, second = names[plain == again.iloc[0]].iloc[:2]
            self.warnings["names"].append(
                f"{device.path}: {first!r} and {second!r} look alike, but count as two devices"
            )

    def _values(self, column: Column, mark: str, source: Source) -> Floats:
        if source.name in FLAGS:
            return read_flags(column, mark)
        values = read_numbers(column, mark, *RANGES[source.name], source.scale, source.advice)
        if source.unit == "percent" and 0 < np.fmax.reduce(values) <= 0.01:
            self.warnings[source.name].append(
                f"{column.path}: column {column.name} never exceeds 1%{source.advice}"
            )
        return values

    def _sorted_rows(self, device: Column, time_s: Floats) -> Ints:
        """Return rows by device and time. Of those that share both, the file's last one wins."""
        order = np.lexsort((time_s, device.codes))
        same = (np.diff(device.codes[order]) == 0) & (np.diff(time_s[order]) == 0)
        replaced = np.append(same, False)
        if replaced.any():
            # Worth a word, because spreadsheets cause it by dropping the seconds from dates.
            self.warnings["repeats"].append(
                f"{device.path}: a later row for the same device and time replaces row "
                f"{device.rows[order[replaced]].min()} ({replaced.sum()} in all)"
            )
        return order[~replaced]


def _read_columns(path: Path, wanted: list[Source]) -> tuple[dict[str, Column], list[Column], str]:
    """Return the columns by their standard names, the other columns, and the delimiter."""
    # A column that the config names must be there, or a typing error would pass for a gap.
    required = [each.title for each in wanted if each.name == "time_s" or each.title != each.name]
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
            columns[each.name] = column if each.name in MAY_BE_MINUS_ONE else _unmarked(column)
    if not columns.keys() & LINK_SOURCES:
        raise InputError(
            f"{path}: needs one of the columns {', '.join(LINK_SOURCES)}; "
            "for another title, set trace.link-column"
        )
    titles = {each.title for each in wanted}
    others = [column for title, column in table.columns.items() if title not in titles]
    return columns, others, table.delimiter


def _unmarked(column: Column) -> Column:
    """Loggers write -1 for a reading that they could not take."""
    texts = column.texts
    if not texts.str.startswith(("-1", "\N{MINUS SIGN}1")).any():  # Far quicker than the pattern.
        return column
    return replace(column, texts=texts.mask(texts.str.fullmatch(MINUS_ONE), "?"))


def _is_blank(column: Column) -> Bools:
    return np.asarray(column.texts == "", bool)[column.codes]


def _derived_mbps(sensors: Floats, band_mhz: float) -> Floats:
    """Go by the signal, else the distance."""
    snr_db = sensors[:, SNR]
    snr_db = np.where(np.isnan(snr_db), snr_db_at(sensors[:, DISTANCE], band_mhz), snr_db)
    return link_mbps_at(snr_db, band_mhz)
