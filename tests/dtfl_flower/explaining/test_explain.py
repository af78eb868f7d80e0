import shutil

import numpy as np
import pytest
from bench import UNCOMPRESSED
from typer.testing import CliRunner

import dtfl_flower as dtfl
from dtfl_flower.cli import app
from dtfl_flower.explaining.input_names import describe_input
from dtfl_flower.records.evidence import KIND
from dtfl_flower.records.recorder import Recorder
from predictor.features import FEATURES, Inputs
from predictor.pretraining import pretrain
from strategies.twin import planner as twin_planner
from strategies.twin.allocation import LEFT_OUT
from twins.base.storage import read_arrays, write_arrays

SMALL = {
    "num-clients": 24,
    "cohort-size": 4,
    "num-server-rounds": 5,
    **UNCOMPRESSED,  # The deadline is fitted to these sizes, and is for fedavg too.
    "deadline-s": 0.03,
    "latency-s": 0.0,
    "link-sensor": True,
    "twin.threshold": 0.8,
    "start-width": 1.0,
    "twin.exploration": 0.25,
    "checkpoint-every-s": 0,
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    base = tmp_path_factory.mktemp("explain")
    pretrain("full", 8, worlds=1, steps=50).save(base / "predictor.safetensors")

    def start(name, changes=None, **options):
        values = SMALL | {"predictor.file": str(base / "predictor.safetensors")} | (changes or {})
        return dtfl.run(values, out=base / name, quiet=True, report=False, **options)

    return start


@pytest.fixture(scope="module")
def run(start):
    return start("whole")


def one_of(run, query):
    row = run.candidates.query(query).iloc[0]
    return dtfl.explain(run, row.device, row["round"])


def test_the_probability_explained_is_that_of_its_round_and_not_of_the_final_predictor(run):
    final, drift = dtfl.Predictor.load(run.folder / "predictor.safetensors"), []
    for row in run.candidates.groupby(["round", "invited"]).head(1).itertuples():
        why = dtfl.explain(run, row.device, row.round).reasoning
        assert why.probability == pytest.approx(row.probability, abs=2e-6)
        moved = row.probability - why.average_probability
        assert sum(why.attribution.values()) == pytest.approx(moved, abs=0.01)
        assert len(why.attention) == 8 and sum(why.attention) == pytest.approx(1)
        assert (why.screening_probability > 0.8) == row.eligible
        inputs = Inputs(*np.split(why.question.sequence[None], [-1], axis=1))
        drift.append(abs(final.probabilities(inputs).item() - row.probability))
    assert max(drift) > 0.001


@pytest.mark.parametrize(
    ("query", "reason", "words"),
    [
        ("invited == 1 and eligible == 1", "invited", "of the band"),
        ("invited == 1 and eligible == 0", "explored", "below the threshold"),
        ("invited == 0 and eligible == 0", "below-threshold", "was not invited"),
        ("invited == 0 and eligible == 1", "outranked", "for 4 places"),
    ],
)
def test_reasons(run, query, reason, words):
    explanation = one_of(run, query)
    assert explanation.reason == reason
    assert words in str(explanation)
    assert f"{explanation.state.probability:.3f}" in str(explanation)


def test_a_device_that_had_a_place_but_no_band_is_not_called_outranked(start, monkeypatch):
    solve = twin_planner.solve_knapsack
    monkeypatch.setattr(twin_planner, "solve_knapsack", lambda *a: np.r_[LEFT_OUT, solve(*a)[1:]])
    run = start("no-band", {"num-server-rounds": 1, "twin.exploration": 0.0})
    passed_over = run.candidates.query("eligible == 1 and invited == 0").device
    reasons = [dtfl.explain(run, device, 1).reason for device in passed_over]
    assert reasons.count("no-band") == 4 - len(run.clients) > 0


def test_the_plan_explained_is_the_plan_sent(run):
    sent = run.clients.query("outcome == 'completed'").iloc[-1]
    asked = dtfl.explain(run, sent.device, sent["round"]).reasoning.question
    assert asked.pruning_ratio == pytest.approx(sent.pruning_ratio)
    assert asked.bandwidth_share == pytest.approx(sent.bandwidth_share)
    assert asked.local_steps >= sent.local_steps


def test_the_command_explains_an_offline_device(run):
    device = min({f"d{n:02}" for n in range(24)} - set(run.candidates.query("round == 1").device))
    arguments = ["explain", str(run.folder), "--device", device, "--round", "1"]
    assert "It was offline" in CliRunner().invoke(app, arguments).output


def test_bad_questions(run, tmp_path):
    with pytest.raises(dtfl.InputError, match="Did you mean 'd17'"):
        dtfl.explain(run, "D17", 1)
    with pytest.raises(dtfl.InputError, match="has rounds 1 to 5"):
        dtfl.explain(run, "d17", 6)
    with pytest.raises(dtfl.InputError, match="not a run's folder"):
        dtfl.explain(tmp_path, "d17", 1)


def test_a_resumed_run_keeps_its_last_rounds_and_no_more(run, start, monkeypatch):
    record, kept = Recorder.record, {"predictor.explain-rounds": 3}

    def record_then_stop(self, event):
        row = record(self, event)
        if row.round == 4:
            raise KeyboardInterrupt
        return row

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "record", record_then_stop)
        start("resumed", kept)
    resumed = start("resumed", kept, resume=True)
    assert len(list((resumed.folder / "evidence").iterdir())) == 3
    for query in ("round == 3", "round == 4", "round == 5"):
        assert str(one_of(resumed, query)) == str(one_of(run, query))
    assert "only the last 3 rounds" in str(one_of(resumed, "round == 2"))


def test_evidence_that_is_damaged_or_does_not_fit_is_not_believed(run, tmp_path):
    copied = dtfl.Run(shutil.copytree(run.folder, tmp_path / "run"))
    first, second, third = (copied.folder / f"evidence/{n}.safetensors" for n in (1, 2, 3))
    first.write_bytes(first.read_bytes()[:100])
    arrays, details = read_arrays(second, KIND, 1)
    write_arrays(second, KIND, 1, arrays | {"weights": arrays["weights"] * 0.5}, details)
    write_arrays(third, KIND, 2, arrays, details)
    for number, words in enumerate(["not a readable", "recorded probability", "newer"], 1):
        explanation = one_of(copied, f"round == {number}")
        assert explanation.reasoning is None and words in str(explanation)


@pytest.mark.parametrize("strategy", ["fedavg", "oracle"])
def test_a_strategy_without_a_predictor_is_explained_from_its_records(start, strategy):
    run = start(strategy, {"strategy": strategy, "num-server-rounds": 1})
    sent = run.clients.iloc[0]
    explanation = dtfl.explain(run, sent.device, 1)
    assert explanation.reasoning is None and f"Outcome  {sent.outcome}" in str(explanation)
    other = min({f"d{n:02}" for n in range(24)} - set(run.clients.device))
    assert "was not invited" in str(dtfl.explain(run, other, 1))
    assert not (run.folder / "evidence").exists()


def test_every_input_has_words():
    assert len({describe_input(name, 0.5) for name in FEATURES["full"]}) == len(FEATURES["full"])
    assert describe_input("distance", np.log(250)) == "Distance: 250 m"
    assert describe_input("battery", np.nan) == "Battery: unknown"
    assert describe_input("deadline", np.log(np.float32(0.3))).endswith(": at most 0.3 s")
    assert describe_input("battery_missing", 1.0) == "Battery is missing: yes"
