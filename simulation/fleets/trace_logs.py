"""Logs, which have no device column: finds a folder's, and checks that each is of one device."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from simulation.tables.file import Column, column_name
from simulation.tables.values import NUMBER
from twins.base.arrays import Floats, Ints
from twins.base.errors import InputError
from twins.base.folders import visible_files

TABLE_SUFFIX = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)
TEXT_SUFFIX = re.compile(r"\.(txt|log)(\.gz)?$", re.IGNORECASE)
NOT_A_LOG = re.compile(r"~\$|(readme|licen[cs]e)\b", re.IGNORECASE)
DEVICE_TITLE = re.compile(
    r"(device|dev|phone|handset|ue|client|user|node|host|machine|site)?_?(id|name|no|number)?"
    r"|imei|serial|mac|uuid"
)
SHARED_TIMES = 0.25
"""A logger repeats a time now and then. Devices that are sampled together do so all the time."""


def log_name(path: Path) -> str:
    """Return `bus/phone-1` for `bus/phone-1.csv.gz`."""
    return TEXT_SUFFIX.sub("", TABLE_SUFFIX.sub("", path.as_posix()))


def log_files(folder: Path) -> list[Path]:
    """Return the logs, with `phone-2` before `phone-10`. Text files beside CSV files are notes."""
    files = [path for path in visible_files(folder) if not NOT_A_LOG.match(path.name)]
    for suffix in (TABLE_SUFFIX, TEXT_SUFFIX):
        if logs := [path for path in files if suffix.search(path.name)]:
            return sorted(logs, key=lambda path: _in_counting_order(path.relative_to(folder)))
    raise InputError(f"{folder}: holds no logs; their names end in .csv, .tsv, .txt or .log")


def report_other_files(folder: Path, logs: list[Path]) -> None:
    others = [str(path.relative_to(folder)) for path in sorted({*visible_files(folder)} - {*logs})]
    if others:
        logging.getLogger("dtfl").warning("%s: ignoring the files %s", folder, some_of(others))


def some_of(names: list[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" * (len(names) > most))


def require_one_device(time_s: Floats, ignored: Iterable[Column], alone: bool) -> None:
    """Refuse a log in which an ignored column seems to tell devices apart.

    A title is evidence only for a file that is `alone`: in a folder, the user has split the logs.
    """
    for column in ignored:
        codes, distinct = column.texts.factorize()
        # Row numbers and noisy readings tell any rows apart.
        unique = len(distinct) == len(codes) and np.ptp(time_s)
        if len(distinct) < 2 or (unique and column.texts.str.fullmatch(NUMBER).any()):
            continue
        titled = alone and DEVICE_TITLE.fullmatch(column_name(column.name))
        if titled or (not unique and _untangles(codes, time_s)):
            raise InputError(
                f"{column.path}: lacks device, but its column {column.name!r} seems to name "
                f'{len(distinct):,} devices; set trace.device-column = "{column.name}", or, if '
                "this is one device's log, remove that column"
            )


def _untangles(groups: Ints, time_s: Floats) -> bool:
    """Say whether the times make sense only within each group."""
    rows = pd.DataFrame({"group": groups, "time_s": time_s})
    if rows.duplicated().any():
        return False
    if rows.time_s.duplicated().mean() >= SHARED_TIMES:
        return True
    starts_again = np.diff(time_s) < 0
    in_blocks = np.count_nonzero(np.diff(groups)) == groups.max()
    return bool(in_blocks and starts_again.any() and np.diff(groups)[starts_again].all())


def _in_counting_order(path: Path) -> list[tuple[str, int]]:
    parts = re.findall(r"([^0-9]*)([0-9]*)", log_name(path))
    return [(text, int(digits or -1)) for text, digits in parts]
