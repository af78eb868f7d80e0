"""Tells the columns that name a row from those that describe it."""

import math
import re

import numpy as np

from dtfl_flower.data.sources.columns import ID_COLUMNS
from dtfl_flower.data.table import Cells
from simulation.tables.errors import DataError
from twins.base.arrays import Floats

ID_WORDS = {"id", "idx", "uuid", "guid", "identifier", "mrn", "ssn"}
OWNERS = "patient|subject|participant|user|customer|account|record|row|serial"
NUMBERED = f"({OWNERS})(id|no|nr|num|number|code|key)?|(case|sample)(id|no|nr|(code)?number)"
PERSONAL = f"({OWNERS}|first|last|full|sur|given|family)?name|e?mail|(email)?address|phone(number)?"
FEWEST_ROWS = 50
FEWEST_TEXTS = 20
"""With fewer rows or values than these, an ordinary column may well be distinct by chance."""
REPEATS_AVOIDED = 20
"""Numbers were handed out if measurements so close together would repeat this much more often."""


def is_identifier(cells: Cells) -> bool:
    """Free text counts too: a value that hardly recurs can only be memorised."""
    words = [w.lower() for w in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", cells.title)]
    joined, is_id = "".join(words), not ID_WORDS.isdisjoint(words[:1] + words[-1:])
    is_numbered = bool(re.fullmatch(NUMBERED, joined))
    if cells.name.lower() in ID_COLUMNS or cells.is_flag:
        return not cells.is_flag
    if cells.is_text:
        texts, codes = cells.texts
        present = np.count_nonzero(np.array(list(map(bool, texts)))[codes])
        return (
            is_id
            or bool(re.fullmatch(PERSONAL, joined))
            or (is_numbered and any(map(str.isdigit, "".join(texts[:FEWEST_TEXTS]))))
            or len(texts) > max(FEWEST_TEXTS, present / 2)
        )
    try:
        values = cells.numbers.astype(float)
    except DataError:
        return is_id or is_numbered
    values = values[~np.isnan(values)]
    return not (values % 1).any() and (is_id or is_numbered or _are_handed_out(values))


def _are_handed_out(values: Floats) -> bool:
    if len(values) < FEWEST_ROWS:
        return False
    if (np.diff(values) > 0).all():
        return True
    gaps = np.diff(np.unique(values))
    repeats = len(values) - 1 - len(gaps)
    if repeats > len(gaps):
        return False
    by_chance = len(values) * math.log(2) / (2 * np.median(gaps))
    return bool(by_chance > REPEATS_AVOIDED * (repeats + 0.5))
