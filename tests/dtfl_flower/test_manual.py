"""The manual's commands, run outside the checkout on a freshly built wheel."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from paths import ROOT
from typer.testing import CliRunner

import dtfl_flower as dtfl
from dtfl_flower.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(page):
    return re.findall(r"^(?:dtfl|python examples/).*$", (ROOT / page).read_text(), re.MULTILINE)


@pytest.mark.slow
def test_the_readmes_commands_work_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    shutil.unpack_archive(*tmp_path.glob("*.whl"), tmp_path / "site", "zip")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PATH": path}
    where = "python -c 'import dtfl_flower; print(dtfl_flower.__file__)' | grep /site/"
    for line in (where, *commands_in("README.md")):
        subprocess.run(line, shell=True, cwd=tmp_path, env=environment, check=True)

    (demo,) = tmp_path.glob("runs/demo-*")
    fedavg, twin = (dtfl.Run(demo / name).summary for name in ("fedavg", "twin"))
    assert twin["time_to_target_s"] < fedavg["time_to_target_s"]
    assert len(list(tmp_path.glob("runs/*-oort/report.html"))) == 1
    assert set(pd.read_csv(tmp_path / "runs/every_strategy/results.csv").status) == {"finished"}


@pytest.mark.slow
def test_the_hierarchy_and_incentive_pages_commands_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_digits = "--set dataset=digits --set num-server-rounds=1 --set hierarchy.edge-rounds=1"
    example = f"dtfl run {ROOT}/examples/hierarchy.toml {on_digits}"
    for line in (example, *commands_in("docs/hierarchy.md"), *commands_in("docs/incentives.md")):
        result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0
    assert "Honesty is stable" in result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
