"""Finds the runs under some folders, and keeps note of those that cannot be used."""

import csv
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dtfl_flower.config.schema import is_path
from dtfl_flower.records.folder import Run
from dtfl_flower.records.receipt import CELLS, SWEEP_STATE, read_receipt
from dtfl_flower.records.tables import from_text
from twins.base.errors import InputError

SWEEP_TABLE = "results.csv"
SWEEP_COLUMNS = {"folder", "phase", "status"}


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """The reason, by folder."""
    tuning_runs: int = 0


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Return the finished runs in or under `folders`. Of a sweep, only its `report` runs count."""
    return search(folders).runs


def search(folders: Sequence[Path]) -> Found:
    if not folders:
        raise InputError("name at least one folder of runs")
    verdicts: dict[Path, str] = {}
    for folder in map(Path, folders):
        if not folder.is_dir():
            raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'is missing'}")
        root = folder.resolve()
        is_cells = root.name == CELLS and (root.parent / SWEEP_STATE).is_dir()
        under = dict(_walk(root.parent if is_cells else root, set()))
        if not under:
            raise InputError(f"{folder} holds no runs")
        # A run that is named outright is used, whatever its sweep says of it.
        verdicts |= {path: why for path, why in under.items() if verdicts.get(path) != "finished"}
    found, originals = Found(), dict[str, Path]()
    for path, verdict in verdicts.items():
        if verdict == "finished":
            if (original := originals.setdefault(_origin(run := Run(path)), path)) == path:
                found.runs.append(run)
            else:
                found.left_out[path] = f"a copy of {short_names([original, path])[original]}"
        elif verdict == "tuning":
            found.tuning_runs += 1
        else:
            found.left_out[path] = verdict
    if not found.runs:
        reasons = "".join(f"\n{path}: {why}" for path, why in list(found.left_out.items())[:10])
        raise InputError(f"no finished run to report in {', '.join(map(str, folders))}{reasons}")
    return found


def short_names(folders: Sequence[Path]) -> dict[Path, str]:
    """Name folders from their common parent, which keeps the machine's paths off the page."""
    root = os.path.commonpath([folder.absolute().parent for folder in folders])
    return {folder: folder.absolute().relative_to(root).as_posix() for folder in folders}


def _origin(run: Run) -> str:
    """Return what only a run and its copies share: no two runs take the same wall time."""
    with suppress(InputError):  # The report's own checks name a damaged file.
        if run.summary.get("wall_s"):
            return repr((run.summary, {k: v for k, v in run.config.items() if not is_path(k, v)}))
    return str(run.folder)


def _verdict_by_receipt(folder: Path) -> str:
    """A sweep that was stopped has no table to say which of its cells served for tuning."""
    receipt = read_receipt(folder)
    if receipt and receipt.phase is None and folder.parent.name == CELLS:
        return f"it may be a tuning run: start its sweep again, to list it in {SWEEP_TABLE}"
    return "tuning" if receipt and receipt.phase == "tune" else "finished"


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    if folder in seen or folder.name == SWEEP_STATE:  # Links can form a loop.
        return
    named_outright = not seen
    seen.add(folder)
    try:
        children = sorted(child.resolve() for child in folder.iterdir() if child.is_dir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    has_config, has_summary, has_rounds = (
        (folder / name).is_file() for name in ("config.toml", "summary.json", "rounds.csv")
    )
    verdict = "finished" if has_summary else "unfinished: it has no summary.json"
    if has_rounds or (has_config and has_summary):
        yield folder, _verdict_by_receipt(folder) if has_summary and not named_outright else verdict
        return
    below = dict(each for child in children for each in _walk(child, seen))
    if (listed := _read_sweep(folder / SWEEP_TABLE)) is not None:
        for path, why in below.items():
            listed.setdefault(path, f"not listed in {SWEEP_TABLE}" if why == "finished" else why)
        yield from listed.items()
    elif below:
        yield from below.items()
    elif has_config:
        yield folder, verdict


def _read_sweep(path: Path) -> dict[Path, str] | None:
    """Return each listed folder's verdict, or None if there is no sweep's table at `path`."""
    if not path.is_file():
        return None
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            rows, missing = list(reader), SWEEP_COLUMNS - set(reader.fieldnames or ())
            if reader.fieldnames and missing == SWEEP_COLUMNS:
                return None
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path}: unreadable ({error})") from error
    if missing:
        raise InputError(f"{path}: has no column {', '.join(sorted(missing))}")
    verdicts: dict[Path, str] = {}
    for number, row in enumerate(rows, start=1):
        name, phase, status = from_text(row["folder"] or ""), row["phase"], row["status"]
        known = phase in ("tune", "report") and status in ("finished", "failed")
        known |= (phase, status) == ("tune", "stopped")
        if not (known and name) or "\0" in name:
            raise InputError(
                f"{path}: row {number} needs a folder, a phase (tune or report) and a status "
                "(finished or failed)"
            )
        folder = (path.parent / name).resolve()
        if status == "failed":
            verdict = "failed" if phase == "report" else "failed while tuning"
        elif phase == "tune":
            verdict = "tuning"
        elif not folder.is_dir():
            raise InputError(f"{path}: row {number} names {folder}, which is missing")
        elif (folder / "summary.json").is_file():
            verdict = "finished"
        else:
            verdict = "unfinished: it has no summary.json"
        if phase == "report" or folder not in verdicts:
            verdicts[folder] = verdict
    return verdicts
