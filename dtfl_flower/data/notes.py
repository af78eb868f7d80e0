"""Says what was decided about the user's data."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from dtfl_flower.data.census import Census, Moment
from dtfl_flower.data.preprocessing import pixel_gain
from dtfl_flower.data.scales import input_moments, odd_scale, run_moments
from dtfl_flower.data.schema import Schema, label_key
from dtfl_flower.data.sources.columns import listed


def node_notes(schema: Schema, censuses: Mapping[str, Census]) -> list[str]:
    examples = sum(each.examples for each in censuses.values())
    inputs = f"the shape {schema.input_shape}"
    if schema.text or schema.columns:
        inputs = "text" if schema.text else f"the columns {listed(schema.columns)}"
    notes = [
        f"{listed(censuses)} hold {examples:,} training examples, with {inputs}.",
        *[f"The classes are {listed(list(map(str, schema.classes)))}."] * bool(schema.classes),
    ]
    held = {
        name: set(map(label_key, each.classes)) for name, each in censuses.items() if schema.classes
    }
    holders = Counter(key for keys in held.values() for key in keys)
    apart = [name for name, keys in held.items() if all(holders[key] == 1 for key in keys)]
    if 0 < len(apart) < len(held) or len(apart) == 2:
        notes.append(f"No other node has a class of {listed(apart)}; are they spelt alike?")
    # A pooled mean and deviation would hide the very node that skews them.
    moments = {name: input_moments(schema, each) for name, each in censuses.items()}
    inputs_held: dict[str, list[Moment]] = {}
    for own in moments.values():
        for name, moment in own.items():
            inputs_held.setdefault(name, []).append(moment)
    usual = {name: _median(each) for name, each in inputs_held.items()}
    return notes + [
        n for name in censuses for n in scale_notes(schema, name, censuses[name], usual)
    ]


def _median(moments: list[Moment]) -> Moment:
    middle = (len(moments) - 1) // 2
    return Moment(*(sorted(figures)[middle] for figures in zip(*moments, strict=True)))


def scale_notes(
    schema: Schema, name: str, census: Census, usual: Mapping[str, Moment] | None = None
) -> list[str]:
    """Compare the examples of `name` with the `usual` moments, by default the run's."""
    notes = []
    if pixel_gain(census.pixel_max, schema.pixel_max) != 1:
        notes.append(
            f"{name}: pixels from 0 to {census.pixel_max} are brought to the run's range, "
            f"0 to {schema.pixel_max}."
        )
    if not schema.ids and (
        odd := odd_scale(input_moments(schema, census), usual or run_moments(schema))
    ):
        notes.append(f"{name}: {odd}")
    return notes


def schema_notes(schema: Schema, censuses: Collection[Census], chosen: bool) -> list[str]:
    """`chosen` says that the labels decided on the task."""
    gaps: Counter[str] = Counter()
    unused: dict[str, None] = {}
    unlabelled = 0
    for census in censuses:
        unlabelled += census.unlabelled
        for name, own in census.columns.items():
            if name in schema.columns:
                gaps[name] += own.missing if schema.columns[name] is None else 0
            elif name not in schema.identifiers:
                unused[name] = None
        if len(census.shape) == 1:
            counts = (each.count or census.examples for each in census.channels)
            gaps.update({str(n): census.examples - count for n, count in enumerate(counts)})
    texts = [f"{name} ({len(kinds)})" for name, kinds in schema.columns.items() if kinds]
    encoding = [f"Text is encoded as categories in {listed(texts)}."] if texts else []
    if schema.hashed:
        encoding.append(
            f"Values too rare on each node to leave it are encoded by checksum in "
            f"{listed(schema.hashed)}; if one names people, leave it out with input-columns."
        )
    if gaps := +gaps:
        encoding.append(
            f"The training mean fills in {gaps.total():,} missing "
            f"value{'s' * (gaps.total() > 1)} in {listed(gaps)}."
        )
    notes = [*_task_notes(schema, censuses, chosen), *[" ".join(encoding)] * bool(encoding)]
    if unlabelled:
        notes.append(f"Rows without a label are left out: {unlabelled:,}.")
    if schema.identifiers:
        notes.append(
            f"Left out as identifiers or free text: {listed(schema.identifiers)}. To use one, "
            f'set input-columns = "*, {schema.identifiers[0]}".'
        )
    if unused:
        notes.append(f"Left out as empty, or absent from too many nodes: {listed(unused)}.")
    return notes


def _task_notes(schema: Schema, censuses: Collection[Census], chosen: bool) -> Iterator[str]:
    if chosen and schema.targets:
        advice = ' If they are classes, set task = "classification".' * (len(schema.targets) == 1)
        yield f"The task is regression, as the labels look like measurements.{advice}"
    elif chosen and schema.classes:
        doubt = len(schema.classes) > 2 and schema.label and isinstance(schema.classes[0], int)
        advice = ' If they are measurements, set task = "regression".' if doubt else ""
        yield f"The task is classification, with {len(schema.classes):,} classes.{advice}"
    if not (text := schema.text):
        return
    unit = "characters" if text.characters else "tokens"
    if schema.kind == "next-token":
        yield f"The task is next-token prediction, in examples of {schema.input_shape[0]} {unit}."
    elif cut := sum(each.text.cut for each in censuses if each.text):
        yield f"Texts cut to their first {schema.input_shape[0]} {unit} (text-length): {cut:,}."
