import numpy as np
import pytest
from toys import toy_work, twin_of

from predictor.features import FEATURES, MEASURED, encode
from twins.forecast import Forecast, outlook_of
from twins.radio import Uplink
from twins.settings import HardwareSettings


def encoded(twins, feature_set):
    """Return two plans' earlier and last steps, by feature."""
    work = toy_work((1, 2), share=np.array([1, 0.25]), pruning_ratio=np.array([[0, 0.5]]))
    forecast = Forecast.of(outlook_of(twins, np.array([0]), 20.0), work, Uplink(), 12.0)
    inputs = encode(forecast, feature_set, HardwareSettings())
    return [
        dict(zip(FEATURES[feature_set], part[0].T, strict=True))
        for part in (inputs.history, inputs.last)
    ]


@pytest.mark.parametrize("feature_set", FEATURES)
def test_the_candidate_plan_is_in_the_last_step_only(feature_set):
    history, last = encoded(twin_of(link_mbps=[1, 2, 4, 8]), feature_set)
    assert np.exp(history["bandwidth"]) == pytest.approx([1, 2, 4])
    assert np.exp(last["bandwidth"]) == pytest.approx([8, 2])
    assert history["pruning_ratio"].tolist() == [0, 0, 0]
    assert last["pruning_ratio"].tolist() == [0, 0.5]


def test_the_twins_estimate_is_time_over_deadline():
    _, last = encoded(twin_of(gflops=1.5, link_mbps=8), "full")
    assert np.exp(last["time_over_deadline"]) == pytest.approx([(1 + 4 + 1) / 12, (1 + 4 + 4) / 12])


def test_a_missing_sensor_is_flagged_and_not_made_up():
    for part in encoded(twin_of(link_mbps=0, battery=0.0), "full"):
        for name in MEASURED:
            missing = name not in ("bandwidth", "battery")
            assert (np.isnan(part[name]) == missing).all()
            assert (part[f"{name}_missing"] == missing).all()
        assert not np.isinf(list(part.values())).any()
