"""A digest of the code behind a `module:callable`, by which records notice that it has changed."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from dtfl_flower import PACKAGES
from dtfl_flower.config.references import load_callable

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_IMPORTERS = ("import_module", "__import__")
_first_seen: dict[str, tuple[Callable[..., Any], str]] = {}


def code_digest(key: str, reference: str) -> str:
    """Cover the module as it is on disk, and the user's modules that it imports at any depth.

    Comments, layout, and the module's own name and place do not count.
    """
    found = load_callable(key, reference)
    module, _, name = reference.partition(":")
    path = _file_of(module)
    if path is None:
        sources = [_source_of(found)]
    elif _is_installed(path):
        sources = _installed_sources(module, path)
    else:
        sources = list(_sources(module))
    return _digest(name, *sources)


def running_code_digest(key: str, reference: str) -> str:
    """As `code_digest`, for this process, which goes on running what it first imported.

    After an edit it may run the old code, the new or some of each, so its digest matches neither.
    """
    now, found = code_digest(key, reference), load_callable(key, reference)
    if reference not in _first_seen or _first_seen[reference][0] != found:
        _first_seen[reference] = found, now
    first = _first_seen[reference][1]
    return now if first == now else _digest(first, now)


def _digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()


def _source_of(found: Callable[..., Any]) -> str:
    """A notebook's module has no file, but its functions have their source."""
    with suppress(OSError, TypeError):
        return inspect.getsource(found)
    return ""


def _is_installed(path: Path) -> bool:
    """It may be in another environment, which this one has on its path."""
    return bool(_LIBRARY_FOLDERS & {*path.parts}) or path.is_relative_to(_STANDARD_LIBRARY)


def _installed_sources(module: str, path: Path) -> list[str]:
    """Take an installed package whole: following a large library's imports takes many seconds."""
    folders = _folders_of(module.partition(".")[0])
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))] or [path]
    return [module, *(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)]


def _sources(first: str) -> Iterator[str]:
    """Yield the code that importing a module runs, but for libraries'."""
    waiting, seen = [first], {""}
    while waiting:
        module = waiting.pop()
        if module in seen or module.partition(".")[0] in ("dtfl_flower", *PACKAGES):
            continue
        seen.add(module)
        waiting.append(parent := module.rpartition(".")[0])
        if (path := _file_of(module)) and not _is_installed(path):
            source, imports = _parsed(path.read_bytes())
            yield source
            for name in imports:
                with suppress(ImportError):
                    waiting.append(
                        resolve_name(name, module if path.stem == "__init__" else parent)
                    )


@lru_cache(maxsize=1024)
def _parsed(content: bytes) -> tuple[str, list[str]]:
    """Return a module's code without its comments, and what it may import, also in functions."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # A compiled module, or one that is never really imported.
        return hashlib.sha256(content).hexdigest(), []
    imports = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                imports += [each.name for each in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                start = "." * level + (f"{module}." if module else "")
                imports += [start + each.name for each in names]
            case ast.Call(
                func=ast.Name(id=called) | ast.Attribute(attr=called),
                args=[ast.Constant(value=str(name)), *_],
            ) if called in _IMPORTERS:
                imports.append(name)
    return ast.unparse(tree), imports


def _file_of(module: str) -> Path | None:
    return next((path for path in _places_of(module) if path.is_file()), None)


def _folders_of(module: str) -> list[Path]:
    return [path for path in _places_of(module) if path.is_dir()]


def _places_of(module: str) -> list[Path]:
    """Return where a module's file and its submodules may be, without importing anything."""
    parent, _, name = module.rpartition(".")
    if loaded := sys.modules.get(module):
        file, folders = vars(loaded).get("__file__"), vars(loaded).get("__path__")
    elif parent:
        endings = (f"{name}/__init__.py", f"{name}.py", name)
        return [folder / ending for folder in _folders_of(parent) for ending in endings]
    elif spec := find_spec(module):
        file, folders = spec.has_location and spec.origin, spec.submodule_search_locations
    else:
        return []
    return [Path(place).absolute() for place in (file, *(folders or ())) if place]
