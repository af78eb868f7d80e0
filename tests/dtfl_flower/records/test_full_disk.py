import errno
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from dtfl_flower import run

FILL = """
import sys, numpy, pathlib
from dtfl_flower.records.tables import append_bytes
from twins.base.storage import write_arrays
for write in (
    lambda: append_bytes(pathlib.Path("rows.csv"), b"0.5," * 1000),
    lambda: write_arrays(pathlib.Path("state"), "checkpoint", 1, {"a": numpy.ones(1000)}),
):
    try:
        write()
    except OSError as error:
        print(error)
"""


def test_a_failed_write_names_the_file_and_keeps_what_it_held(tmp_path):
    before = {"rows.csv": b"loss\r\n", "state": b"earlier"}
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    printed = subprocess.check_output(
        [sys.executable, "-B", "-c", FILL],
        cwd=tmp_path,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert printed.splitlines() == [f"{n}: cannot be written (File too large)" for n in before]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("name", "room"), [("config.toml", 0), ("state.safetensors", 2)])
def test_a_run_resumes_once_there_is_room(tmp_path, monkeypatch, name, room):
    config = {"strategy": "fedavg", "num-server-rounds": 4, "checkpoint-every-s": 0}
    config |= {"num-clients": 4, "cohort-size": 2, "samples-per-client": 16}
    whole = run(config, out=tmp_path / "whole", quiet=True, report=False).folder
    writes, replace = iter(range(room)), Path.replace

    def replace_until_full(scratch, path):
        if path.name == name and next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(scratch, path)

    with monkeypatch.context() as full:
        full.setattr(Path, "replace", replace_until_full)
        with pytest.raises(OSError, match=rf"cut/.*{name}: cannot be written \(No space"):
            run(config, out=tmp_path / "cut", quiet=True, report=False)
    cut = run(config, out=tmp_path / "cut", resume=True, quiet=True, report=False).folder
    for file in ("model.safetensors", "clients.csv"):
        assert (cut / file).read_bytes() == (whole / file).read_bytes()
