import numpy as np
import pytest
from PIL import Image

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.data.datasets import load_dataset
from twins.base.errors import InputError


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def load(dataset, folder=""):
    return load_dataset(DataSettings(dataset=str(dataset), data_dir=str(folder), standardise=False))


def write_image(folder, name, mode="RGB", colour=0, size=(6, 5)):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def test_image_folder_with_grey_and_colour(tmp_path, capfd):
    write_image(tmp_path, "train/ant/0.png", "RGB", (255, 0, 51))
    write_image(tmp_path, "train/bee/0.png", "L", 102)
    write_image(tmp_path, "test/ant/0.png", "L", 0)
    write_image(tmp_path, "test/bee/0.png", "L", 255)
    data = load(tmp_path)
    assert data.input_shape == (3, 5, 6)
    np.testing.assert_allclose(data.x_train[:, :, 0, 0], [[1, 0, 0.2], [0.4, 0.4, 0.4]])
    assert data.x_test.mean((1, 2, 3)).tolist() == data.y_test.tolist() == [0, 1]
    assert capfd.readouterr() == ("", "")


def test_images_of_two_sizes(tmp_path):
    for split in ("train", "test"):
        write_image(tmp_path, f"{split}/ant/0.png")
        write_image(tmp_path, f"{split}/bee/0.png", size=(9, 9))
    with pytest.raises(InputError, match="images of one size"):
        load(tmp_path)


def test_table_without_a_test_split_holds_out_a_fifth(tmp_path):
    rows = [f"{n},{n},{2 * n},{'odd' if n % 2 else 'even'}" for n in range(20)]
    (tmp_path / "train.csv").write_text("\n".join(["id,a,b,label", *rows]))
    data = load("someone/numbers", tmp_path)
    assert (data.x_train.shape, data.x_test.shape) == ((16, 2), (4, 2))
    assert sorted([*data.x_train[:, 0], *data.x_test[:, 0]]) == list(range(20))
    np.testing.assert_array_equal(data.y_train, data.x_train[:, 0] % 2)


@pytest.mark.parametrize(
    ("header", "message"),
    [("review,label", "review are identifiers, free text"), ("a,b", "which of a, b is the label")],
)
def test_unusable_tables(tmp_path, header, message):
    rows = "".join(f"It deserves {n} of 30,{n % 2}\n" for n in range(30))
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text(f"{header}\n{rows}")
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_saved_data_set_with_token_ids_and_clients(tmp_path):
    from datasets import Dataset

    columns = {"input_ids": [[n, 7] for n in range(10)], "attention_mask": [[1, 1]] * 10}
    columns |= {"mood": ["sad", "glad"] * 5, "author": ["ann"] * 5 + ["bo"] * 5}
    Dataset.from_dict(columns).save_to_disk(tmp_path)
    names = {"label_column": "mood", "client_column": "author"}
    data = load_dataset(DataSettings(dataset=str(tmp_path), standardise=False, **names))
    assert (data.input_shape, data.classes) == ((2,), ["glad", "sad"])
    np.testing.assert_array_equal(data.owners.codes, data.x_train[:, 0] >= 5)


def test_text_and_gaps_in_a_hugging_face_table(tmp_path):
    from datasets import Dataset, DatasetDict

    rows = {"kind": ["b", None, "a", "a"], "size": [1, 3, None, 9], "label": ["x", "y", "x", None]}
    DatasetDict(dict.fromkeys(("train", "test"), Dataset.from_dict(rows))).save_to_disk(tmp_path)
    assert load(tmp_path).x_test.tolist() == [[0, 1, 1], [0, 0, 3], [1, 0, 2]]


def test_one_parquet_file_of_images(tmp_path):
    from datasets import Dataset

    images = [Image.new("L", (3, 2), 255 * (n % 2)) for n in range(10)]
    Dataset.from_dict({"image": images, "label": [0, 1] * 5}).to_parquet(tmp_path / "own.parquet")
    data = load(tmp_path / "own.parquet")
    assert data.input_shape == (1, 2, 3)
    assert data.x_train.mean((1, 2, 3)).tolist() == data.y_train.tolist()


def test_a_local_folder_is_reported_to_nobody(monkeypatch, tmp_path):
    sent = []
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("datasets.load.get_session", lambda: sent.append("hub"))
    monkeypatch.setattr("flwr_datasets.federated_dataset.event", lambda *event: sent.append(event))
    (tmp_path / "train.csv").write_text("a,label\n" + "1,0\n2,1\n" * 5)
    assert (load(tmp_path).classes, sent) == ([0, 1], [])


def test_failed_download_mentions_data_dir():
    with pytest.raises(InputError, match=r"ylecun/mnist.*data-dir"):
        load("mnist")


def test_download_happens_once(monkeypatch, tmp_path):
    from datasets import Dataset, DatasetDict

    split = Dataset.from_dict({"size": [1.5, 2.5], "label": ["b", "a"]})
    downloads = [DatasetDict(train=split, validation=split)]
    monkeypatch.setenv("DTFL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("datasets.load_dataset", lambda **_: downloads.pop())
    for _ in range(2):
        data = load("someone/sizes")
        assert (data.x_test.tolist(), data.y_test.tolist()) == ([[1.5], [2.5]], [1, 0])
