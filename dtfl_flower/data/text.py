"""Finds a table's column of text, and turns it into the ids of characters or tokens."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import PRETRAINED, DataSettings
from dtfl_flower.config.task_kinds import kind_of
from dtfl_flower.data.census import MAX_CHARACTERS, Census, TextCensus
from dtfl_flower.data.identifiers import has_identifying_title
from dtfl_flower.data.preprocessing import require_room
from dtfl_flower.data.schema import Schema, TextFormat
from dtfl_flower.data.sources.columns import LABEL_COLUMNS, NOTES, Examples, find_column, listed
from dtfl_flower.tasks.tokens import FIRST_CHARACTER, NO_TARGET, NO_TOKEN, START, UNKNOWN
from simulation.tables.errors import DataError
from twins.base.arrays import Ints

if TYPE_CHECKING:
    from dtfl_flower.data.table import Table

TEXT_TITLES = ("text", "sentence", "content")
SENTENCE_CHARACTERS = 20
"""A column whose distinct cells are shorter on average holds names or categories."""
TOKENS, CHARACTERS = 128, 200
WINDOW = 40
"""In characters, for next-token prediction. Short examples give a device more steps."""
LONGEST_OF_GROUPS = (0.24, 0.47, 0.71, 0.94)
"""The quantiles of the lengths that 16 rows are padded to, in four groups of like length."""


class Windows(NamedTuple):
    """Texts cut into examples for next-token prediction."""

    x: Ints
    y: Ints
    rows: Ints
    """The text that each is from."""


def text_table(inputs: "NDArray[Any] | Table", wanted: str, source: str) -> "Table":
    """Return only the `wanted` column, or else the one that holds sentences."""
    from simulation.tables.file import column_name

    if isinstance(inputs, np.ndarray):
        return _as_table(inputs, source)
    wanted = wanted if wanted in inputs.columns else column_name(wanted)
    if named := find_column("text-column", wanted, inputs.columns, source):
        return inputs.only([named])
    lengths = {
        name: np.mean(list(map(len, cells.texts[0])))
        for name, cells in inputs.columns.items()
        if cells.is_text and not has_identifying_title(cells)
    }
    titled = [name for name in lengths if name in TEXT_TITLES]
    long = [name for name, length in lengths.items() if length >= SENTENCE_CHARACTERS]
    if len(found := titled or long or list(lengths)) == 1:
        return inputs.only(found)
    if not found:
        raise DataError(f"{source}: none of {listed(inputs.columns)} holds text; set text-column")
    raise DataError(f"{source}: cannot tell which of {listed(found)} is the text; set text-column")


def strings_in(texts: NDArray[Any], source: str) -> list[str]:
    if texts.dtype.kind != "U" or texts.size != len(np.atleast_1d(texts)):
        raise DataError(
            f"{source}: the model or task reads text, so it needs a table with a column of text, "
            "or one string for each example"
        )
    return list(texts.reshape(-1).tolist())


def _as_table(texts: NDArray[Any], source: str) -> "Table":
    import pandas as pd

    from dtfl_flower.data.table import Table

    return Table.from_frame(pd.DataFrame({TEXT_TITLES[0]: strings_in(texts, source)}), source)


def with_text_only(found: Examples, settings: DataSettings) -> Examples:
    source = f"dataset {settings.dataset!r}"
    if settings.input_columns:
        raise DataError("input-columns: a model of text reads one column; set text-column instead")
    train = text_table(found["x_train"], settings.text_column, source)
    (name,) = train.columns
    kept = {"x_train": train}
    if "x_test" in found:
        kept["x_test"] = text_table(found["x_test"], name, source)
    others = [each for each in getattr(found["x_train"], "columns", ()) if each != name]
    unread = f" The model does not read {listed(others)}." if others else ""
    if labels := [
        each for each in others if each in LABEL_COLUMNS and kind_of(settings) == "next-token"
    ]:
        unread += f' To predict that, set label-column = "{labels[0]}".'
    return (
        found | kept | {NOTES: [*found.get(NOTES, ()), f"The text is the column {name}.{unread}"]}
    )


def texts_of(table: "Table") -> list[str]:
    (cells,) = table.columns.values()
    texts, codes = cells.spellings
    return composed([texts[code] for code in codes[table.rows].tolist()])


def composed(texts: list[str]) -> list[str]:
    """Some systems store an accent apart from its letter."""
    return [unicodedata.normalize("NFC", text) for text in texts]


def example_length(settings: DataSettings, model: str) -> int:
    if not model.startswith(PRETRAINED):
        return settings.text_length or (WINDOW if kind_of(settings) == "next-token" else CHARACTERS)
    from dtfl_flower.tasks.adapters.hub import longest_input

    if settings.text_length > (longest := longest_input(model)):
        raise DataError(f"text-length: {model} takes at most {longest:,} tokens")
    if 0 < settings.text_length <= (marks := _tokenizer(model).num_special_tokens_to_add()):
        raise DataError(f"text-length: must be above {marks}, as {model} adds so many tokens")
    return settings.text_length or min(TOKENS, longest)


def text_census(table: "Table", model: str, length: int, fewest_rows: int = 1) -> TextCensus:
    """No character is named that is in under `fewest_rows` rows."""
    texts, (column,) = texts_of(table), table.columns
    if not any(texts):
        raise DataError(f"{table.source}: the column {column} is empty", "its text is empty")
    lengths, common = np.array(list(map(len, texts))), {}
    if model.startswith(PRETRAINED):
        lengths = np.array(list(map(len, _tokens(texts, model, length + 1))))
    else:
        rows = Counter(character for text in texts for character in sorted(set(text)))
        common = {c: n for c, n in rows.most_common(MAX_CHARACTERS) if n >= fewest_rows}
    usual = max(1, round(np.quantile(lengths.clip(max=length), LONGEST_OF_GROUPS).mean()))
    cut = int((lengths > length).sum())
    return TextCensus(column=column, usual_length=usual, cut=cut, characters=common)


def agreed_text(censuses: Sequence[Census], model: str, length: int) -> TextFormat:
    owns = [(each.text, each.examples or 1) for each in censuses if each.text]
    rows = sum((Counter(own.characters) for own, _ in owns), Counter[str]())
    characters = "".join(sorted(character for character, _ in rows.most_common(MAX_CHARACTERS)))
    usual = np.average([own.usual_length for own, _ in owns], weights=[n for _, n in owns])
    vocabulary = FIRST_CHARACTER + len(characters)
    if model.startswith(PRETRAINED):
        characters, vocabulary = "", len(_tokenizer(model))
    return TextFormat(
        column=owns[0][0].column,
        characters=characters,
        vocabulary=vocabulary,
        usual_length=int(np.clip(round(usual), 1, length)),
    )


def _tokenizer(model: str) -> Any:
    from dtfl_flower.tasks.adapters.hub import tokenizer_of

    return tokenizer_of(model)


def _tokens(texts: list[str], model: str, length: int) -> list[list[int]]:
    found: list[list[int]] = _tokenizer(model)(texts, truncation=True, max_length=length).input_ids
    return found


class Encoder:
    """Gives texts the ids of a run's characters, or of its pre-trained model's tokens."""

    def __init__(self, schema: Schema, model: str) -> None:
        assert schema.text
        self._characters, self._model = schema.text.characters, model
        self._length, self._has_tokenizer = schema.input_shape[0], model.startswith(PRETRAINED)
        self._padding = NO_TOKEN if self._has_tokenizer else START

    def beginnings(self, texts: list[str]) -> Ints:
        """Return one example for each text, of which it is the beginning."""
        if not self._has_tokenizer:
            return self._padded(self._ids([text[: self._length] for text in texts]))
        found = _tokens(texts, self._model, self._length)
        return self._padded([own or [self._start] for own in found])

    def windows(self, texts: list[str]) -> Windows:
        """Every token is a target once, and a text's first follows a token that starts it."""
        start, length = self._start, self._length
        inputs, targets, rows = [], [], []
        for row, ids in enumerate(self._ids(texts)):
            before = np.append(start, ids[:-1])
            for first in range(0, len(ids), length):
                inputs.append(before[first : first + length])
                targets.append(ids[first : first + length])
                rows.append(row)
        return Windows(self._padded(inputs), self._padded(targets, NO_TARGET), np.array(rows, int))

    def endings(self, texts: list[str]) -> tuple[Ints, Ints]:
        """Return as much of each text's end as the model takes, and where its last token is."""
        ends = [np.append(self._start, ids)[-self._length :] for ids in self._ids(texts)]
        return self._padded(ends), np.array([len(each) - 1 for each in ends])

    def spelt(self, ids: Ints) -> list[str]:
        if self._has_tokenizer:
            return [_tokenizer(self._model).decode([each]) for each in ids.tolist()]
        spellings = [""] * FIRST_CHARACTER + list(self._characters)
        return [spellings[each] for each in ids.tolist()]

    @property
    def _start(self) -> int:
        if not self._has_tokenizer:
            return START
        own = _tokenizer(self._model)
        marks = (own.bos_token_id, own.eos_token_id, own.pad_token_id)
        return int(next(mark for mark in marks if mark is not None))

    def _ids(self, texts: list[str]) -> list[Ints]:
        if self._has_tokenizer:
            found = _tokenizer(self._model)(texts, add_special_tokens=False, verbose=False)
            return [np.array(own, np.int64) for own in found.input_ids]
        ids = {character: n for n, character in enumerate(self._characters, FIRST_CHARACTER)}
        return [np.array([ids.get(each, UNKNOWN) for each in text], np.int64) for text in texts]

    def _padded(self, parts: Sequence[Any], padding: int | None = None) -> Ints:
        require_room(len(parts) * self._length, "the text")
        filler = self._padding if padding is None else padding
        found = np.full((len(parts), self._length), filler, np.int64)
        for row, part in zip(found, parts, strict=True):
            row[: len(part)] = part
        return found
