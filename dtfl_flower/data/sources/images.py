"""Reads a folder of images, whose subfolders name the classes and perhaps the clients."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.data.preprocessing import require_room
from dtfl_flower.data.sources.columns import CLIENTS, NOTES, roles_of
from dtfl_flower.data.sources.splits import choose_splits, split_of
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.folders import visible_files

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
GREY_MODES = ("L", "F", "I", "I;16", "I;16L", "I;16B", "I;16N")
"""Converting these to RGB would round or clip their values to 8 bits."""
LUMA = np.array([0.299, 0.587, 0.114])


def is_image_folder(folder: Path) -> bool:
    """With a metadata file or Parquet files, it is a Hugging Face data set instead."""
    files = visible_files(folder)
    return any(path.suffix.lower() in IMAGE_SUFFIXES for path in files) and not any(
        path.stem == "metadata" or path.suffix in (".parquet", ".arrow") for path in files
    )


def read_images(folder: Path, settings: DataSettings) -> Arrays:
    """The levels of subfolders are the columns `folder1`, `folder2` and so on."""
    images = [path for path in visible_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]
    roots, notes = _split_roots(folder, images)
    arrays, files = {NOTES: np.array(notes, str)}, {}
    for split, root in roots.items():
        files[split] = [path for path in images if path.is_relative_to(root)]
        levels = _levels(root, files[split])
        own = settings
        if split == "test" and len(levels) == 1:  # A test set need not be split by client.
            own = DataSettings()
        others = [name for name in levels if name != own.client_column.lower()]
        roles = roles_of(levels, own, str(root), others[-1] if others else None)
        if not own.label_column:
            _require_explained(root, {name: levels[name] for name in roles.inputs}, roles.label)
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
        image = _pixels(picture)
        require_room(count * image.size, f"{name} and the other images")
        if pixels and image.shape[:2] != pixels[0].shape[:2]:
            raise InputError(
                f"{name}: is {image.shape[1]}x{image.shape[0]} pixels, but those before it are "
                f"{pixels[0].shape[1]}x{pixels[0].shape[0]}; a data set needs images of one size"
            )
        if pixels and _depth(image) != _depth(pixels[0]):
            raise InputError(
                f"{name}: has {_depth(image)} pixels, but those before it have "
                f"{_depth(pixels[0])} ones; save all the images alike"
            )
        pixels.append(image)
    if any(image.ndim == 3 for image in pixels):
        # Collections of photographs often hold a few grey ones.
        pixels = [image if image.ndim == 3 else np.dstack([image] * 3) for image in pixels]
    return np.stack(pixels)


def pixels_like(paths: list[Path], shape: tuple[int, ...]) -> NDArray[Any]:
    """Stack images for a model that takes examples of `shape`, in grey if it does."""

    def fitted(path: Path) -> Any:
        picture = _open(path)
        if picture.size[::-1] != shape[-2:]:
            raise InputError(
                f"{path}: is {picture.width}x{picture.height} pixels, but the model takes "
                f"{shape[-1]}x{shape[-2]}; resize it"
            )
        return picture

    pixels = stack_pictures(((str(path), fitted(path)) for path in paths), len(paths))
    if pixels.ndim == 4 and shape[:-2] in ((), (1,)):
        return np.asarray((pixels @ LUMA).round(), np.uint8)
    return pixels.transpose(0, 3, 1, 2) if pixels.ndim == 4 else pixels


def _pixels(picture: Any) -> NDArray[Any]:
    from PIL import Image

    if picture.has_transparency_data and picture.mode not in GREY_MODES[1:]:
        # A drawing may lie wholly in the alpha channel.
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return np.asarray(picture if picture.mode in GREY_MODES else picture.convert("RGB"))


def _depth(image: NDArray[Any]) -> str:
    if image.dtype.kind == "f":
        return "floating-point"
    return "8-bit" if image.itemsize == 1 else "16- or 32-bit"


def _split_roots(folder: Path, images: list[Path]) -> tuple[dict[str, Path], list[str]]:
    paths = [path.relative_to(folder).parts for path in images]
    depths = {parts[0]: len(parts) for parts in paths if len(parts) > 1}
    trains = [name for name in depths if split_of(name) == "train"]
    # Beside `car`, a `train` that holds only images is a class.
    if not trains or (depths[trains[0]] == 2 and not all(map(split_of, depths))):
        return {"train": folder}, []
    names, notes = choose_splits(depths, str(folder))
    return {split: folder / names[split] for split in ("train", "test") if split in names}, notes


def _require_explained(root: Path, spare_levels: Arrays, label: str) -> None:
    for level, folders in spare_levels.items():
        if len(names := np.unique(folders)) > 1:
            raise InputError(
                f"{root}: cannot tell what the folders {', '.join(names[:5])} are. Set "
                f'client-column = "{level}" if they are clients, name them train and test if they '
                f'are splits, or set label-column = "{label}" to pool them'
            )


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
