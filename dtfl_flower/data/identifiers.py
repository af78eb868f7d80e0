"""Tells the columns that name a row from those that describe it."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dtfl_flower.data.census import ColumnCensus, Moment, Tally, pooled_moments
from dtfl_flower.data.sources.columns import ID_COLUMNS
from simulation.tables.errors import DataError

if TYPE_CHECKING:
    from dtfl_flower.data.table import Cells

ID_WORDS = {"id", "idx", "pid", "uuid", "guid", "identifier", "mrn", "ssn"}
OWNERS = "patient|subject|participant|user|customer|account|record|row|serial"
NUMBERED = f"({OWNERS})(id|no|nr|nbr|num|number|code|key)?|(case|sample)(id|no|nr|(code)?number)"
PERSONAL = f"({OWNERS}|first|last|full|sur|given|family)?name|e?mail|(email)?address|phone(number)?"
FEWEST_ROWS = 50
FEWEST_TEXTS = 20
"""With fewer rows or values than these, an ordinary column may well be distinct by chance."""
REPEATS_AVOIDED = 20
"""Numbers were handed out if measurements so close together would repeat this much more often."""


def has_identifying_title(cells: "Cells") -> bool:
    words = [w.lower() for w in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", cells.title)]
    joined, is_id = "".join(words), not ID_WORDS.isdisjoint(words[:1] + words[-1:])
    is_numbered = bool(re.fullmatch(NUMBERED, joined))
    if cells.name.lower() in ID_COLUMNS or cells.is_flag:
        return not cells.is_flag
    if cells.is_text:
        return (
            is_id
            or bool(re.fullmatch(PERSONAL, joined))
            or (is_numbered and any(map(str.isdigit, "".join(cells.texts[0][:FEWEST_TEXTS]))))
        )
    try:
        return (is_id or is_numbered) and not (cells.numbers.astype(float) % 1 > 0).any()
    except DataError:
        return True


def tally_of(cells: "Cells", fewest_rows: int) -> Tally | None:
    """Return None for fractions, which name no rows."""
    in_order, by_chance = False, 0.0
    if cells.is_text:
        texts, codes = cells.texts
        counts = np.bincount(codes, minlength=len(texts))[list(map(bool, texts))]
    else:
        values = cells.numbers.astype(float)
        if ((values := values[~np.isnan(values)]) % 1).any():
            return None
        distinct, counts = np.unique(values, return_counts=True)
        if len(distinct) >= max(2, fewest_rows):
            in_order = bool((np.diff(values) > 0).all() or (np.diff(values) < 0).all())
            by_chance = len(values) * math.log(2) / (2 * float(np.median(np.diff(distinct))))
    once, twice = (int((counts == times).sum()) for times in (1, 2))
    return Tally(int(counts.sum()), len(counts), once, twice, in_order, round(by_chance, 2))


def identifies(owns: Sequence[ColumnCensus]) -> bool:
    """Judge one column by all its holders' figures together.

    Free text counts too: a value that hardly recurs can only be memorised.
    """
    if any(own.kept for own in owns):
        return False
    if 2 * sum(own.identifier for own in owns) >= len(owns):
        return True
    texts = [own for own in owns if own.kind == "text"]
    numbers = [own for own in owns if own.kind == "numbers" and not own.fault]
    if len(texts) > len(numbers):
        tallies = [own.tally for own in texts if own.tally]
        return distinct_values(tallies) > max(FEWEST_TEXTS, sum(t.cells for t in tallies) / 2)
    return all(own.tally for own in numbers) and _are_handed_out(numbers)


def distinct_values(tallies: Sequence[Tally]) -> float:
    """Estimate how many values the holders have between them, by Chao's extrapolation."""
    if not (total := sum(each.cells for each in tallies)):
        return 0
    counts = np.array([each[:4] for each in tallies], float)
    cells, distinct, once, twice = (counts[:, 0] / total) @ counts
    # What a typical holder lacks, and how much of it the others would add if it had no end.
    unseen, added = once**2 / max(2 * twice, 1e-9), once * (total / cells - 1)
    estimate = distinct - (unseen * math.expm1(-added / unseen) if once else 0)
    return float(max(estimate, counts[:, 1].max()))


def _are_handed_out(owns: Sequence[ColumnCensus]) -> bool:
    tallies = [own.tally for own in owns if own.tally]
    cells, distinct = sum(t.cells for t in tallies), sum(t.distinct for t in tallies)
    repeats = cells - distinct
    if cells < FEWEST_ROWS or repeats >= distinct:
        return False
    if sum(each.cells - 1 for each in tallies if each.in_order) >= max(FEWEST_ROWS - 1, cells / 2):
        return True
    if sum(each.by_chance for each in tallies) > REPEATS_AVOIDED * (repeats + 0.5):
        return True
    if len(owns) == 1:
        return False
    if 2 * sum(own.tally.cells for own in owns if own.tally and identifies([own])) > cells:
        return True
    # Thinly spread, a running number shows by its width: N in a row have a variance of N² / 12.
    (pooled,) = pooled_moments([[own.numbers or Moment(0, 0, 0)] for own in owns])
    return not repeats and 0.95 < math.sqrt(12 * pooled.variance) / cells < 1.1
