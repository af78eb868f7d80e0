import json

import numpy as np
import pytest
from safetensors.numpy import save

from twins.errors import InputError
from twins.storage import read_arrays, write_arrays

ARRAYS = {"weights": np.ones(100)}


def with_header(header):
    return save(ARRAYS, {"dtfl": json.dumps(header)})


GOOD = with_header({"kind": "checkpoint", "format_version": 1, "details": None})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (GOOD[:4], "cut short"),
        (GOOD[:30], "cut short"),
        (GOOD[:-1], "cut short"),
        (b"PK\x03\x04 a zip archive, as torch saves", "not in the safetensors format"),
        (save(ARRAYS), "other arrays"),
        (with_header([1]), "other arrays"),
        (with_header({"kind": "predictor"}), "it is a predictor file"),
        (with_header({"kind": "checkpoint", "format_version": "1"}), "no format version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, content, cause):
    (tmp_path / "state").write_bytes(content)
    with pytest.raises(InputError, match=f"state: not a .*checkpoint file .*{cause}"):
        read_arrays(tmp_path / "state", "checkpoint", 1)


def test_a_folder_is_not_a_file(tmp_path):
    with pytest.raises(InputError, match="Is a directory"):
        read_arrays(tmp_path, "predictor", 1)


def test_an_unwritable_place_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file/state: cannot be written"):
        write_arrays(tmp_path / "file/state", "checkpoint", 1, ARRAYS)
