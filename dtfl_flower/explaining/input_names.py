"""The predictor's inputs in plain words, with their encoding undone."""

import math
from collections.abc import Callable

_INPUTS: dict[str, tuple[str, str, Callable[[float], float]]] = {
    "bandwidth": ("Upload rate on its share", "{:.3g} Mbit/s", math.exp),
    "network": ("Signal-to-noise ratio", "{:.3g} dB", float),
    "distance": ("Distance", "{:.0f} m", math.exp),
    "cpu_load": ("CPU load", "{:.0%}", float),
    "memory_load": ("Memory load", "{:.0%}", float),
    "battery": ("Battery", "{:.0%}", float),
    "pruning_ratio": ("Pruning ratio", "{:.0%}", float),
    "time_over_deadline": ("Time for all the steps", "{:.0%} of the deadline", math.exp),
    "expected_time_over_deadline": ("Expected time", "{:.0%} of the deadline", math.exp),
    "least_time_over_deadline": ("Time for the least work", "{:.0%} of the deadline", math.exp),
    "transfer_over_deadline": ("Time for the transfers", "{:.0%} of the deadline", math.exp),
    "step_over_deadline": ("Time for one step", "{:.0%} of the deadline", math.exp),
    "stops_in_time": ("May stop early to upload", "", float),
    "deadline": ("Length of the deadline", "{:.3g} s", math.exp),
    "link_trend": ("Newest link rate", "{:.0%} of that expected", math.exp),
    "link_swing": ("Swings of the link", "a factor of {:.2f}", lambda x: math.exp(x * x)),
    "link_doubt": ("Doubt about the link", "a factor of {:.2f}", math.exp),
    "speed_doubt": ("Doubt about its speed", "a factor of {:.2f}", math.exp),
    "miss_rate": ("Recent rounds missed", "{:.0%}", float),
    "age": ("Age of the readings", "{:.3g} s", math.expm1),
    "energy_over_battery": ("Energy needed", "{:.1%} of the battery", float),
    "memory_over_free": ("Memory needed", "{:.1%} of that free", float),
}
_LIMITS = {
    **{name: (-4, 2) for name in _INPUTS if name.endswith(("_over_deadline", "_trend"))},
    "network": (-40, 60),
    "distance": (math.log(10), math.log(2e4)),
    "deadline": (math.log(0.3), math.log(120)),
    "link_swing": (-math.inf, math.sqrt(3)),
    "age": (-math.inf, math.log1p(120)),
    "energy_over_battery": (-math.inf, 2),
    "memory_over_free": (-math.inf, 2),
}
"""Where `predictor.features` clips an input, so that the true value may lie beyond."""


def describe_input(name: str, value: float) -> str:
    label, form, decode = _INPUTS[name.removesuffix("_missing")]
    if name.endswith("_missing"):
        label, form = f"{label} is missing", ""
    if math.isnan(value):
        return f"{label}: unknown"
    low, high = _LIMITS.get(name, (-math.inf, math.inf))
    bound = "at most " if value < low + 1e-5 else "at least " if value > high - 1e-5 else ""
    return f"{label}: {bound}{form.format(decode(value)) or ('yes' if value else 'no')}"
