import re
from pathlib import Path

import pandas as pd
import pytest
from paths import ROOT

from dtfl_flower import Experiment, load_config
from dtfl_flower.commands import fleet as fleet_tools
from dtfl_flower.commands.fleet_chart import sampled_states
from dtfl_flower.console import plain_console
from simulation.fleets.trace_file import read_trace

MANUAL = ROOT / "docs/fleet-files.md"


def test_the_manuals_own_file_is_checked_and_used(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    section = MANUAL.read_text(encoding="utf-8").partition("## Your own titles")[2]
    for kind in ("csv", "toml"):
        Path(f"phones.{kind}").write_text(re.search(f"```{kind}\n([^`]*)", section)[1])
    config = load_config("phones.toml")

    fleet_tools.check(config, Path("phones.csv"), plain_console())
    printed = capsys.readouterr().out
    assert "starts again after 10 s" in printed
    assert re.search(r"link_mbps +0.31 .* 1.25.* Upload \(kbps\), in kbit/s", printed)
    assert Path("phones-check.png").read_bytes().startswith(b"\x89PNG")

    plotted = sampled_states(read_trace(Path("phones.csv"), config.hardware, config.trace), 10)
    assert list(plotted) == ["link_mbps", "cpu_load", "online", "gflops"]
    assert plotted["link_mbps"][0].tolist() == pytest.approx([1.2505] * 180 + [0.31] * 180)
    assert Experiment(config).fleet.names == ["kitchen"]


def test_a_file_generated_in_pieces_is_the_same(tmp_path, monkeypatch):
    config, console = load_config({"num-clients": 5}), plain_console(quiet=True)
    fleet_tools.generate(config, 20, tmp_path / "whole.csv", console)
    monkeypatch.setattr(fleet_tools, "ROWS_AT_ONCE", 8)
    fleet_tools.generate(config, 20, tmp_path / "pieces.csv.gz", console)
    whole = pd.read_csv(tmp_path / "whole.csv")
    assert len(whole) == 20
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "pieces.csv.gz"), whole)
