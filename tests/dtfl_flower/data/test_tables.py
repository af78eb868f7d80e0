"""Tables as they are published: text, gaps, identifiers, no header, Parquet and LEAF."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import dtfl_flower as dtfl
from dtfl_flower.config.learning import DataSettings
from dtfl_flower.data.counting import take_census
from dtfl_flower.data.datasets import load_dataset
from dtfl_flower.data.identifiers import identifies
from dtfl_flower.data.table import Table

RNG = np.random.default_rng(0)


def load(path, **settings):
    return load_dataset(DataSettings(dataset=str(path), **{"standardise": False} | settings))


def every_row(data):
    """Return inputs and labels in the order of the last input."""
    x, y = np.vstack([data.x_train, data.x_test]), np.append(data.y_train, data.y_test)
    return x[x[:, -1].argsort()], y[x[:, -1].argsort()]


@pytest.mark.parametrize("gap", ["", "NA", "?", "n/a"])
@pytest.mark.parametrize("form", ["csv", "parquet", "callable"])
def test_text_is_encoded_and_gaps_are_filled(tmp_path, monkeypatch, gap, form):
    rows = [f"{('North', ' south', 'NORTH')[n % 3]},{n % 4},{n}.5,{n % 2}" for n in range(20)]
    rows += [f"{gap},{gap},20.5,1", f"north,1,21.5,{gap}"]
    (path := tmp_path / "own.csv").write_text("\n".join(["region,kids,place,label", *rows]))
    frame = pd.read_csv(path, na_values={"label": ["?"]})
    if form == "parquet":
        frame.to_parquet(path := tmp_path / "own.parquet")
    elif form == "callable":
        loader = SimpleNamespace(data=lambda: (frame.iloc[:, :3], frame.label))
        monkeypatch.setitem(sys.modules, "own", loader)
        path = "own:data"
    data = load(path)
    x, y = every_row(data)
    mean = np.mean([int(place) % 4 for place in data.x_train[:, -1] if place < 20])
    expected = [[n % 3 != 1, n % 3 == 1, n % 4, n + 0.5] for n in range(20)]
    np.testing.assert_allclose(x, [*expected, [0, 0, mean, 20.5]], rtol=1e-6)
    assert (y.tolist(), data.classes) == ([0, 1] * 10 + [1], [0, 1])
    assert data.notes[-2:] == [
        "Text is encoded as categories in region (2). "
        "The training mean fills in 1 missing value in kids.",
        "Rows without a label are left out: 1.",
    ]


def test_only_numbers_are_standardised_and_without_their_gaps(tmp_path):
    x = np.array([[1, np.nan], [3, 2], [np.nan, 6]])
    np.savez(tmp_path / "own.npz", x_train=x, y_train=[0, 1, 0], x_test=x[:1], y_test=[0])
    assert load(tmp_path / "own.npz", standardise=True).x_train.tolist() == [
        [-1, 0],
        [1, -1],
        [0, 1],
    ]
    (tmp_path / "own.csv").write_text("kids,label\n" + "0,a\n3+,b\n1,a\n" * 5)
    data = load(tmp_path / "own.csv", standardise=True)
    assert (data.schema.columns, set(data.x_train.flat)) == ({"kids": ["0", "1", "3+"]}, {0, 1})


@pytest.mark.parametrize("spelling", ['"1,{:03}.5"', "{} kg", "${}"])
def test_dressed_measurements_do_not_pass_for_text(tmp_path, spelling):
    rows = "".join(f"{spelling.format(n)},{n}.25,{n % 2}\n" for n in range(40))
    (tmp_path / "own.csv").write_text("mass,size,label\n" + rows)
    with pytest.raises(dtfl.InputError, match="row 2, column mass"):
        load(tmp_path / "own.csv")


@pytest.mark.parametrize(
    ("title", "values", "expected"),
    [
        ("patient_id", RNG.integers(0, 9, 300), True),
        ("PassengerId", [5, 1, 9], True),
        ("ID number", [5, 1, 9], True),
        ("subject", RNG.integers(0, 9, 300), True),
        ("Patient No.", ["P1", "P2", "P1"], True),
        ("Name", ["Ann", "Bo", "Ann"], True),
        ("ticket", RNG.permutation(300) + 5000, True),
        ("ticket", RNG.permutation(np.r_[:150, 90000:90150]), True),
        ("ticket", np.cumsum(RNG.integers(1, 900, 300)), True),
        ("ticket", np.cumsum(RNG.integers(1, 900, 300))[::-1], True),
        ("patient_nbr", [7, 7, 9], True),
        ("code", [f"x{n:x}y{n}" for n in range(300)], True),
        ("income", RNG.choice(10**5, 300, replace=False), False),
        ("age", RNG.integers(18, 90, 300), False),
        ("age", np.sort(RNG.integers(18, 90, 300)), False),
        ("dose", np.sort(RNG.random(300)), False),
        ("acid", RNG.integers(0, 9, 300), False),
        ("pipe_id", RNG.random(300), False),
        ("has_id", ["yes", "no", "no"], False),
        ("subject", ["maths", "art", "art"], False),
        ("city", RNG.choice(list("abcdefghijklmnopqrstuvwxyz"), 300), False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_identifiers_are_told_from_measurements(title, values, expected):
    census = take_census(Table.from_frame(pd.DataFrame({title: values}), "own"), [])
    assert identifies(list(census.columns.values())) == expected


def test_an_identifier_is_an_input_only_if_it_is_named(tmp_path):
    rows = "".join(f"{n},{n % 7},{n % 3},{int(n > 30)}\n" for n in range(60))
    (path := tmp_path / "own.csv").write_text("Patient ID,age,dose,label\n" + rows)

    def inputs(names):
        return list(load(path, input_columns=names).schema.columns)

    assert inputs("") == ["age", "dose"]
    assert inputs("*, Patient ID") == ["patient_id", "age", "dose"]
    assert inputs(["dose", "patient_id"]) == ["dose", "patient_id"]
    with pytest.raises(dtfl.InputError, match=r"input-columns: .*did you mean 'dose'"):
        inputs("doses")
    with pytest.raises(dtfl.InputError, match="input-columns: digits is not a table"):
        load("digits", input_columns="age")


HEADLESS = "".join(f"{n % 2},{n}.25,{n}.5\n" for n in range(30))


@pytest.mark.parametrize(
    "text",
    [
        HEADLESS,
        HEADLESS.replace(",", ";").replace(".", ","),
        "Survey of 2024\n\n" + HEADLESS,
        "Survey,,\r\n" + HEADLESS.replace("\n", "\r\n"),
        HEADLESS.replace("\n", ",\n"),
        HEADLESS.replace("0,", "no,").replace("1,", "yes,"),
        "0,1,2\n" + HEADLESS,
    ],
    ids=["clean", "semicolons", "title", "padded title", "spare commas", "words", "pandas"],
)
def test_a_table_without_a_header_keeps_its_first_row(tmp_path, text):
    (path := tmp_path / "own.csv").write_bytes(text.encode())
    x, y = every_row(load(path, label_column="0"))
    assert x.tolist() == [[n + 0.25, n + 0.5] for n in range(30)]
    assert y.tolist() == [0, 1] * 15
    for label in ("", "3"):
        with pytest.raises(dtfl.InputError, match="numbered from 0 to 2; set label-column"):
            load(path, label_column=label)


@pytest.mark.parametrize(
    ("text", "label", "rows"),
    [
        ("p,x,s\ne,b,s\n" * 5, "0", 10),
        ("?,1.5,cat\n" + "2,2.5,dog\n3,1,cat\n" * 5, "2", 11),
        ("2019,2020,2021\n" + "7,5,0\n8,6,1\n" * 5, "2021", 10),
        ("a,b,1\n" + "7,5,0\n8,6,1\n" * 5, "1", 10),
    ],
)
def test_a_header_is_told_from_a_row(tmp_path, text, label, rows):
    (path := tmp_path / "own.csv").write_text(text)
    assert len(every_row(load(path, label_column=label))[1]) == rows


def test_parquet_with_an_index_lists_and_clients(tmp_path):
    frame = pd.DataFrame({"site": list("ab") * 5, "label": [True, False] * 5})
    frame["vector"] = [[n, -n] for n in range(10)]
    frame.set_index("site").to_parquet(path := tmp_path / "own.parquet")
    data = load(path, client_column="site")
    assert every_row(data)[0].tolist() == [[n, -n] for n in range(9, -1, -1)]
    assert (data.classes, data.owners.names) == ([False, True], ["a", "b"])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(dtfl.InputError, match=r"own\.parquet: not a readable Parquet"):
        load(path)


def write_leaf(path, users):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    sizes = [len(y) for _, y in users.values()]
    path.write_text(json.dumps({"users": list(users), "num_samples": sizes, "user_data": data}))


def test_leafs_users_are_the_clients(tmp_path):
    folder = tmp_path / "femnist"
    write_leaf(folder / "data/train/0.json", {"w2": ([[0.5] * 784] * 3, [0, 1, 1])})
    write_leaf(folder / "data/train/1.json", {"w1": ([[1.0] * 784], [0]), "w3": ([], [])})
    write_leaf(folder / "data/test/0.json", {"w1": ([[0.0] * 784] * 2, [1, 0])})
    values = {"dataset": str(folder), "model": "cnn", "standardise": False}
    experiment = dtfl.Experiment(dtfl.load_config(values))
    data, split = experiment.data, experiment.clients.partition
    assert (data.input_shape, data.y_test.tolist()) == ((1, 28, 28), [1, 0])
    assert [data.x_train[split.indices(d)].mean() for d in range(len(split.sizes))] == [1, 0.5]
    (folder / "data/train/2.json").write_text('{"users": [')
    with pytest.raises(dtfl.InputError, match=r"2\.json: not a readable JSON"):
        load(folder)


def test_leafs_texts_are_character_codes(tmp_path):
    for split in ("train", "test"):
        write_leaf(tmp_path / split / "all.json", {"lear": (["ab", "b\xe9"], [" ", "c"])})
    data = load(tmp_path)
    assert (data.x_train.tolist(), data.classes) == ([[97, 98], [98, 127]], [" ", "c"])
    write_leaf(tmp_path / "train/all.json", {"lear": (["1.jpg", "2.jpg"], [0, 1])})
    with pytest.raises(dtfl.InputError, match="user lear: examples must be numbers, or texts"):
        load(tmp_path)
