"""Comparisons of run folders."""

import numpy as np
import pandas as pd
from safetensors.numpy import load_file


def assert_same_model(first, second, atol=0.0):
    ours, theirs = (load_file(run.folder / "model.safetensors") for run in (first, second))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name)


def assert_same_records(first, second):
    """Everything but wall times is identical."""
    pd.testing.assert_frame_equal(
        first.rounds.drop(columns="wall_s"), second.rounds.drop(columns="wall_s"), check_exact=True
    )
    for name in ("clients.csv", "candidates.csv"):
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes()
    assert {**first.summary, "wall_s": 0} == {**second.summary, "wall_s": 0}
    assert_same_model(first, second)


def folder_contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
