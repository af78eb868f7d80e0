"""Reads a folder of images, whose subfolders name the classes and perhaps the clients."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.learning.dataset_columns import CLIENTS, roles_of
from dtfl_flower.learning.preprocessing import require_room
from dtfl_flower.learning.settings import DataSettings
from twins.errors import InputError
from twins.storage import Arrays

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
TEST_SPLITS = ("test", "validation", "valid", "val")


def visible_files(folder: Path) -> list[Path]:
    """Leave out what file managers, archivers and notebooks put beside the data."""
    return sorted(
        path
        for path in folder.rglob("*")
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        and path.is_file()
    )


def is_image_folder(folder: Path) -> bool:
    """With a metadata file or Parquet files, it is a Hugging Face data set instead."""
    files = visible_files(folder)
    return any(path.suffix.lower() in IMAGE_SUFFIXES for path in files) and not any(
        path.stem == "metadata" or path.suffix in (".parquet", ".arrow") for path in files
    )


def read_images(folder: Path, settings: DataSettings) -> Arrays:
    """The levels of subfolders are the columns `folder1`, `folder2` and so on."""
    tops = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    roots = {"train": tops.get("train", folder)}
    if "train" in tops and (tests := [tops[name] for name in TEST_SPLITS if name in tops]):
        roots["test"] = tests[0]
    arrays, files = {}, {}
    for split, root in roots.items():
        files[split] = [p for p in visible_files(root) if p.suffix.lower() in IMAGE_SUFFIXES]
        levels = _levels(root, files[split])
        own = settings
        if split == "test" and len(levels) == 1:  # A test set need not be split by client.
            own = DataSettings()
        others = [name for name in levels if name != own.client_column.lower()]
        roles = roles_of(levels, own, str(root), others[-1] if others else None)
        arrays[f"y_{split}"] = levels[roles.label]
        if roles.client and split == "train":
            arrays[CLIENTS] = levels[roles.client]
    paths = [path for split in files.values() for path in split]
    pixels = stack_pictures(((str(path), _open(path)) for path in paths), len(paths))
    parts = np.split(pixels, [len(files["train"])])
    return arrays | {f"x_{split}": part for split, part in zip(files, parts, strict=False)}


def stack_pictures(pictures: Iterable[tuple[str, Any]], count: int) -> NDArray[Any]:
    """Stack `count` named Pillow images, in colour if any is."""
    pixels: list[NDArray[Any]] = []
    for name, picture in pictures:
        image = np.asarray(picture if picture.mode in ("L", "I;16") else picture.convert("RGB"))
        require_room(count * image.size, f"{name} and the other images")
        if pixels and image.shape[:2] != pixels[0].shape[:2]:
            raise InputError(
                f"{name}: is {image.shape[1]}x{image.shape[0]} pixels, but those before it are "
                f"{pixels[0].shape[1]}x{pixels[0].shape[0]}; a data set needs images of one size"
            )
        pixels.append(image)
    if any(image.ndim == 3 for image in pixels):
        # Collections of photographs often hold a few grey ones.
        pixels = [image if image.ndim == 3 else np.dstack([image] * 3) for image in pixels]
    return np.stack(pixels)


def _levels(root: Path, files: list[Path]) -> Arrays:
    if not files:
        raise InputError(f"{root}: holds no images")
    folders = [path.relative_to(root).parts[:-1] for path in files]
    depth = max(1, *map(len, folders))
    for path, parts in zip(files, folders, strict=True):
        if len(parts) != depth:
            raise InputError(f"{path}: every image must be {depth} deep in a folder for its class")
    return {f"folder{level}": names for level, names in enumerate(np.array(folders).T, start=1)}


def _open(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as picture:
            return ImageOps.exif_transpose(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({error})") from error
