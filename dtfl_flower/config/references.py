"""Loads what a `module:callable` setting names."""

import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dtfl_flower import PACKAGES
from dtfl_flower.config.learning import PRETRAINED
from twins.base.errors import InputError, users_code

BUNDLE_HINT = (
    ". Under flwr run, a module of your own reaches the server and the nodes only if "
    "fab-include in pyproject.toml lists it"
)


def is_reference(value: str) -> bool:
    named = re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", value) is not None
    return named and not value.startswith(PRETRAINED)


def references_in(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that name code. A column's title or a label may hold a colon too."""
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, str)
        and is_reference(value)
        and not key.endswith(("-column", "-columns", "classes", "metric"))
    }


def load_callable(key: str, reference: str) -> Callable[..., Any]:
    """Import `reference`, also from the working folder; errors name the config `key`."""
    top = re.split(r"[.:]", reference)[0]
    if top in PACKAGES and Path(f"{top}.py").exists():
        raise InputError(f"{key}: rename {top}.py, as dtfl-flower has a package of that name")
    if "" not in sys.path:  # Unlike ".", this follows a later change of the working folder.
        sys.path.append("")
    try:
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        hint = BUNDLE_HINT if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"{key}: cannot load {reference!r} ({error}){hint}") from error
    if not callable(found):
        raise InputError(f"{key}: {reference!r} is not callable")
    return found


def called(key: str, reference: str) -> Any:
    """Return what the callable returns without arguments."""
    factory = load_callable(key, reference)
    with users_code(f"{key}: calling {reference!r}"):
        return factory()
