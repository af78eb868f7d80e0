import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dtfl_flower as dtfl
from dtfl_flower.config.learning import DataSettings, PartitionSettings, TaskSettings
from dtfl_flower.data.datasets import load_dataset
from dtfl_flower.data.partitions import partition
from dtfl_flower.node.own_data import load_own_data
from dtfl_flower.records.run_data import RunData
from dtfl_flower.sweep.inputs import input_digests, packed, unpack

SITES = ["north"] * 17 + ["south"] * 2 + ["west"]
ROWS = [f"{n},{n}.5,{site},{'odd' if n % 2 else 'even'}\n" for n, site in enumerate(SITES)]
TABLE = "".join(["id,size,site,label\n", *ROWS])


def load(path, **settings):
    return load_dataset(DataSettings(dataset=str(path), standardise=False, **settings))


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "own.csv").write_text(TABLE)
    return path


@pytest.fixture
def photos(tmp_path):
    for n, site in enumerate(SITES):
        (folder := tmp_path / "photos" / site / ("even", "odd")[n % 2]).mkdir(0o777, True, True)
        Image.new("L", (3, 2), n).save(folder / f"{n}.PNG")
    (tmp_path / "photos" / "._0.png").write_text("a file manager's")
    return tmp_path / "photos"


def assert_is_the_sample(data, unit=1):
    train, test = (
        (x.reshape(len(x), -1)[:, 0] * unit + 0.01).astype(int) for x in (data.x_train, data.x_test)
    )
    assert sorted([*train, *test]) == list(range(20))
    assert data.classes == ["even", "odd"]
    assert data.y_train.tolist() == (train % 2).tolist()
    assert sorted(data.y_test) == sorted(test % 2) == [0, 0, 1, 1]
    assert [data.owners.names[code] for code in data.owners.codes] == [SITES[n] for n in train]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", ";").replace(".", ","),
        "\ufeffMy survey\n\n" + TABLE.replace("\n", "\r\n,,,\r\n"),
        TABLE.replace("id,size,site,label", ", Size (cm),SITE,Class"),
    ],
    ids=["clean", "semicolons", "title and blank rows", "titles"],
)
def test_a_table_as_people_save_it(table, text):
    table.write_bytes(text.encode())
    data = load(table, client_column="Site")
    assert_is_the_sample(data)
    assert data.input_shape == (1,)
    assert (data.x_train % 1 == 0.5).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (TABLE[:-10], "row 21.*cut short"),
        ("PK\x03\x04\xff", "UTF-8"),
        (TABLE.replace("label", "kind"), "label-column"),
        (TABLE.replace("site", "sites"), "did you mean 'sites'"),
        (TABLE.replace("3.5,north", "3.5,"), "row 5, column site is missing"),
        (TABLE.replace(",3.5", ",big"), "row 5, column size: 'big' is not a number"),
        (TABLE.replace("west,odd", "west,Odd"), "row 21.*letter case"),
        (TABLE.replace("odd", "0.5").replace("even", "1"), "row 3.*not a class"),
    ],
    ids=range(9),
)
def test_an_unusable_table_is_explained(table, text, message):
    table.write_bytes(text.encode("latin-1"))
    with pytest.raises(dtfl.InputError, match=rf"own\.csv.*{message}"):
        load(table, client_column="site", task="classification")


def test_labels_that_look_alike_are_one_class_and_a_lone_one_is_named(table, caplog):
    text = TABLE.replace("odd", "\xe9", 1).replace("odd", "e\u0301").replace("even", "eve", 1)
    table.write_bytes(text.encode())
    assert load(table, client_column="site").classes == ["eve", "even", "\xe9"]
    assert "row 2: no other row has the label 'eve'" in caplog.text


def test_arrays_with_clients_and_no_test_set(tmp_path):
    np.savez(tmp_path / "own.npz", x=np.arange(20), y=["even", "odd"] * 10, site=SITES, other=None)
    assert_is_the_sample(load(tmp_path / "own.npz", client_column="site"))


def test_an_image_folder_with_a_level_for_clients(photos):
    assert_is_the_sample(load(photos, client_column="folder1"), unit=255)
    assert load(photos, client_column="folder2").classes == ["north", "south", "west"]
    broken = photos / "west/odd/19.PNG"
    broken.write_bytes(broken.read_bytes()[:45])
    with pytest.raises(dtfl.InputError, match=r"19\.PNG: not a readable image"):
        load(photos, label_column="folder2")


