"""Tells a source's training and test sets by their names."""

import re
from collections.abc import Collection

from twins.base.errors import InputError

SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("validation", "valid", "val", "eval", "evaluation", "dev"),
}
TEST_SPLITS = (*SPLIT_WORDS["test"], *SPLIT_WORDS["validation"])


def split_of(name: str) -> str | None:
    """Return `train` for `Training`, `seg_train`, `trainSet` and so on."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    found = [split for split, known in SPLIT_WORDS.items() if words.intersection(known)]
    return found[0] if len(found) == 1 else None


def choose_splits(names: Collection[str], source: str) -> tuple[dict[str, str], list[str]]:
    """Return the names of `train` and perhaps `test`, and a note of what is left unused."""
    chosen: dict[str, str] = {}
    for name in names:
        if not (split := split_of(name)) or split in chosen:
            raise InputError(
                f"{source}: cannot tell what {name!r} is for among {', '.join(names)}; "
                "keep one each of train, test and validation"
            )
        chosen[split] = name
    spare = chosen.pop("validation", None)
    if spare and chosen.setdefault("test", spare) != spare:
        return chosen, [f"The test set is {chosen['test']}; {spare} is not used."]
    return chosen, []
