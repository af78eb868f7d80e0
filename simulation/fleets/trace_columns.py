"""Applies the `trace.*` keys: where a fleet file keeps each quantity, and in which unit."""

from dataclasses import dataclass

from simulation.fleets.settings import TraceSettings
from simulation.tables.file import Column, column_name
from twins.base.errors import InputError
from twins.state import SENSORS

NETWORK = ("downlink_mbps", "latency_s")
NAMES = ("device", "time_s", *SENSORS, "online", "gflops", *NETWORK)
STEMS = {
    "time_s": "time",
    "link_mbps": "link",
    "snr_db": "snr",
    "distance_m": "distance",
    "downlink_mbps": "downlink",
    "latency_s": "latency",
}
"""A column's name in config keys, where that differs."""
_SHARES = {"fraction": 1.0, "percent": 0.01}
_RATES = {
    "Mbit/s": 1,
    "bit/s": 1e-6,
    "kbit/s": 1e-3,
    "Gbit/s": 1e3,
    "B/s": 8e-6,
    "kB/s": 8e-3,
    "MB/s": 8,
}
SCALES: dict[str, dict[str, float]] = {
    "time_s": {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60, "h": 3600, "days": 86400},
    **dict.fromkeys(("link_mbps", "downlink_mbps"), _RATES),
    "latency_s": {"s": 1, "ms": 1e-3},
    "distance_m": {"m": 1, "km": 1e3},
    **dict.fromkeys(("cpu_load", "memory_load", "battery"), _SHARES),
}
_SPELLINGS = {
    "bit/s": ("bps",),
    "kbit/s": ("kbps", "kbit", "kbits"),
    "Gbit/s": ("gbps",),
    "B/s": ("bytes_s", "bytes_per_s"),
    "ms": ("millis", "milliseconds"),
    "min": ("minutes",),
    "h": ("hours",),
    "percent": ("pct",),
}


@dataclass(frozen=True)
class Source:
    """Where one of the standard columns comes from."""

    name: str
    key: str
    """Its config keys, less `-column` or `-unit`."""
    title: str
    unit: str
    """Empty where there is no choice."""

    @property
    def scale(self) -> float:
        return SCALES[self.name][self.unit] if self.unit else 1.0

    @property
    def advice(self) -> str:
        """What to add to the refusal of a value that is out of range."""
        if not self.unit:
            return ""
        if self.unit == "fraction":
            return f'; if the column is in percent, set {self.key}-unit = "percent"'
        return f'; is {self.key}-unit = "{self.unit}" right?'

    def require_unit(self, column: Column) -> None:
        """Refuse a title such as `Rate (kbps)` whose column was mapped without its unit."""
        if self.scale != 1:
            return
        # Only the letter's case tells bits from bytes.
        title = self.title.replace("Bps", "B/s").replace("b/s", "bit/s")
        for unit, scale in SCALES.get(self.name, {}).items():
            endings = tuple(f"_{word}" for word in (column_name(unit), *_SPELLINGS.get(unit, ())))
            if scale != 1 and f"_{column_name(title)}".endswith(endings):
                raise InputError(
                    f"{column.path}: the column {self.title!r} seems to be in {unit}, not "
                    f'{self.unit}; set {self.key}-unit = "{unit}", or rename the column'
                )


def sources(settings: TraceSettings) -> dict[str, Source]:
    found = {}
    for name in NAMES:
        stem = STEMS.get(name, name)
        title, unit = getattr(settings, f"{stem}_column"), getattr(settings, f"{stem}_unit", "")
        found[name] = Source(name, f"trace.{stem.replace('_', '-')}", title or name, unit)
    return found
