import argparse
import json
import subprocess
import sys

import pytest
import testbed
from paths import ROOT

import dtfl_flower as dtfl

FLEET = """device,time_s,online,link_mbps,downlink_mbps
b,0,1,2,16
b,10,0,2,16
a,0,1,0.5,4
a,10,1,1,8
"""
LINKS = """
import json, socket, subprocess, sys, time
from testbed_links import SERVER, Links

def rate(within, interface):
    shown = subprocess.check_output([*within, "tc", "-json", "qdisc", "show", "dev", interface])
    return json.loads(shown)[0]["options"].get("rate", 0)

said = []
with Links(2) as links, socket.create_server((SERVER, 9000)):
    for up, down in [(2, 16), (0, 0), (1, 8)]:
        links.shape(1, up, down)
        for _ in range(600):
            rates = [rate(links.within(1), "uplink"), rate([], "node1")]
            if rates == [up * 125_000, down * 125_000]:
                break
            time.sleep(0.1)
        call = f"import socket; socket.create_connection(('{SERVER}', 9000), {30 if up else 1})"
        done = subprocess.run([*links.within(1), sys.executable, "-c", call], capture_output=True)
        said.append([*rates, not done.returncode])
print(json.dumps(said))
"""


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "fleet.csv").write_text(FLEET)
    (tmp_path / "scenario.toml").write_text('fleet = "fleet.csv"')
    return tmp_path / "scenario.toml"


def test_rates_follow_the_fleet_file_in_its_order_and_start_again_with_it(scenario):
    process = dtfl.Experiment(dtfl.load_config(scenario)).fleet.process
    assert testbed.rates_at(process, 2, 9.9).tolist() == [[2, 16], [0.5, 4]]
    assert testbed.rates_at(process, 2, 10.0).tolist() == [[0, 0], [1, 8]]
    assert testbed.rates_at(process, 2, 20.0).tolist() == [[2, 16], [0.5, 4]]


def test_cases_are_interleaved_and_a_finished_run_must_have_the_same_settings(scenario, tmp_path):
    cases = [["twin"], ["slow", "strategy=fedavg", "deadline-s=9"]]
    given = argparse.Namespace(scenario=scenario, out=tmp_path, set=[], seeds=[3, 4], case=cases)
    runs = testbed.plan(given)
    assert [f.name for f in runs] == ["twin-seed3", "slow-seed3", "twin-seed4", "slow-seed4"]
    _, config = runs[finished := tmp_path / "slow-seed3"]
    assert (config.strategy, config.deadline_s, config.seed) == ("fedavg", 9, 3)

    finished.mkdir()
    testbed.note_settings(config, finished)
    assert testbed.plan(given).keys() == runs.keys()
    cases[1][2] = "deadline-s=8"
    with pytest.raises(dtfl.InputError, match="slow-seed3 was run with other settings"):
        testbed.plan(given)


@pytest.mark.slow
def test_each_direction_of_a_link_is_shaped_and_an_offline_node_is_cut_off():
    command = [ROOT / "scripts/isolated", sys.executable, "-c", LINKS]
    said = json.loads(subprocess.check_output(command, cwd=ROOT / "benchmarks"))
    assert said == [[250_000, 2_000_000, True], [0, 0, False], [125_000, 1_000_000, True]]
