"""Notices numbers that are on another scale than the run's, and mends those of pixels."""

import math
from collections.abc import Mapping

from dtfl_flower.data.census import Census, Moment
from dtfl_flower.data.preprocessing import pixel_gain
from dtfl_flower.data.schema import Schema

FEWEST_VALUES = 10
FAR_DEVIATIONS = 4
WIDER, FAR_WIDER = 8, 100
"""Ratios of deviations. The first needs the means to differ too, as rare large values reach it."""


def channel_moments(census: Census, channels: int, pixel_max: int) -> list[Moment]:
    """Return a holder's moments once its pixels have the run's range and colours."""
    gain = pixel_gain(census.pixel_max, pixel_max)
    own = [Moment(n, mean * gain, variance * gain**2) for n, mean, variance in census.channels]
    return own * (channels // len(own))


def input_moments(schema: Schema, census: Census) -> dict[str, Moment]:
    """Return a fitting holder's moments, by the names of the run's inputs."""
    if schema.columns or schema.text:
        numbers = (name for name, categories in schema.columns.items() if categories is None)
        found = {f"the column {name}": census.columns[name].numbers for name in numbers}
    elif len(schema.input_shape) == 2:
        found = dict(zip(_names(schema), census.features, strict=False))
    else:
        moments = channel_moments(census, schema.input_shape[0], schema.pixel_max)
        found = dict(zip(_names(schema), moments, strict=True))
    return {name: own for name, own in found.items() if own and own.count >= FEWEST_VALUES}


def run_moments(schema: Schema) -> dict[str, Moment]:
    """Return those of the training examples, which only a standardised run keeps."""
    stored = zip(_names(schema), schema.mean, schema.deviation, strict=False)
    # A constant is stored with a deviation of 1.
    return {name: Moment(1, mean, spread**2) for name, mean, spread in stored if spread != 1}


def odd_scale(own: Mapping[str, Moment], usual: Mapping[str, Moment]) -> str:
    """Say which input is plainly on another scale, if any is."""
    odd = [name for name in own if name in usual and _are_apart(own[name], usual[name])]
    if not odd:
        return ""
    first, other = (
        f"{each.mean:.3g} ± {math.sqrt(each.variance):.3g}" for each in (own[odd[0]], usual[odd[0]])
    )
    more = f", and {len(odd) - 1:,} more are as far off" * (len(odd) > 1)
    return f"{odd[0]} is {first}, against the usual {other}{more}. Are the units the same?"


def _are_apart(own: Moment, usual: Moment) -> bool:
    narrow, wide = sorted(map(math.sqrt, (own.variance, usual.variance)))
    gap = abs(own.mean - usual.mean)
    is_far = gap > FAR_DEVIATIONS * math.sqrt((own.variance + usual.variance) / 2)
    is_wider = 0 < narrow * (WIDER if 3 * gap > wide else FAR_WIDER) < wide
    return usual.variance > 0 and (is_far or is_wider)


def _names(schema: Schema) -> list[str]:
    """Return a name for each entry of `mean`."""
    if not schema.columns:
        shape = schema.input_shape
        kind, count = ("channel", shape[0]) if len(shape) == 3 else ("feature", shape[-1])
        return [f"{kind} {number}" for number in range(count)]
    return [f"the column {name}" for name, width in schema.widths.items() for _ in range(width)]
