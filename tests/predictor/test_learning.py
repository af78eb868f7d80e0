"""Pre-training, fine-tuning, and the measures that judge them."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from dtfl_flower.config.cache import cache_dir
from predictor import pretraining
from predictor.evaluation import attribute, score
from predictor.features import FEATURES, Inputs
from predictor.model import Predictor
from predictor.online import CAPACITY, OnlineLearner
from predictor.pretraining import examples_of, pretrain, starting_predictor
from predictor.settings import PredictorSettings
from twins.rollouts import rollouts
from twins.settings import HardwareSettings

SETTINGS = PredictorSettings()


def pretrained():
    return starting_predictor(SETTINGS, cache_dir())


def predict(predictor, sequences):
    return predictor.probabilities(Inputs(sequences[:, :-1], sequences[:, -1:]))[:, 0]


@pytest.fixture(scope="module")
def unseen():
    trials = rollouts(seed=12345, worlds=4, window=SETTINGS.window)
    sequences, finished = examples_of(trials, SETTINGS.features, HardwareSettings())
    return sequences, finished == 1


def test_pretraining_is_accurate_and_calibrated_on_unseen_worlds(unseen):
    sequences, finished = unseen
    scores = score(predict(pretrained(), sequences), finished, 0.8)
    assert 0.2 < scores.finished_share < 0.8
    assert scores.auroc > 0.85
    assert scores.brier < 0.6 * finished.var()  # Guessing the base rate scores the variance.
    assert scores.calibration_error < 0.06
    assert scores.precision > 0.8


def test_pretraining_depends_on_its_seed_alone():
    def weights(seed):
        torch.rand(3)  # Moves the global generator.
        return pretrain("seven", 2, seed=seed, worlds=1, steps=2).to_arrays()["encoder.weight"]

    assert np.array_equal(weights(1), weights(1))
    assert not np.array_equal(weights(1), weights(2))


def test_the_cache_is_used_and_rebuilt_when_damaged(tmp_path, monkeypatch):
    built = []

    def quick(feature_set, window, task):
        built.append(window)
        return Predictor.untrained(feature_set, window)

    monkeypatch.setattr(pretraining, "pretrain", quick)
    for window in (3, 3, 4):
        starting_predictor(PredictorSettings(window=window), tmp_path)
    assert built == [3, 4]
    for entry in tmp_path.iterdir():
        entry.write_bytes(b"junk")
    assert starting_predictor(PredictorSettings(window=3), tmp_path).window == 3
    assert built == [3, 4, 3]


def fine_tuned(predictor, sequences, finished, rounds=40):
    learner, rng = OnlineLearner(predictor, seed=0), np.random.default_rng(0)
    for server_round in range(rounds):
        rows = rng.integers(len(finished), size=20)
        learner.learn(server_round, sequences[rows], finished[rows])
    return predictor


def test_fine_tuning_learns_that_this_fleet_drops_out_far_from_the_mast(unseen):
    sequences, finished = unseen
    distance = sequences[:, -1, FEATURES["full"].index("distance")]
    finished = finished & ~(distance > np.nanmedian(distance))
    tuned = fine_tuned(pretrained(), sequences[::2], finished[::2], rounds=80)
    before, after = (
        np.mean((predict(predictor, sequences[1::2]) - finished[1::2]) ** 2)
        for predictor in (pretrained(), tuned)
    )
    assert after < 0.75 * before


def test_replay_keeps_what_was_learnt_about_plans_that_are_never_tried(unseen):
    sequences, finished = unseen
    chance = predict(pretrained(), sequences)
    invited, doubtful = (chance > 0.8) & finished, chance < 0.5
    forgetful = replace(
        pretrained(), replay_sequences=sequences[:0], replay_finished=np.zeros(0, "f4")
    )
    with_replay, without = (
        predict(fine_tuned(predictor, sequences[invited], finished[invited]), sequences[doubtful])
        for predictor in (pretrained(), forgetful)
    )
    assert with_replay.mean() == pytest.approx(finished[doubtful].mean(), abs=0.06)
    assert without.mean() > with_replay.mean() + 0.1


def test_the_newest_outcomes_push_out_the_oldest():
    learner = OnlineLearner(Predictor.untrained("seven", 2), seed=0)
    for count, outcome in ((CAPACITY - 1, False), (3, True)):
        sequences = np.zeros((count, 2, len(FEATURES["seven"])), "f4")
        learner.learn(1, sequences, np.full(count, outcome))
    assert learner.finished.tolist() == [0] * (CAPACITY - 3) + [1] * 3


def test_scores_by_hand():
    scores = score(np.array([1.0, 0.9, 0.7, 0.6, 0.2]), np.array([1, 0, 1, 1, 0], bool), 0.7)
    assert asdict(scores) == pytest.approx(
        {
            "examples": 5,
            "finished_share": 0.6,
            "auroc": 4 / 6,  # Of six pairs, 0.9 wrongly outranks 0.7 and 0.6.
            "brier": (0 + 0.81 + 0.09 + 0.16 + 0.04) / 5,
            "calibration_error": (0.9 + 0.3 + 0.4 + 0.2) / 5,  # The first two share a bin.
            "precision": 1 / 2,  # 0.7 is not above the threshold.
            "recall": 1 / 3,
            "f1": 2 / 5,
        }
    )


def test_scores_of_one_outcome_have_no_auroc():
    scores = score(np.array([0.1, 0.3]), np.array([False, False]), 0.8)
    assert np.isnan(scores.auroc)
    assert (scores.precision, scores.brier) == pytest.approx((0, 0.05))


def test_attributions_add_up_to_the_change_from_the_average_input(unseen):
    predictor, sequences = pretrained(), unseen[0][::900]
    average = predict(predictor, np.tile(predictor.network.mean.numpy(), (1, SETTINGS.window, 1)))
    for sequence, probability in zip(sequences, predict(predictor, sequences), strict=True):
        shares = np.array(list(attribute(predictor, sequence).values()))
        assert shares.sum() == pytest.approx(probability - average.item(), abs=0.01)
        assert not shares[np.isnan(sequence).all(0)].any()
