"""Lists the files that a user has put in a folder."""

from collections.abc import Iterator
from pathlib import Path

from twins.base.errors import InputError


def visible_files(folder: Path) -> list[Path]:
    """Follow links, and leave out what file managers, archivers and notebooks add."""
    try:
        return sorted(_walk(folder, ()))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror})") from error


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):  # A link back up would never end.
        return
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX", "lost+found")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir():
            yield from _walk(path, (*above, real))
        elif path.is_symlink():
            raise InputError(f"{path}: is a link that leads nowhere")
