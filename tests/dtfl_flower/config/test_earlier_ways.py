import json

import pytest
import tomli_w

import dtfl_flower as dtfl
from dtfl_flower.config.idle_keys import idle_keys
from dtfl_flower.records.receipt import kept_defaults

STORED = {"twin.stop-in-time": True, "fedcs.stop-in-time": False}
LEVERS = ("stop-in-time", "averaging", "compression.up-bits", "compression.down-bits")


def levers(tmp_path, values):
    (path := tmp_path / "config.toml").write_text(tomli_w.dumps(values))
    found = dtfl.load_config(path).values()
    return [found[key] for key in LEVERS]


def test_a_config_that_was_stored_before_the_levers_runs_again_as_it_ran(tmp_path):
    assert levers(tmp_path, STORED) == [True, 0, 32, 32]
    assert levers(tmp_path, STORED | {"strategy": "fedavg"}) == [False, 0, 32, 32]
    assert levers(tmp_path, STORED | {"strategy": "fedcs", "fedcs.stop-in-time": True})[0]


def test_a_users_file_has_its_key_carried_over_and_gets_todays_defaults(tmp_path):
    assert levers(tmp_path, {"twin.stop-in-time": False}) == [False, 0.2, 2, 6]
    assert levers(tmp_path, {"twin.stop-in-time": "default"}) == [True, 0.2, 2, 6]


@pytest.mark.parametrize("config", [STORED, {"stop-in-time": True}])
def test_a_sweep_keeps_the_defaults_that_it_began_with(tmp_path, config):
    (cell := tmp_path / "cells" / "one").mkdir(parents=True)
    (cell / "cell.json").write_text(json.dumps({"config": config, "digests": {}, "phase": "tune"}))
    kept = dtfl.load_config(kept_defaults(tmp_path))
    expected = (0, 32, 1) if config is STORED else (0.2, 2, 1)
    assert (kept.averaging, kept.compression.up_bits, kept.latency_s) == expected


def test_levers_without_effect_are_known():
    values = {"strategy": "fedcs", "uplink": "independent", "local-steps": 5}
    idle = idle_keys(dtfl.load_config(values))
    assert {"fedcs.uploads", "local-epochs", "server.beta1"} <= idle.keys()
    idle = idle_keys(dtfl.load_config({"strategy": "fedcs", "server.optimiser": "momentum"}))
    assert idle.keys() & {"fedcs.uploads", "server.beta1", "server.beta2"} == {"server.beta2"}
