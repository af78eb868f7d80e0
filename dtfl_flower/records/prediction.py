"""`dtfl predict`: a finished run's model on new examples."""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dtfl_flower.data.counting import take_census
from dtfl_flower.data.model_inputs import texts_in
from dtfl_flower.data.new_examples import read_examples
from dtfl_flower.data.notes import scale_notes
from dtfl_flower.data.preprocessing import checked_inputs
from dtfl_flower.data.schema import Schema
from dtfl_flower.data.sources.columns import listed
from dtfl_flower.data.table import Table
from dtfl_flower.records.run_data import RunData
from dtfl_flower.records.tables import as_text
from dtfl_flower.tasks.next_token import token_losses
from dtfl_flower.tasks.tokens import NO_TARGET
from dtfl_flower.training.evaluation import Evaluator
from twins.base.arrays import Ints
from twins.base.storage import replacing

LOGITS_AT_ONCE = 2**24


def predict(model: nn.Module, data: RunData, examples: Any) -> pd.DataFrame:
    """Return a row for each example: where it is from, and what the model makes of it."""
    schema, evaluator = data.schema, Evaluator(model, "auto")
    batches: Iterator[tuple[Any, pd.DataFrame | None]]
    if isinstance(examples, str | os.PathLike):
        batches = read_examples(path := Path(examples).expanduser(), schema)
        source = str(path)
    else:
        batches, source = iter([(examples, None)]), "examples"
    parts, notes = [], list[str]()
    for batch, origins in batches:
        batch = data.inputs(batch, source)
        if schema.kind == "next-token":
            table = _continuations(evaluator, data, texts_in(batch, schema, source))
        else:
            answers = evaluator.logits(data.prepare(batch, source)).double()
            table = _measurements(answers, schema) if schema.targets else _classes(answers, schema)
        notes = notes or ([] if schema.text else _notes(batch, schema, source))
        parts.append(table if origins is None else pd.concat([origins, table], axis=1))
    for note in notes:
        logging.getLogger("dtfl").warning("%s", note)
    table = pd.concat(parts, ignore_index=True)
    return table.set_axis(examples.index) if isinstance(examples, pd.DataFrame) else table


def _classes(logits: Tensor, schema: Schema) -> pd.DataFrame:
    chances = logits.softmax(1).numpy()
    table = pd.DataFrame(chances, columns=[f"probability_{c}" for c in schema.classes])
    table.insert(0, "prediction", np.array(schema.classes, object)[chances.argmax(1)].tolist())
    return table


def _measurements(answers: Tensor, schema: Schema) -> pd.DataFrame:
    several = len(schema.targets) > 1
    return pd.DataFrame(
        {
            f"prediction_{target.name}" if several else "prediction": own * target.deviation
            + target.mean
            for target, own in zip(schema.targets, answers.numpy().T, strict=True)
        }
    )


def _continuations(evaluator: Evaluator, data: RunData, texts: list[str]) -> pd.DataFrame:
    """Return each text's likeliest next token, and the perplexity of the text itself."""
    encoder, schema = data.encoder, data.schema
    size = max(1, LOGITS_AT_ONCE // (schema.input_shape[0] * schema.vocabulary))

    def in_batches(x: Ints, along: Ints, reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        cuts = range(size, len(x), size)
        pairs = zip(np.split(x, cuts), np.split(along, cuts), strict=True)
        return torch.cat([reduce(evaluator.logits(own), torch.from_numpy(a)) for own, a in pairs])

    def likeliest(logits: Tensor, places: Tensor) -> Tensor:
        return torch.column_stack(logits[range(len(places)), places].double().softmax(1).max(1))

    chances, ids = in_batches(*encoder.endings(texts), likeliest).numpy().T
    table = pd.DataFrame({"prediction": encoder.spelt(ids.astype(int)), "probability": chances})
    x, y, rows = encoder.windows(texts)
    if not len(x):
        return table.assign(perplexity=np.nan)
    losses = in_batches(x, y, lambda *own: token_losses(*own).sum(1)).numpy()
    sums = pd.DataFrame({"loss": losses, "tokens": (y != NO_TARGET).sum(1)}).groupby(rows).sum()
    return table.assign(perplexity=np.exp(sums["loss"] / sums["tokens"]))


def _notes(batch: "np.ndarray | Table", schema: Schema, source: str) -> list[str]:
    if isinstance(batch, Table):
        if not schema.columns:
            return []
        batch = schema.named(batch, source).only(list(schema.columns))
        census = take_census(batch, [], kept=schema.columns)
        return [*_gap_notes(batch, schema), *scale_notes(schema, source, census)]
    if batch.shape[1:] != schema.input_shape:
        batch = checked_inputs(batch, source)
    census = take_census(batch, [], sequences=len(schema.input_shape) == 2)
    return scale_notes(schema, source, census)


def _gap_notes(table: Table, schema: Schema) -> Iterator[str]:
    missing, empty, unknown = [], [], []
    for name, categories in schema.columns.items():
        if categories is None:
            missing += [name] * bool(np.isnan(table.numbers(name)).any())
            continue
        words = set(table.categories(name)[0])
        empty += [name] * (words == {""})
        if name not in schema.hashed and (new := sorted(words - {"", *categories})):
            unknown.append(f"{name} ({new[0]!r}{', ...' * (len(new) > 1)})")
    if empty:
        yield f"No row has a value in {listed(empty)}."
    if missing:
        yield f"The training mean fills in missing values in {listed(missing)}."
    if unknown:
        yield f"Categories that training did not see count as missing: {listed(unknown)}."


def write_predictions(table: pd.DataFrame, out: Path) -> None:
    for name in table.columns[[not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]]:
        table[name] = table[name].map(lambda cell: as_text(str(cell)))
    with replacing(out) as scratch:
        table.rename(columns=as_text).to_csv(
            scratch, index=False, float_format="%.14g", errors="backslashreplace"
        )
