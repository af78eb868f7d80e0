import re
import runpy
import sys
import tomllib

import pytest
from flwr.common.config import get_fused_config_from_dir
from paths import ROOT

from dtfl_flower import InputError, load_config
from dtfl_flower.config.references import load_callable
from dtfl_flower.config.schema import (
    DEFAULTS,
    FLOWER_DEFAULTS,
    PRESETS,
    config_from_flower,
    flatten,
    parse_assignments,
)


def test_the_generated_lists_of_keys_are_current():
    """If this fails, run scripts/update_keys.py."""
    for path, text in runpy.run_path(str(ROOT / "scripts/update_keys.py"))[
        "updated_files"
    ]().items():
        assert path.read_text(encoding="utf-8") == text


def test_pyproject_lists_every_key_with_its_default():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert flatten(project["tool"]["flwr"]["app"]["config"]) == FLOWER_DEFAULTS


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"learning_rate": 0.1}, "unknown key 'learning_rate'; did you mean 'learning-rate'"),
        ({"threshold": 0.5}, "did you mean 'twin.threshold'"),
        ({"twin": {"treshold": 0.5}}, "did you mean 'twin.threshold'"),
        ({"twin.threshold": 1.5}, "twin.threshold = 1.5: it should be less than 1"),
        ({"batch-size": "big"}, "batch-size = 'big'"),
        ({"batch-size": True}, "batch-size = True"),
        ({"learning-rate": float("nan")}, "learning-rate = nan"),
        ({"partition": "diriclet"}, "partition = 'diriclet'.*'dirichlet'"),
        ({"strategy": "fedvag"}, "did you mean 'fedavg'"),
        ({"strategy": "no.such:thing"}, "strategy: cannot load"),
        ({"fleet": "synthetc"}, "fleet: .*synthetc does not exist; did you mean 'synthetic'"),
        ({"data-dir": "nowhere"}, "data-dir: .*nowhere does not exist"),
    ],
)
def test_bad_settings_are_named(values, message):
    with pytest.raises(InputError, match=message):
        load_config(values)


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "fleet.csv").touch()
    path = tmp_path / "configs/run.toml"
    path.write_text('\ufefffleet = "../fleet.csv"\r\n[twin]\r\nthreshold = 0.5\r\n')
    config = load_config(path, {"seed": 3})
    assert (config.fleet, config.twin.threshold, config.seed) == (
        str(tmp_path / "fleet.csv"),
        0.5,
        3,
    )


def test_a_broken_file_is_named_with_its_line(tmp_path):
    (tmp_path / "run.toml").write_text("seed = 1\nmodel = cnn\n")
    with pytest.raises(InputError, match=r"run\.toml: not valid TOML.*line 2"):
        load_config(tmp_path / "run.toml")


def test_assignments_take_the_type_of_their_key():
    given = ["model=2nn", 'dataset="mnist"', "data-dir=2024", "deadline-s=60", "twin.steps=False"]
    assert parse_assignments(given) == {
        "model": "2nn",
        "dataset": "mnist",
        "data-dir": "2024",
        "deadline-s": 60,
        "twin.steps": False,
    }


def test_a_preset_yields_to_the_user_and_survives_flowers_defaults():
    assert load_config({"strategy": "twin-paper", "pruning.mode": "structured"}).pruning.mode == (
        "structured"
    )
    config = config_from_flower({**FLOWER_DEFAULTS, "strategy": "twin-paper"})
    assert (config.pruning.mode, config.engine) == ("after-training", "flower")


def test_a_module_is_found_in_the_working_folder_after_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    for name in ("first_place", "second_place"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.py").write_text(f"def where():\n    return {name!r}")
        monkeypatch.chdir(tmp_path / name)
        assert load_callable("model", f"{name}:where")() == name


@pytest.mark.parametrize("key", [*PRESETS["twin-paper"], "partition"])
def test_under_flower_a_key_set_to_its_usual_default_wins(key):
    given = {"strategy": "twin-paper", "client-column": "site"}

    def through_flower(overrides):  # As Flower does on the server and on each node.
        return config_from_flower(get_fused_config_from_dir(ROOT, overrides)).values()[key]

    assert through_flower({}) == DEFAULTS[key]
    assert through_flower(given) == PRESETS["twin-paper"].get(key, "column")
    assert through_flower(given | {key: DEFAULTS[key]}) == DEFAULTS[key]


def test_a_node_needs_the_same_lowest_versions_as_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tested = {re.sub(r"\[.*\]", "", each) for each in project["dependencies"]}
    lines = (ROOT / "deploy/node-requirements.txt").read_text().splitlines()
    assert {line.partition("#")[0].strip() for line in lines} - {""} <= tested
