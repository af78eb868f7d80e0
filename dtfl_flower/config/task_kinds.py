"""What `task` says before any data is read."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from dtfl_flower.config.learning import GRU, KINDS, PRETRAINED, DataSettings, Kind
from dtfl_flower.config.references import called, is_reference, load_callable
from twins.base.errors import InputError


def kind_of(settings: DataSettings) -> Kind:
    """A user's task may name the kind that it builds on."""
    name = settings.task
    kind: Any = getattr(own_task(name), "kind", "auto") if is_reference(name) else name
    if kind in KINDS:
        return kind
    if is_reference(name):
        raise InputError(f"task: the kind of {name!r} is {kind!r}, not one of {', '.join(KINDS)}")
    close = "".join(f"; did you mean {each!r}?" for each in get_close_matches(name, KINDS, n=1))
    raise InputError(
        f"task: unknown name {name!r}{close or '.'} "
        f"Choose from {', '.join(KINDS)} or module:callable"
    )


def own_task(reference: str) -> Any:
    return _made(reference, load_callable("task", reference))


@lru_cache(maxsize=1)
def _made(reference: str, factory: Callable[[], Any]) -> Any:
    """The `factory` is part of the key, as a notebook may define it anew."""
    return called("task", reference)


def reads_text(settings: DataSettings, model: str) -> bool:
    asked = bool(settings.text_column) or kind_of(settings) == "next-token"
    return asked or model == GRU or model.startswith(PRETRAINED)
