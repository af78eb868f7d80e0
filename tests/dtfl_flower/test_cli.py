import sys

import pytest

from dtfl_flower import Predictor, Run
from dtfl_flower.cli import main
from predictor import pretraining


@pytest.fixture
def dtfl(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["dtfl", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        return ended.value.code, printed.out + printed.err

    return call


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --set sead=1", "did you mean 'seed'"),
        ("run --set seed", "KEY=VALUE"),
        ("run missing.toml", "missing.toml: No such file"),
        ("run --set model=lenett", "did you mean 'lenet'"),
        ("run --set engine=flower", "runs under flwr run"),
        ("run --set fleet=real", "needs SuperNodes"),
        ("fleet check missing.csv", "missing.csv"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(dtfl, tmp_path, line, message):
    code, printed = dtfl(line)
    assert code == 2
    assert message in printed
    assert len(printed.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_a_generated_fleet_is_checked_and_trained_on(dtfl, tmp_path):
    assert dtfl("fleet generate --out f.csv.gz --set num-clients=6 --duration-s 100")[0] == 0
    assert (
        "6 devices, 120 rows; the trace starts again after 100 s" in dtfl("fleet check f.csv.gz")[1]
    )

    code, printed = dtfl("run --set fleet=f.csv.gz --set num-server-rounds=2 --out here")
    assert code == 0
    assert "round 2/2" in printed
    assert "\x1b" not in printed
    assert f"Results: {tmp_path / 'here'}" in printed
    assert Run(tmp_path / "here").config["num-clients"] == 6
    assert "<html" in (tmp_path / "here/report.html").read_text()


def test_a_trained_predictor_is_scored_and_used(dtfl, tmp_path, monkeypatch):
    monkeypatch.setattr(
        pretraining.pretrain, "__kwdefaults__", {"seed": 0, "task": None, "worlds": 3, "steps": 80}
    )
    assert dtfl("predictor train --out p.safetensors --set predictor.window=4")[0] == 0
    assert Predictor.load(tmp_path / "p.safetensors").window == 4

    code, printed = dtfl("run --set predictor.file=p.safetensors")
    assert (code, "predictor.window = 4" in printed) == (2, True)

    use = "--set predictor.file=p.safetensors --set predictor.window=4"
    scores = dict(
        line.split()
        for line in dtfl(f"predictor evaluate {use} --set num-clients=500")[1].splitlines()
    )
    assert float(scores["auroc"]) > 0.85
    assert dtfl(f"run {use} --set num-server-rounds=2")[0] == 0