def test_data_over_the_limits_is_refused(monkeypatch, table, photos):
    monkeypatch.setattr("dtfl_flower.data.preprocessing.MAX_VALUES", 119)
    with pytest.raises(dtfl.InputError, match="120 values, and the limit is 119"):
        load(photos, label_column="folder2")
    monkeypatch.setattr("dtfl_flower.data.sources.table_files.MAX_TABLE_BYTES", 99)
    with pytest.raises(dtfl.InputError, match=r"own\.csv: is larger"):
        load(table)


@pytest.mark.parametrize(("devices", "count"), [(0, 3), (5, 5)])
def test_small_and_empty_clients_run(tmp_path, table, devices, count):
    (config := tmp_path / "run.toml").write_text('dataset = "own.csv"\nclient-column = "site"')
    changes = {"strategy": "fedavg", "num-server-rounds": 2, "num-clients": devices}
    changes |= {"fleet": "ideal", "standardise": False}
    run = dtfl.run(config, changes, out=tmp_path / "run", report=False)
    assert (run.config["partition"], run.config["num-clients"]) == ("column", count)
    assert run.rounds.completed.tolist() == [3, 3]
    data = run.data
    split = partition(data.y_train, PartitionSettings(partition="column"), count, 0, data.owners)
    held = [{SITES[int(n)] for n in data.x_train[split.indices(d), 0]} for d in range(count)]
    assert held == [{"north"}, {"south"}, {"west"}, set(), set()][:count]
    assert split.sizes.sum() == 16


def test_a_node_reads_a_table_and_keeps_its_cells_out_of_errors(table, caplog):
    task = TaskSettings(input_shape="1", classes="odd,even")
    with pytest.raises(dtfl.InputError, match="row 2, column site is not a number") as error:
        load_own_data(str(table), task)
    assert "north" in caplog.text and "north" not in str(error.value)
    table.write_text("size,label\n7,even\n")
    own = load_own_data(str(table), task)
    assert (own.x_train.tolist(), own.y_train.tolist(), len(own.y_test)) == ([[7]], [1], 0)


@pytest.mark.parametrize("name", ["own.csv", "photos"])
def test_a_sweep_notices_and_ships_the_data(tmp_path, table, photos, name):
    def digest(folder):
        (folder / "run.toml").write_text(f'dataset = "{name}"')
        return input_digests(dtfl.load_config(folder / "run.toml").values())["dataset"]

    before, path = digest(tmp_path), tmp_path / name
    unpack(packed(path), tmp_path / "node" / name, path.is_dir())
    assert digest(tmp_path / "node") == before
    table.write_text(TABLE + ROWS[0])
    shutil.rmtree(photos / "west")
    assert digest(tmp_path) != before


def draw(folder, picture=lambda n: Image.new("L", (2, 2), n), suffix="png", classes="ab"):
    for n in range(6):
        (folder / classes[n % 2]).mkdir(parents=True, exist_ok=True)
        picture(n).save(folder / classes[n % 2] / f"{n}.{suffix}")


@pytest.mark.parametrize(
    ("mode", "suffix", "colour", "expected"),
    [
        ("F", "tif", lambda n: n / 10, np.arange(6) / 10),
        ("I", "pgm", lambda n: 1000 * (n + 1), np.arange(1, 7) / 6),
        ("RGBA", "png", lambda n: (0, 0, 0, 51 * n), np.arange(6) / 5),
    ],
)
def test_pixels_keep_their_values(tmp_path, mode, suffix, colour, expected):
    for split in ("train", "test"):
        draw(tmp_path / split, lambda n: Image.new(mode, (2, 2), colour(n)), suffix)
    assert sorted(load(tmp_path).x_train[:, 0, 0, 0]) == pytest.approx(expected)


def test_blank_images_are_refused(tmp_path):
    draw(tmp_path, lambda n: Image.new("L", (2, 2)))
    with pytest.raises(dtfl.InputError, match="the same inputs"):
        load(tmp_path)


def test_links_are_followed_but_not_in_circles(tmp_path):
    draw(tmp_path / "own", classes=("car", "train"))
    draw(tmp_path / "far")
    (tmp_path / "own/linked").symlink_to(tmp_path / "far/a")
    (tmp_path / "own/car/up").symlink_to(tmp_path)
    assert load(tmp_path / "own").classes == ["car", "linked", "train"]


