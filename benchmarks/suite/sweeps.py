"""Makes each scenario's sweep file from search.toml and scenarios.toml."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtfl_flower.config.schema import DEFAULTS, Values, read_values

HERE = Path(__file__).resolve().parent


def read(name: str) -> dict[str, Any]:
    return tomllib.loads((HERE / name).read_text(encoding="utf-8"))


def by_strategy(tables: list[tuple[str, Values]]) -> dict[str, Values]:
    """Lay tables that name several strategies over each other."""
    merged: dict[str, Values] = {}
    for names, table in tables:
        for name in names.split(", "):
            merged[name] = merged.get(name, {}) | table
    return merged


def varied(space: Values) -> list[str]:
    return [key for key, axis in space.items() if isinstance(axis, list | dict)]


SEARCH = read("search.toml")
SPACES = by_strategy(list(SEARCH["strategies"].items()))
FIRST_STARTS = by_strategy(
    [(each.get("strategy", ", ".join(SPACES)), each) for each in SEARCH["tuning"]["start"]]
)


@dataclass(frozen=True)
class Scenario:
    name: str
    base: str
    trials: int
    config: Values
    rivals: int = 0
    scale: Values = field(default_factory=dict)
    shift: Values = field(default_factory=dict)
    start: Values = field(default_factory=dict)
    levers: Values = field(default_factory=dict)

    def sweep(self, base: Path, inputs: Values, starts: dict[str, Values]) -> dict[str, Any]:
        """Return the sweep of the strategies that `starts` names."""
        spaces = {name: SPACES[name] | (self.levers if name != "twin" else {}) for name in starts}
        if read_values(base).get("uplink") == "independent" and "fedcs" in spaces:
            del spaces["fedcs"]["fedcs.uploads"]
        begin = [
            {"strategy": name, **{k: v for k, v in own.items() if k in varied(spaces[name])}}
            for name, own in ((n, self._adapted(own) | self.start) for n, own in starts.items())
        ]
        return {
            "base": str(base),
            "seeds": SEARCH["seeds"],
            "config": SEARCH["config"] | self.config | inputs,
            "strategies": {name: self._adapted(space) for name, space in spaces.items()},
            "tuning": {"seeds": SEARCH["tuning"]["seeds"], "trials": self.trials, "start": begin},
        }

    def _adapted(self, table: Values) -> Values:
        def moved(key: str, value: Any) -> Any:
            if isinstance(value, dict):
                return value | {end: moved(key, value[end]) for end in ("low", "high")}
            value = value * self.scale.get(key, 1) + self.shift.get(key, 0)
            return max(1, round(value)) if type(DEFAULTS[key]) is int else float(f"{value:.3g}")

        changed = self.scale | self.shift
        return {key: moved(key, own) if key in changed else own for key, own in table.items()}


SCENARIOS = {name: Scenario(name, **table) for name, table in read("scenarios.toml").items()}
