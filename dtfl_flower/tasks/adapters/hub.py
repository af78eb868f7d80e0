"""Finds the files of a model named `hf:OWNER/NAME` or `hf:PATH`, and loads them.

Only safetensors are read, and no code that comes with a model is run."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dtfl_flower.config.learning import PRETRAINED
from twins.base.errors import InputError

CONFIG = "config.json"
FILES = ["*.json", "*.txt", "*.model", "model.safetensors", "model-*.safetensors"]
ANSWER_S = 10.0
UNSTATED_LENGTH = 1_000_000
"""A tokenizer that does not know its model's limit gives more than this."""


def source_of(model: str) -> str:
    """Return the folder or the name on the Hub."""
    return model.removeprefix(PRETRAINED)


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
    """Load with the class of transformers that is named `kind`."""
    if missing := [name for name in ("transformers", "peft") if not find_spec(name)]:
        raise InputError(f"model: {model} needs {missing[0]}: pip install 'dtfl-flower[hf]'")
    folder = folder_of(model)
    import transformers

    with _explained(f"cannot load {model}"), quiet():
        return getattr(transformers, kind).from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, **options
        )


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each of the libraries below has errors of its own.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"model: {failure} ({reason})") from error


@cache
def folder_of(model: str) -> Path:
    source = source_of(model)
    if not (source and (folder := Path(source).expanduser()).is_dir()):
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            raise InputError(f"model: {source!r} is neither a folder nor a name like OWNER/NAME")
        folder = _cached(source) or _downloaded(source)
    if not (folder / CONFIG).is_file():
        raise InputError(f"model: {model} has no {CONFIG}, so it is no model of transformers")
    if not _has_weights(folder):
        raise InputError(f"model: {model} has no model.safetensors, and other formats are not read")
    return folder


def _has_weights(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
        return all(n.endswith(".safetensors") and (folder / n).is_file() for n in shards.values())
    return (folder / "model.safetensors").is_file()


def _cached(name: str) -> Path | None:
    """The Hub is not asked, so this is quick with no network, and the revision stays the same."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(found := try_to_load_from_cache(name, CONFIG), str):
        return None
    folder = Path(found).parent
    return folder if _has_weights(folder) and any(folder.glob("tokenizer*")) else None


def _downloaded(name: str) -> Path:
    import huggingface_hub as hub

    with _explained(f"{name} is not a folder, and is not in the cache or to be had from the Hub"):
        # Unlike a download, this gives up at once.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, CONFIG), timeout=ANSWER_S)
        return Path(hub.snapshot_download(name, allow_patterns=FILES, ignore_patterns="*/*"))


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
