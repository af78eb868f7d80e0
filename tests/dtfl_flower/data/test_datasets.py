import gzip
import struct
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.data.datasets import load_dataset
from twins.base.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 6, 5), np.uint8)
LABELS = np.arange(10, dtype=np.uint8) % 3
ARRAYS = {"x_train": IMAGES[:7], "y_train": LABELS[:7], "x_test": IMAGES[7:], "y_test": LABELS[7:]}


def load(dataset, folder="", standardise=False):
    settings = DataSettings(dataset=str(dataset), data_dir=str(folder), standardise=standardise)
    return load_dataset(settings)


@pytest.fixture
def load_npz(tmp_path):
    def save_and_load(standardise=False, **changes):
        np.savez(tmp_path / "own.npz", **(ARRAYS | changes))
        return load(tmp_path / "own.npz", standardise=standardise)

    return save_and_load


@pytest.fixture
def load_returned(monkeypatch):
    def return_and_load(result):
        monkeypatch.setitem(sys.modules, "own", type("own", (), {"data": lambda: result}))
        return load("own:data", standardise=True)

    return return_and_load


def write_idx(folder, suffix=""):
    stems = ("train-images", "train-labels", "t10k-images", "t10k-labels")
    for stem, array in zip(stems, ARRAYS.values(), strict=True):
        content = struct.pack(f">{1 + array.ndim}i", 2048 + array.ndim, *array.shape)
        content += array.tobytes()
        path = folder / f"{stem}-idx{array.ndim}-ubyte{suffix}"
        path.write_bytes(gzip.compress(content) if suffix else content)


def test_digits_has_a_stratified_test_split():
    data = load("digits")
    assert (data.input_shape, data.num_classes) == ((1, 8, 8), 10)
    assert (len(data.x_train), len(data.x_test)) == (1437, 360)
    assert set(np.bincount(data.y_test)) <= {35, 36, 37}
    assert (data.x_train.min(), data.x_train.max()) == (0, 1)


def test_cached_digits_need_no_heavy_import():
    load("digits")
    script = (
        "import sys; from dtfl_flower.data.datasets import *; load_dataset(DataSettings());"
        "assert not {'sklearn', 'torch', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files(tmp_path, suffix):
    write_idx(tmp_path, suffix)
    data = load("fashion-mnist", tmp_path)
    np.testing.assert_allclose(data.x_train, IMAGES[:7, None] / 255, rtol=1e-6)
    assert data.y_test.tolist() == [1, 2, 0]
    assert (data.x_train.dtype, data.y_train.dtype) == (np.float32, np.int64)
    arrays = [getattr(data, name) for name in ARRAYS]
    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("kept_bytes", [0, 10, 40])
def test_truncated_idx_file_is_named(tmp_path, suffix, kept_bytes):
    write_idx(tmp_path, suffix)
    path = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=path.name):
        load("mnist", tmp_path)


@pytest.mark.parametrize(
    ("dataset", "folder", "message"),
    [
        ("mnist", "absent", "data-dir.*not a folder"),
        ("mnist", ".", "train-images-idx3-ubyte"),
        ("cifar10", ".", "binary version"),
    ],
)
def test_data_dir_without_the_files(tmp_path, dataset, folder, message):
    with pytest.raises(InputError, match=message):
        load(dataset, tmp_path / folder)


def test_cifar10_batches(tmp_path):
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for label, stem in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        record = [label % 5, *[255] * 1024, *[51] * 1024, *[0] * 1023, label]
        (folder / f"{stem}.bin").write_bytes(bytes(record))
    data = load("cifar10", tmp_path)
    assert data.input_shape == (3, 32, 32)
    assert data.y_train.tolist() == [1, 2, 3, 4, 0]
    assert data.x_train.mean((0, 2, 3)) == pytest.approx([1, 0.2, 0], abs=1e-4)
    (folder / "test_batch.bin").write_bytes(bytes(3000))
    with pytest.raises(InputError, match=r"test_batch\.bin is truncated"):
        load("cifar10", folder)


