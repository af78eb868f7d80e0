"""Finds the files of a model named `hf:OWNER/NAME` or `hf:PATH`, and loads them.

Only safetensors are read, and no code that comes with a model is run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from twins.base.errors import InputError

PREFIX = "hf:"
UNSTATED_LENGTH = 1_000_000
"""A tokenizer that does not know its model's limit gives more than this."""


def source_of(model: str) -> str:
    """Return the folder or the name on the Hub."""
    return model.removeprefix(PREFIX)


@contextmanager
def quiet() -> Iterator[None]:
    """Loading would draw progress bars, and warn that a new head has not been trained."""
    from transformers.utils import logging as their_logging

    level, bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity(logging.ERROR)
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        their_logging.set_verbosity(level)
        if bars:
            their_logging.enable_progress_bar()


def load(kind: str, model: str, **options: Any) -> Any:
    """Load with the class of transformers named `kind`. The Hub is asked only for what is not in
    the cache, so that a cached model loads at once with no network."""
    if missing := [name for name in ("transformers", "peft") if not find_spec(name)]:
        raise InputError(f"model: {model} needs {missing[0]}: pip install 'dtfl-flower[hf]'")
    import transformers

    source = source_of(model)
    if not (is_local := Path(source).is_dir()) and not _may_be_on_hub(source):
        raise InputError(f"model: {source!r} is neither a folder nor a name like OWNER/NAME")
    for offline in (True,) if is_local else (True, False):
        try:
            with quiet():
                return getattr(transformers, kind).from_pretrained(
                    source, local_files_only=offline, trust_remote_code=False, **options
                )
        except Exception as error:  # Each library below has errors of its own.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    raise InputError(f"model: cannot load {model}: {reason}")


def _may_be_on_hub(source: str) -> bool:
    return bool(source) and source[0] not in "./~" and source.count("/") <= 1


@cache
def config_of(model: str) -> Any:
    return load("AutoConfig", model)


@cache
def tokenizer_of(model: str) -> Any:
    """It pads on the right, and has a token to do that with."""
    config_of(model)
    tokenizer = load("AutoTokenizer", model, padding_side="right")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # It was made up, from no files.
        raise InputError(f"model: {model} has no tokenizer")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise InputError(f"model: the tokenizer of {model} has no token to pad with")
    return tokenizer


def longest_input(model: str) -> int:
    """Return how many tokens the model can read."""
    positions = getattr(config_of(model), "max_position_embeddings", None) or UNSTATED_LENGTH
    return int(min(positions, tokenizer_of(model).model_max_length))
