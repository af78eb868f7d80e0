"""What a bundle holds, and that no library reports on a user by default."""

import io
import shutil
import subprocess
import sys
import zipfile

import pytest
from flwr.cli.build import build_fab_from_disk
from paths import ROOT

from dtfl_flower import PACKAGES, InputError, load_config
from dtfl_flower.config.opt_outs import OPT_OUTS
from dtfl_flower.launch.superlink import PrivateFlower

STRAYS = ("notes.md", "try.py", "keys.json", "mine.toml", "old/{}/copy.py", "{}/notes.md")
ASK_THE_LIBRARIES = """
import datasets.config, flwr.supercore.telemetry, flwr_datasets.common.telemetry, os
from ray._common.usage.usage_lib import usage_stats_enabled
assert flwr.supercore.telemetry.FLWR_TELEMETRY_ENABLED == "0"
assert flwr_datasets.common.telemetry.FLWR_TELEMETRY_ENABLED == "0"
assert os.environ[flwr.supercore.constant.FLWR_DISABLE_UPDATE_CHECK] == "1"
assert not (usage_stats_enabled() or datasets.config.HF_UPDATE_DOWNLOAD_COUNTS)
"""
USE_THE_API = """
import pathlib, sys

def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        print("Tried", event, arguments)
        raise OSError(event)

sys.addaudithook(refuse_the_network)
import dtfl_flower as dtfl

config = {"strategy": "FedAvg", "num-clients": 4, "num-server-rounds": 1}
dtfl.run(config, quiet=True).model()
table = dtfl.run_sweep({"config": config, "grid": {"dataset": "asking:data"}}, quiet=True)
print(*table.status, *table.error)
"""


@pytest.fixture
def plain_environment(monkeypatch):
    for name in OPT_OUTS:
        monkeypatch.delenv(name, raising=False)


def checkout(app, packages, folder):
    for package in packages:
        shutil.copytree(app / package, folder / package, ignore=lambda *_: ["__pycache__"])
    for path in (app / "pyproject.toml", ROOT / "LICENSE"):
        shutil.copy(path, folder)
    return folder


def bundled(folder):
    return set(zipfile.ZipFile(io.BytesIO(build_fab_from_disk(folder))).namelist())


@pytest.mark.parametrize(
    ("app", "packages"),
    [(ROOT, ("dtfl_flower", *PACKAGES)), (ROOT / "examples/own_app", ("own_app",))],
    ids=["ours", "example"],
)
def test_a_bundle_holds_the_code_and_no_stray_file(tmp_path, app, packages):
    code = checkout(app, packages, tmp_path).glob("*/**/*.*")
    code = {path.relative_to(tmp_path).as_posix() for path in code}
    for stray in (tmp_path / name.format(packages[0]) for name in STRAYS):
        stray.parent.mkdir(parents=True, exist_ok=True)
        stray.write_text("# Private.")
    assert bundled(tmp_path) - {"LICENSE"} == code | {"pyproject.toml", ".info/CONTENT"}


def test_a_missing_module_points_to_the_list_that_would_bundle_it(tmp_path):
    with pytest.raises(InputError, match=r"my_selector.*fab-include in pyproject\.toml"):
        load_config({"strategy": "my_selector:Mine"})
    project = checkout(ROOT, ("dtfl_flower", *PACKAGES), tmp_path) / "pyproject.toml"
    listed = project.read_text().replace("fab-include = [", 'fab-include = ["/my_selector.py",')
    project.write_text(listed)
    (tmp_path / "my_selector.py").touch()
    assert "my_selector.py" in bundled(tmp_path)


def test_a_private_superlink_opts_out_unless_the_user_opts_in(plain_environment, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with PrivateFlower() as flower:
        assert flower.environment.items() >= (OPT_OUTS | {"RAY_USAGE_STATS_ENABLED": "1"}).items()


@pytest.mark.slow
def test_the_python_api_opens_no_connection_and_its_workers_opt_out(plain_environment, tmp_path):
    loader = f"def data():\n    exec({ASK_THE_LIBRARIES!r})\n    return np.eye(9), np.arange(9) % 2"
    (tmp_path / "asking.py").write_text(f"import numpy as np\n{loader}")
    printed = subprocess.check_output([sys.executable, "-c", USE_THE_API], cwd=tmp_path, text=True)
    assert printed.split() == ["finished"]