@pytest.mark.parametrize(
    "names", ["Training Testing", "seg_train/seg_train seg_test", "train eval", "train test val"]
)
def test_split_folders_are_kept_apart(tmp_path, names):
    for name in names.split():
        draw(tmp_path / name)
    data = load(tmp_path)
    assert (len(data.y_train), len(data.y_test)) == (6, 6)
    draw(tmp_path / "rest")
    with pytest.raises(dtfl.InputError, match="what 'rest' is for"):
        load(tmp_path)


def test_an_unexplained_level_is_refused(photos):
    with pytest.raises(dtfl.InputError, match=r'north, south.*client-column = "folder1"'):
        load(photos)


def test_test_arrays_under_other_names(tmp_path):
    def load_with(x, y):
        arrays = {"x": np.arange(6), "y": np.arange(6) % 2, x: [9], y: [1]}
        np.savez(tmp_path / "own.npz", **arrays)
        return load(tmp_path / "own.npz")

    for names in (("x_val", "y_val"), ("X_TEST", "Y_test")):
        assert load_with(*names).x_test.tolist() == [[9]]
    for names in (("x_rest", "y_rest"), ("test_images", "test_labels")):
        with pytest.raises(dtfl.InputError, match=r"'rest' is for|not test_images"):
            load_with(*names)


def test_a_tables_choices_are_announced_and_its_columns_found_by_name(table):
    rows = "".join(f"{n},0,{n},{2 * n},{n % 2}\n" for n in range(10))
    table.write_text("#,,$,Size (cm),target\n" + rows)
    data = load(table)
    assert data.notes == [
        "The label is the column target. Columns left out: 1 without a title.",
        "The data has no test set, so a fifth (2 examples) is held out.",
        "The task is classification, with 2 classes.",
        'Left out as identifiers or free text: #. To use one, set input-columns = "*, #".',
    ]
    data = RunData(
        table.parent, dtfl.load_config({"dataset": str(table), "standardise": False}), None
    )
    frame = pd.DataFrame({"Size (cm)": [2], "target": ["?"], "$": [1]})
    assert data.prepare(frame).tolist() == data.prepare([[1, 2]]).tolist() == [[1, 2]]
    for wrong in (frame.drop(columns="$"), [1, 2], [[1]], [], 1.0):
        with pytest.raises(dtfl.InputError, match="examples"):
            data.prepare(wrong)
    table.write_text("#,,$,class,target\n" + rows)
    with pytest.raises(dtfl.InputError, match=r"class or target.*label-column"):
        load(table)


@pytest.mark.parametrize(("unit", "classes"), [(2, ["a", "b"]), (1, ["c", "d"])])
def test_a_run_refuses_data_that_has_changed(tmp_path, capsys, unit, classes):
    np.savez(path := tmp_path / "own.npz", x=np.arange(10), y=["a", "b"] * 5)
    values = {"dataset": str(path), "strategy": "fedavg", "num-server-rounds": 1, "num-clients": 2}
    run = dtfl.run(
        values | {"partition": "sampled", "samples-per-client": 4},
        out=tmp_path / "run",
        report=False,
    )
    assert "is held out" in "".join(capsys.readouterr())
    assert run.data.classes == ["a", "b"]
    np.savez(path, x=unit * np.arange(10), y=classes * 5)
    with pytest.raises(dtfl.InputError, match="has changed since this run"):
        _ = dtfl.Run(run.folder).data.x_train


def test_a_file_without_a_header_may_begin_with_gaps_and_has_no_column_minus_one(table):
    table.write_text("?,?,a\n" + "".join(f"{n}.5,{n % 3},{'ab'[n % 2]}\n" for n in range(9)))
    data = load(table, label_column="2")
    assert (len(data.y_train) + len(data.y_test), data.classes) == (10, ["a", "b"])
    with pytest.raises(dtfl.InputError, match="numbered from 0 to 2"):
        load(table, label_column="-1")


def test_a_parquet_table_may_be_a_folder_of_parts(tmp_path, table):
    pd.read_csv(table).to_parquet(path := tmp_path / "own.parquet", partition_cols=["site"])
    assert_is_the_sample(load(path, client_column="site"))
