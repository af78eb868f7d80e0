"""Spells the settings that name files or code by what those held when each run was made."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from dtfl_flower.config.schema import DEFAULTS, Values
from dtfl_flower.records.folder import Run
from dtfl_flower.records.receipt import read_receipt
from dtfl_flower.records.resuming import CHECKPOINT, FIXED_CONTENTS
from twins.base.errors import InputError
from twins.base.storage import read_arrays

Marks = dict[str, list[str]]
"""By key: checksums of what it named. Two runs that share any of them used the same contents."""


def by_contents(runs: Sequence[Run], settings: Sequence[Values]) -> list[Values]:
    """Give the same contents one name, and add a checksum where a name stood for several."""
    marks = [_marks(run) for run in runs]
    spelt = [dict(each) for each in settings]
    for key in {key for each in marks for key in each}:
        names = [str(each.get(key)) for each in settings]
        kinds = _kinds([each.get(key, []) for each in marks])
        # Contents that are unknown go by their name, and so does a strategy.
        groups = [
            (kind, "" if kind and key != "strategy" else name)
            for kind, name in zip(kinds, names, strict=True)
        ]
        chosen: dict[tuple[str, str], str] = {}
        for name, group in sorted(zip(names, groups, strict=True), key=lambda pair: len(pair[0])):
            chosen.setdefault(group, name)
        meanings = Counter(chosen.values())
        for values, group in zip(spelt, groups, strict=True):
            name, kind = chosen[group], group[0]
            values[key] = f"{name} ({kind})" if kind and meanings[name] > 1 else name
    for values, own in zip(spelt, marks, strict=True):
        if "dataset" in own:
            values["data-dir"] = DEFAULTS["data-dir"]
    return spelt


def _kinds(marks: list[list[str]]) -> list[str]:
    """Return one mark for each run, the same for those that share any; "" if it has none."""
    first = {mark: each[0] for each in sorted(marks, key=len) for mark in each}
    return [first[each[0]] if each else "" for each in marks]


def _marks(run: Run) -> Marks:
    contents = run.summary.get("contents", None)
    if not isinstance(contents, dict):
        contents = _in_checkpoint(run)
    marks = {key: [str(checksum)] for key, checksum in contents.items() if key in DEFAULTS}
    if data := run.summary.get("data_fingerprint"):
        marks["dataset"] = [str(data)]
    # The cells of 0.1.0 have only their receipts, which later cells link to the checksums.
    if receipt := read_receipt(run.folder):
        digests = {key: str(digest)[:12] for key, digest in receipt.digests.items()}
        if column := receipt.config.get("client-column"):
            digests["client-column"] = f"{column} of {digests.get('dataset')} {data}"
        for key in digests.keys() & {"fleet", "predictor.file", "client-column"}:
            marks.setdefault(key, []).append(digests[key])
    return marks


def _in_checkpoint(run: Run) -> dict[str, str]:
    """The summaries of 0.1.0 have no contents, but its checkpoints know some of them."""
    with suppress(InputError, LookupError, TypeError):
        known = read_arrays(run.folder / CHECKPOINT, "checkpoint", 1)[1]["fingerprints"]
        return {
            key: known[what].removeprefix("(checksum ").removesuffix(")")
            for key, what in FIXED_CONTENTS.items()
            if what in known
        }
    return {}