def test_channels_last_images_are_standardised_by_training_channels(load_npz):
    # Enough examples for several blocks.
    images = np.random.default_rng(1).integers(0, [20, 90, 256], (2000, 8, 7, 3), np.uint8)
    test = images[:3] // 2
    data = load_npz(True, x_train=images, y_train=np.arange(2000) % 3, x_test=test)
    expected = (test - images.mean((0, 1, 2))) / images.std((0, 1, 2))
    np.testing.assert_allclose(data.x_test, np.moveaxis(expected, 3, 1), atol=1e-6)
    assert data.x_train.flags.c_contiguous


def test_table_keeps_constant_and_offset_features_accurate(load_npz):
    table = np.array([[0.1, 1e12 - 2], [0.1, 1e12 + 2]])
    arrays = {"x_train": table, "y_train": [0, 1], "x_test": table[:1], "y_test": [0]}
    assert load_npz(True, **arrays).x_train.tolist() == [[0, -1], [0, 1]]
    np.testing.assert_array_equal(load_npz(**arrays).x_train, table.astype(np.float32))


@pytest.mark.parametrize("classes", [["ant", "bee", "cat"], [-1, 4, 900], [1.0, 2.0, 3.0]])
def test_labels_are_numbered_in_sorted_order(load_npz, classes):
    labels = np.array(classes)[LABELS]
    data = load_npz(y_train=labels[:7, None], y_test=labels[7:])
    assert [*data.y_train, *data.y_test] == LABELS.tolist()
    assert data.num_classes == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": LABELS}, "same number of examples"),
        ({"x_test": IMAGES[:0], "y_test": LABELS[:0]}, "at least one"),
        ({"x_test": IMAGES[7:, :4]}, r"\(4, 5\) in x_test"),
        ({"x_test": np.full((3, 6, 5), np.nan)}, r"x_test\[0\] holds a missing"),
        ({"x_test": np.full((3, 6, 5), "a")}, "x_test must hold numbers"),
        ({"y_train": np.eye(7)}, "one-hot"),
        ({"y_train": np.zeros(7)}, "two classes"),
        ({"y_test": [0, 0.5, 1]}, r"y_test\[1\] is 0.5"),
        ({"y_test": [7, 8, 9]}, "no class in common"),
        ({"y_test": ["0", "1", "2"]}, "both be numbers or both be text"),
        ({"y_test": np.array([0, 1, None])}, "plain arrays"),
    ],
)
def test_unusable_arrays(load_npz, changes, message):
    with pytest.raises(InputError, match=rf"own\.npz.*{message}"):
        load_npz(**changes)


def test_unusable_npz_files(tmp_path):
    path = tmp_path / "own.npz"
    np.savez(path, x_train=IMAGES, labels=LABELS)
    with pytest.raises(InputError, match="lacks y_train; it holds x_train, labels"):
        load(path)
    for content in (path.read_bytes()[:200], b"", b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"own\.npz is not a readable"):
            load(path)


def test_callable_may_return_pandas_objects_and_keeps_its_arrays(load_returned):
    test = np.array([[5, 1]], np.float32)
    train = pd.DataFrame({"size": [1, 3], "flies": [False, True]})
    data = load_returned((train, pd.Series(["cat", "bee"]), test, ["cat"]))
    assert (data.x_test.tolist(), data.y_train.tolist()) == ([[3, 1]], [1, 0])
    assert test.tolist() == [[5, 1]]


@pytest.mark.parametrize("result", [None, (IMAGES, LABELS, IMAGES), {"x_train": IMAGES}])
def test_callable_must_return_inputs_and_labels(load_returned, result):
    with pytest.raises(InputError, match=r"must return x, y or x_train|lacks y_train"):
        load_returned(result)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fashon-mnist", "did you mean 'fashion-mnist'"),
        ("CIFAR-10", "did you mean 'cifar10'"),
        ("./absent.xlsx", "is not one of"),
        ("", "is not one of"),
        ("absent.npz", "not a readable"),
        ("absent_module:data", "cannot load"),
    ],
)
def test_wrong_names_fail_without_the_hub(monkeypatch, name, message):
    monkeypatch.delattr("dtfl_flower.data.sources.reading.read_hub")
    with pytest.raises(InputError, match=f"^dataset: .*{message}"):
        load(name)
