"""A finished run's folder is all that its model needs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import dtfl_flower as dtfl
from dtfl_flower.cli import app

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"Case ID": [f"{n:03}" for n in range(100)], "ward": ["a", "b"] * 50})
TABLE["Dose (mg)"] = RNG.normal(900, 50, 100).round(1)
TABLE["label"] = np.where((TABLE["Dose (mg)"] > 900) ^ (TABLE.ward == "b"), "=ill", "well")


def trained(path, **keys):
    """Return the run, moved elsewhere and with its data gone, and its test inputs as they were."""
    values = {"dataset": str(path), "strategy": "fedavg", "fleet": "ideal", "num-clients": 2}
    values |= {"num-server-rounds": 3, "local-epochs": 20, "learning-rate": 0.3, **keys}
    run = dtfl.run(values, out=path.parent / "first", quiet=True, report=False)
    x = np.concatenate([run.data.x_train, run.data.x_test])
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    return dtfl.Run(run.folder.rename(path.parent / "run")), x


def command(run, examples):
    out = examples.parent / f"{examples.name}-out.csv"
    arguments = ["predict", str(run.folder), str(examples), "--out", str(out)]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    return pd.read_csv(out, dtype={"Case ID": str})


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    TABLE.to_csv(path := tmp_path_factory.mktemp("table") / "own.csv", index=False)
    return trained(path)


def test_the_model_and_its_preparation_outlive_the_data(table_run):
    run, x = table_run
    inputs = run.data.prepare(TABLE.iloc[:, ::-1].rename(columns=str.upper).assign(extra="?"))
    assert sorted(inputs.tolist()) == sorted(x.tolist())
    assert run.data.prepare([["a", TABLE["Dose (mg)"][0]]]).tolist() == inputs[:1].tolist()
    assert run.data.prepare(TABLE[:1].to_dict("records")).tolist() == inputs[:1].tolist()
    numbers = run.model()(torch.from_numpy(inputs)).argmax(1)
    assert (np.array(run.data.classes)[numbers] == TABLE.label).mean() > 0.9
    assert run.model(0.5)(torch.from_numpy(inputs)).shape == (100, 2)
    with pytest.raises(dtfl.InputError, match=r"own\.csv' is gone"):
        _ = run.data.x_test


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_command_classifies_a_table(table_run, tmp_path, suffix):
    run, new = table_run[0], TABLE.drop(columns="label").iloc[::-1, ::-1]
    options = {"sep": ";", "decimal": ","} if suffix == "csv" else {}
    getattr(new, f"to_{suffix}")(path := tmp_path / f"new.{suffix}", index=False, **options)
    written = command(run, path)
    chances = run.model()(torch.from_numpy(run.data.prepare(new))).softmax(1).detach().numpy()
    names = ["row", "Case ID", "prediction", "probability_=ill", "probability_well"]
    assert list(written.columns) == names
    assert written["Case ID"].tolist() == new["Case ID"].tolist()
    np.testing.assert_allclose(written[names[-2:]], chances, atol=1e-5)
    assert written.prediction.tolist() == [("'=ill", "well")[n] for n in chances.argmax(1)]
    with pytest.raises(dtfl.InputError, match="already exists"):
        command(run, path)


def test_gaps_and_new_categories_are_announced_and_keep_their_rows(table_run, tmp_path, caplog):
    (path := tmp_path / "new.csv").write_text("ward,dose_mg,label\nc,900,\na,?,\n")
    assert len(table_run[0].predict(path)) == 2
    assert "missing values in dose_mg" in caplog.text and "ward ('c')" in caplog.text


def test_other_columns_need_not_be_readable_and_an_empty_one_is_named(table_run, tmp_path, caplog):
    new = pd.DataFrame({"ward": [None], "dose_mg": 900, "cost": "1,200"})
    new.to_csv(path := tmp_path / "new.csv", index=False)
    expected = table_run[0].predict(new.drop(columns="cost")).probability_well.item()
    assert [table_run[0].predict(x).probability_well.item() for x in (new, path)] == [expected] * 2
    assert "No row has a value in ward." in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ward,dose\na,1\n", "lacks the column dose_mg"),
        ("ward,dose_mg\na,1\nb,much\n", "row 3, column dose_mg: 'much' is not a number"),
        ("a,1\nb,2\n", "needs a header that names the columns ward, dose_mg"),
        ("ward,dose_mg\n", "has no rows"),
    ],
)
def test_an_unusable_table_is_explained_and_writes_nothing(table_run, tmp_path, text, message):
    (path := tmp_path / "new.csv").write_text(text)
    with pytest.raises(dtfl.InputError, match=rf"new\.csv.*{message}"):
        command(table_run[0], path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "newer"), ({"data": {}}, "damaged")]
)
def test_an_unreadable_task_is_refused(table_run, tmp_path, change, message):
    path = shutil.copytree(table_run[0].folder, tmp_path / "run") / "task.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(dtfl.InputError, match=rf"task\.json.*{message}"):
        dtfl.Run(path.parent).model()


def test_a_table_without_a_header_may_keep_or_lose_its_label(tmp_path):
    table = pd.DataFrame({"label": [0, 1] * 20, "a": [0.5, 9.5] * 20, "b": RNG.random(40)})
    table["row"] = 0  # A column that is no input makes the widths ambiguous.
    table.to_csv(path := tmp_path / "own.csv", index=False, header=False)
    run, _ = trained(path, **{"label-column": "0", "input-columns": "1, 2"})
    for first in (0, 1):
        table.iloc[:, first:].to_csv(path := tmp_path / f"{first}.csv", index=False, header=False)
        assert command(run, path).prediction.tolist() == [0, 1] * 20
        assert run.predict(pd.read_csv(path, header=None)).prediction.tolist() == [0, 1] * 20


def test_images_and_arrays_are_classified_alike(tmp_path):
    pixels = (RNG.integers(0, 99, (20, 4, 5)) + 150 * (np.arange(20) % 2)[:, None, None]).astype(
        "B"
    )
    (tmp_path / "new").mkdir()
    for n, image in enumerate(map(Image.fromarray, pixels)):
        (folder := tmp_path / "own" / ("dark", "light")[n % 2]).mkdir(0o777, True, True)
        image.save(folder / f"{n}.png")
        image.convert("RGB").save(tmp_path / "new" / f"{n:02}.bmp")
    run, _ = trained(tmp_path / "own")
    np.save(tmp_path / "new.npy", pixels)
    np.savez(tmp_path / "new.npz", X=pixels, y=np.zeros(20))
    images, *arrays = (command(run, tmp_path / name) for name in ("new", "new.npy", "new.npz"))
    assert (images.file[3], images.prediction.tolist()) == ("03.bmp", ["dark", "light"] * 10)
    for each in arrays:
        pd.testing.assert_frame_equal(each.iloc[:, 1:], images.iloc[:, 1:])
    Image.new("L", (9, 9)).save(tmp_path / "new/big.png")
    with pytest.raises(dtfl.InputError, match=r"big\.png: is 9x9 pixels, but the model takes 5x4"):
        run.predict(tmp_path / "new")
