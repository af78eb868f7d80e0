import pytest
from bench import recorded

import dtfl_flower as dtfl

SHORT = {"strategy": "fedavg", "num-clients": 4, "num-server-rounds": 3, "evaluate-every": 2}


def test_the_log_holds_the_rounds(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = recorded(tmp_path, {**SHORT, "tensorboard": True, "metric": "macro-f1"})
    log = events.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for name, column in {
        "accuracy": "accuracy",
        "macro-f1": "metric",
        "clock_s": "clock_s",
    }.items():
        expected = run.rounds.set_index("round")[column].dropna().to_dict()
        assert {event.step: event.value for event in log.Scalars(name)} == pytest.approx(expected)


def test_it_is_needed_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("dtfl_flower.config.schema.find_spec", lambda name: None)
    assert not (recorded(tmp_path, SHORT).folder / "tensorboard").exists()
    with pytest.raises(dtfl.InputError, match="not installed"):
        recorded(tmp_path, {**SHORT, "tensorboard": True})
