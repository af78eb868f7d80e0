"""A range of numbers that a search draws a key's values from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from dtfl_flower.config.schema import FIELDS
from twins.base.errors import InputError

DIGITS = 3


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    step: float = 0
    """0 is none."""
    whole: bool = False

    def __contains__(self, value: Any) -> bool:
        is_number = _is_number(value) and (isinstance(value, int) or not self.whole)
        return is_number and self.low <= value <= self.high

    def share(self, value: float) -> float:
        """Return how far `value` lies from `low` (0) towards `high` (1)."""
        low, high, value = map(math.log if self.log else float, (self.low, self.high, value))
        return (value - low) / (high - low)

    def at(self, share: float) -> float:
        """Undo `share`, and round."""
        low, high = self.low, self.high
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        if self.step:
            steps = min(round((value - low) / self.step), int((high - low) / self.step + 1e-9))
            value = low + steps * self.step
        if self.whole:
            return round(value)
        return float(min(max(float(f"{value:.{12 if self.step else DIGITS}g}"), low), high))


def read_range(where: str, key: str, table: Mapping[str, Any]) -> Range:
    kind = FIELDS[key].annotation
    whole = not (kinds := {kind, *get_args(kind)}) & {float}
    if not kinds & {int, float}:
        raise InputError(f"{where}: it takes no range of numbers; list its values")
    if not {"low", "high"} <= table.keys() <= {"low", "high", "log", "step"}:
        raise InputError(f"{where}: a range has low and high, and may have log and step")
    numbers = {name: value for name, value in table.items() if name != "log"}
    for name, value in numbers.items():
        if not _is_number(value) or (whole and value != int(value)):
            raise InputError(
                f"{where}: {name} = {value!r} should be a {'whole' if whole else 'finite'} number"
            )
    low, high, log = table["low"], table["high"], table.get("log", False)
    if not isinstance(log, bool):
        raise InputError(f"{where}: log = {log!r} should be true or false")
    if low >= high:
        raise InputError(f"{where}: low should be less than high")
    if log and low <= 0:
        raise InputError(f"{where}: low should be above 0 if log = true")
    if "step" in table and not 0 < table["step"] <= high - low:
        raise InputError(f"{where}: step should be above 0, and at most high - low")
    number = int if whole else float
    return Range(number(low), number(high), log, number(table.get("step", 0)), whole)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100
