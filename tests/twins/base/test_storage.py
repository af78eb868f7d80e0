import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from twins.base.errors import InputError
from twins.base.storage import cached_arrays, read_arrays, write_arrays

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


def test_no_flipped_bit_anywhere_in_a_file_changes_what_is_read(tmp_path):
    arrays = {"a": np.arange(6, dtype=np.int32).reshape(2, 3), "b": np.float32([1.5])}
    details = {"clock_s": 12.5, "devices": ["d1"]}
    write_arrays(path := tmp_path / "state", "checkpoint", 1, arrays, details)
    content = path.read_bytes()
    for place, bit in itertools.product(range(len(content)), (1, 16)):
        path.write_bytes(content[:place] + bytes([content[place] ^ bit]) + content[place + 1 :])
        with pytest.raises(InputError, match="state: "):
            read_arrays(path, "checkpoint", 1)


def test_arrays_of_any_layout_come_back_and_open_in_plain_safetensors(tmp_path):
    arrays = {
        "scalar": np.array(3),
        "empty": np.zeros((0, 4)),
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "big-endian": np.arange(3, dtype=">i2"),
        "flags": np.array([True, False]),
    }
    write_arrays(tmp_path / "state", "checkpoint", 1, arrays, {1: float("inf"), "é": (1, 2)})
    ours, details = read_arrays(tmp_path / "state", "checkpoint", 1)
    np.testing.assert_equal(ours, arrays)
    np.testing.assert_equal(load_file(tmp_path / "state"), arrays)
    assert details == {"1": float("inf"), "é": [1, 2]}


def test_a_file_from_before_checksums_opens(tmp_path):
    (tmp_path / "state").write_bytes(GOOD)
    np.testing.assert_equal(read_arrays(tmp_path / "state", "checkpoint", 1), (ARRAYS, None))


def test_a_damaged_cache_entry_is_built_again(tmp_path):
    cached_arrays(tmp_path, "split", 1, lambda: ARRAYS)
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-80] + bytes(80))
    np.testing.assert_equal(cached_arrays(tmp_path, "split", 1, lambda: ARRAYS), ARRAYS)
