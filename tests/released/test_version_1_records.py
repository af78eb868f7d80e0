"""Released folders lack the newer checksums, and are still told apart and kept whole."""

import shutil

import pytest
from records import folder_contents

import dtfl_flower as dtfl


def resume(folder):
    longer = {"num-server-rounds": 4}
    return dtfl.run(None, longer, out=folder, resume=True, quiet=True, report=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.replace(b"\r\n", b",mine\r\n"),
        lambda table: table.replace(b"\r\n", b"\n"),
        lambda table: table + b"My note\r\n",
    ],
)
def test_an_edited_table_is_refused(released, change):
    path = released / "fedbuff/rounds.csv"
    path.write_bytes(change(path.read_bytes()))
    before = folder_contents(path.parent)
    with pytest.raises(dtfl.InputError, match=r"rounds\.csv is not as the run left it"):
        resume(path.parent)
    assert folder_contents(path.parent) == before


def test_files_that_may_have_been_edited_are_kept(released):
    before = folder_contents(released / "fedbuff")
    after = folder_contents(resume(released / "fedbuff").folder)
    assert after["summary.kept.json"] == before["summary.json"]


def test_a_new_run_joins_a_released_one_only_on_the_same_fleet(released):
    old = dtfl.Run(released / "table")
    for seed, rate, runs in ((1, "2", [2]), (2, "200", [1, 1])):
        fleet = released / "sites.csv"
        fleet.write_text(fleet.read_text().replace("A,0,2", f"A,0,{rate}"))
        new = dtfl.run(old.config, {"seed": seed}, out=released / str(seed), report=False)
        # The same table may be read otherwise today, which is not what this tests.
        new.summary["data_fingerprint"] = old.summary["data_fingerprint"]
        assert dtfl.comparison_table([old, new]).runs.tolist() == runs


def test_the_cells_of_a_stopped_sweep_are_not_taken_for_results(released):
    assert len(dtfl.find_runs([released / "sweep/cells"])) == 2
    (released / "sweep/results.csv").unlink()
    with pytest.raises(dtfl.InputError, match="may be a tuning run: start its sweep again"):
        dtfl.find_runs([released / "sweep"])
    shutil.copytree(next(released.glob("sweep/cells/*seed1*")), released / "picked/run")
    assert len(dtfl.find_runs([released / "picked"])) == 1
