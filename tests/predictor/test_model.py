from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from predictor.features import FEATURES, Inputs
from predictor.model import FORMAT_VERSION, PLANS_AT_ONCE, Predictor
from predictor.pretraining import starting_predictor
from predictor.settings import PredictorSettings
from twins.base.errors import InputError
from twins.base.storage import write_arrays

WIDTH = len(FEATURES["seven"])


def noise(*shape):
    return np.random.default_rng(0).normal(size=(*shape, WIDTH)).astype("f4")


@pytest.fixture
def predictor():
    predictor = Predictor.untrained("seven", 3, seed=5)
    predictor.network.fit_scale(torch.from_numpy(2 + 3 * noise(9, 3)))
    return replace(predictor, replay_sequences=noise(4, 3), replay_finished=np.ones(4, "f4"))


def test_many_plans_are_scored_in_pieces_with_the_same_result(predictor):
    inputs = Inputs(noise(5, 2), noise(5, PLANS_AT_ONCE // 2))
    logits, _ = predictor.network.what_if(*map(torch.from_numpy, (inputs.history, inputs.last)))
    np.testing.assert_allclose(
        predictor.probabilities(inputs), logits.detach().sigmoid(), atol=1e-6
    )


def test_a_loaded_predictor_is_the_one_that_was_saved(predictor, tmp_path):
    predictor.save(tmp_path / "p.safetensors")
    loaded, inputs = Predictor.load(tmp_path / "p.safetensors"), Inputs(noise(5, 2), noise(5, 4))
    assert (loaded.feature_set, loaded.window) == ("seven", 3)
    np.testing.assert_array_equal(loaded.probabilities(inputs), predictor.probabilities(inputs))
    np.testing.assert_array_equal(loaded.replay_sequences, predictor.replay_sequences)


def test_a_saved_predictor_must_match_the_settings(predictor, tmp_path):
    predictor.save(path := tmp_path / "p.safetensors")
    with pytest.raises(InputError, match=r"predictor\.window = 3"):
        starting_predictor(PredictorSettings(file=str(path), features="seven", window=4), None)


def rewrite(path, arrays, kind="predictor", version=FORMAT_VERSION, feature_set="seven"):
    write_arrays(path, kind, version, arrays, {"feature_set": feature_set, "window": 3})


DAMAGE = {
    "absent": lambda path, _: path.unlink(),
    "empty": lambda path, _: path.write_bytes(b""),
    "text": lambda path, _: path.write_text("not a predictor at all"),
    "cut short": lambda path, _: path.write_bytes(path.read_bytes()[:-10]),
    "another program's": lambda path, arrays: save_file(arrays, path),
    "another kind": lambda path, arrays: rewrite(path, arrays, kind="model"),
    "newer": lambda path, arrays: rewrite(path, arrays, version=FORMAT_VERSION + 1),
    "other features": lambda path, arrays: rewrite(path, arrays, feature_set="full"),
    "incomplete": lambda path, arrays: rewrite(path, {"mean": arrays["mean"]}),
    "NaN": lambda path, arrays: rewrite(path, {**arrays, "head.2.bias": np.full(1, np.nan, "f4")}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name(predictor, tmp_path, damage):
    predictor.save(path := tmp_path / "damaged.safetensors")
    DAMAGE[damage](path, predictor.to_arrays())
    with pytest.raises(InputError, match=r"damaged\.safetensors"):
        Predictor.load(path)
