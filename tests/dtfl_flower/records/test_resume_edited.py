"""Resuming a folder that a user has worked in, or that a disk has damaged."""

import shutil

import pandas as pd
import pytest
import tomli_w
from records import assert_same_records, folder_contents

import dtfl_flower as dtfl
from dtfl_flower.config.schema import DEFAULTS
from dtfl_flower.records.growing_table import GrowingTable
from dtfl_flower.records.resuming import CHECKPOINT

SMALL = {"strategy": "fedavg", "num-clients": 4, "samples-per-client": 16, "num-server-rounds": 2}
TWIN = {"strategy": "twin", "predictor.rule": True, "pruning.min-width": 1.0}


def run(folder, changes=None):
    return dtfl.run(SMALL, changes, out=folder, quiet=True, report=False)


def resume(folder, rounds=4):
    longer = {"num-server-rounds": rounds}
    return dtfl.run(None, longer, out=folder, resume=True, quiet=True, report=False)


def assert_refused(folder, message):
    before = folder_contents(folder)
    with pytest.raises(dtfl.InputError, match=message):
        resume(folder)
    assert folder_contents(folder) == before


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    base = tmp_path_factory.mktemp("runs")
    return run(base / "short"), run(base / "whole", {"num-server-rounds": 4})


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0].folder, tmp_path / "run")


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


EDITS = {
    "a column": lambda table: table.replace(b"\r\n", b",mine\r\n"),
    "a row": lambda table: table + b"mean" + b"," * table.split(b"\r")[0].count(b",") + b"\r\n",
    "a cell of the same length": lambda table: table.replace(b"\n1,", b"\n7,", 1),
    "a row less": lambda table: table[: table.rindex(b"\n", 0, -1) + 1],
    "line ends": lambda table: table.replace(b"\r\n", b"\n"),
    "a byte order mark": lambda table: b"\xef\xbb\xbf" + table,
    "semicolons": lambda table: table.replace(b",", b";").replace(b".", b","),
    "UTF-16": lambda table: table.decode().encode("utf-16"),
    "nothing left": lambda table: b"",
}


@pytest.mark.parametrize("change", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("name", ["rounds.csv", "clients.csv"])
def test_an_edited_table_is_refused_and_can_be_moved_out_of_the_way(made, folder, name, change):
    edit(folder / name, change)
    assert_refused(folder, f"{name} is not as the run left it.*Rename it")
    (folder / name).rename(folder / "mine.csv")
    assert_same_records(resume(folder), made[1])


def stopped_after_its_checkpoint(folder):
    checkpoint = (folder / CHECKPOINT).read_bytes()
    resume(folder, rounds=3)
    (folder / CHECKPOINT).write_bytes(checkpoint)
    (folder / "summary.json").unlink()


def test_an_edit_in_the_rows_that_resuming_drops_is_refused(folder):
    stopped_after_its_checkpoint(folder)
    edit(folder / "rounds.csv", lambda table: table.replace(b"\n3,", b"\n9,"))
    assert_refused(folder, r"rounds\.csv is not as")


def test_an_edit_before_the_first_checkpoint_is_refused(folder):
    for name in (CHECKPOINT, "summary.json"):
        (folder / name).unlink()
    edit(folder / "rounds.csv", EDITS["a column"])
    assert_refused(folder, r"rounds\.csv is not as")


def test_rows_that_a_power_cut_left_unaccounted_for_are_kept_aside(made, folder):
    stopped_after_its_checkpoint(folder)
    (folder / "checkpoint/rounds.rows").write_bytes(b"")
    edit(folder / "rounds.csv", lambda table: table + b"4,0.5")
    before = (folder / "rounds.csv").read_bytes()
    assert_same_records(resume(folder), made[1])
    assert (folder / "rounds.kept.csv").read_bytes() == before


def test_comments_and_other_files_outlive_a_resume(folder, caplog):
    edit(folder / "config.toml", lambda text: b"# Mine.\n" + text)
    edit(folder / "config.toml", lambda text: text.replace(b"rounds = 2", b"rounds = 2 # Few."))
    edit(folder / "config.toml", lambda text: text.replace(b"\n", b"\r\n"))
    edit(folder / "summary.json", lambda text: text.replace(b"{", b'{"verdict": "good",', 1))
    for name in ("notes.md", "predictor.safetensors", "summary.kept.json"):
        (folder / name).write_text(name)
    before = folder_contents(folder)
    resume(folder)
    after = folder_contents(folder)
    assert after["config.toml"] == before["config.toml"].replace(b"= 2 # Few", b"= 4 # Few")
    assert after["summary.kept-2.json"] == before["summary.json"]
    assert after["predictor.kept.safetensors"] == b"predictor.safetensors"
    assert all(after[name] == name.encode() for name in ("notes.md", "summary.kept.json"))
    assert after.keys() - before.keys() == {"summary.kept-2.json", "predictor.kept.safetensors"}


def test_a_config_that_a_user_has_shortened_gains_the_missing_keys(made, folder):
    own = SMALL | {"fleet": "synthetic", "uplink": "shared", "twin.scouts": DEFAULTS["twin.scouts"]}
    rest = "server.beta1 = 0.9  # Mine.\n[hardware]\ngflops = 0.7\n"
    (folder / "config.toml").write_text(tomli_w.dumps(own) + rest)
    assert resume(folder).config == made[1].config
    assert "server.beta1 = 0.9  # Mine." in (folder / "config.toml").read_text()


def test_the_twins_table_is_the_runs_own_until_it_is_edited(tmp_path):
    names = folder_contents(run(tmp_path, TWIN).folder).keys()
    assert folder_contents(resume(tmp_path, rounds=3).folder).keys() == names
    edit(tmp_path / "twins.csv", EDITS["a column"])
    assert_refused(tmp_path, r"twins\.csv is not as")


def test_a_setting_edited_in_the_runs_own_config_is_refused(folder):
    edit(folder / "config.toml", lambda text: text.replace(b"size = 32", b"size = 16"))
    assert_refused(folder, "batch-size was 32 and is now 16")


def test_a_finished_run_without_its_checkpoint_is_left_alone(folder):
    shutil.rmtree(folder / "checkpoint")
    assert_refused(folder, "no checkpoint to resume from")
    assert not (folder / "checkpoint").exists()


def test_zeroed_arrays_are_noticed(folder):
    for name in (CHECKPOINT, "model.safetensors"):
        edit(folder / name, lambda content: content[:-3000] + bytes(1000) + content[-2000:])
    assert_refused(folder, r"state\.safetensors.*damaged")
    with pytest.raises(dtfl.InputError, match=r"model\.safetensors.*damaged"):
        dtfl.Run(folder).model()


def test_a_table_begun_with_fewer_columns_keeps_them(tmp_path):
    (tmp_path / "rounds.csv").write_bytes(begun := b"round,loss\r\n1,0.5\r\n")
    table = GrowingTable(tmp_path / "rounds.csv", ("round", "new", "loss"))
    table.open(table.covered(len(begun), None))
    table.append([(2, "x", 0.25)])
    assert pd.read_csv(table.path).to_dict("list") == {"round": [1, 2], "loss": [0.5, 0.25]}
