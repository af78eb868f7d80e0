import numpy as np
import pytest
from scipy import stats
from toys import toy_work, twin_of

from twins.calibration import (
    DRIFT,
    DROPOUT_CHANCE,
    DURATION_NOISE,
    SPEED_NOISE,
    Measurements,
    calibrate,
)
from twins.forecast import Forecast, outlook_of
from twins.radio import Uplink

NAN = np.nan


def play(twins, measured=(NAN, NAN, NAN, NAN), deadline_s=60.0, **work):
    """One round of device 0. `measured` is elapsed time, computing time, steps and energy."""
    outlook = outlook_of(twins, np.array([0]), 20.0)
    forecast = Forecast.of(outlook, toy_work((1, 1), **work), Uplink(), deadline_s)
    calibrate(twins, forecast, Measurements(*np.array(measured, float)[:, None]))


@pytest.mark.parametrize("true_gflops", [0.05, 6.0])
def test_noisy_rounds_converge_on_the_true_speed_link_and_power(true_gflops):
    twins, rng = twin_of(link_mbps=8, cpu_load=0.5), np.random.default_rng(0)
    for _ in range(80):
        # 6 GFLOP on half of the processor, and 2 MB at half of the reported rate, at 2 W.
        compute_s, transfer_s = np.array([12 / true_gflops, 4]) * rng.lognormal(0, 0.1, 2)
        play(twins, (compute_s + transfer_s, compute_s, 4, 2 * (compute_s + transfer_s)))
    assert twins[0].idle_gflops == pytest.approx(true_gflops, rel=0.08)
    assert twins[0].link_factor == pytest.approx(0.5, rel=0.08)
    assert twins[0].power_w == pytest.approx(2)


def test_one_round_is_the_product_of_two_gaussians():
    twins = twin_of(gflops=1.5, link_mbps=8)
    prior = twins.table["speed_variance"][0] + DRIFT
    play(twins, (3, 1, 2, NAN))  # It stopped after two steps: 3 GFLOP in 1 s.
    precision = 1 / prior + 1 / SPEED_NOISE
    mean = (np.log(1.5) / prior + np.log(3) / SPEED_NOISE) / precision
    assert twins[0].idle_gflops == pytest.approx(np.exp(mean))
    assert twins.table["speed_variance"][0] == pytest.approx(1 / precision)
    assert twins[0].link_factor == pytest.approx(1)


@pytest.mark.parametrize("deadline_s", [1.0, 4.0, 8.0, 30.0])
def test_a_miss_gives_the_moments_of_the_truncated_normal(deadline_s):
    twins = twin_of(gflops=1.5, link_mbps=8)
    prior = twins.table["speed_variance"][0] + DRIFT
    play(twins, deadline_s=deadline_s, download_bytes=0, upload_bytes=0)

    # The log duration is normal around log 4. Either it passed the deadline or the device left.
    variance = prior + DURATION_NOISE
    cut = np.log(deadline_s / 4) / np.sqrt(variance)
    tail = stats.truncnorm(cut, np.inf)
    too_slow = (1 - DROPOUT_CHANCE) * stats.norm.sf(cut)
    too_slow /= too_slow + DROPOUT_CHANCE
    mean = too_slow * tail.mean()
    spread = too_slow * tail.moment(2) + (1 - too_slow) - mean**2
    assert twins[0].idle_gflops == pytest.approx(1.5 * np.exp(-prior / np.sqrt(variance) * mean))
    assert twins[0].idle_gflops < 1.5
    expected_variance = min(prior, prior - prior**2 / variance * (1 - spread))
    assert twins.table["speed_variance"][0] == pytest.approx(expected_variance)
    assert twins[0].link_factor == 1


def test_a_miss_that_was_all_transfer_blames_the_link():
    twins = twin_of(gflops=1.5, link_mbps=8)
    play(twins, deadline_s=2.0, flops_per_sample=1.0)
    assert twins[0].link_factor < 0.99
    assert twins[0].idle_gflops == pytest.approx(1.5)


def test_a_miss_with_ample_time_is_put_down_to_leaving():
    twins = twin_of(gflops=1.5, link_mbps=8)
    play(twins, deadline_s=1e4)
    assert twins[0].idle_gflops == pytest.approx(1.5)
    assert twins.table["miss_rate"][0] > 0
    assert twins.table["finished_rounds"][0] == 0


@pytest.mark.parametrize("measured", [(6, NAN, NAN, NAN), (0, 0, 0, 0), (6, 0, 4, NAN)])
def test_a_reply_without_usable_timings_leaves_the_speed_alone(measured):
    twins = twin_of(gflops=1.5, link_mbps=8)
    play(twins, measured)
    assert twins[0].idle_gflops == pytest.approx(1.5)
    assert np.isfinite([twins[0].link_factor, twins[0].power_w]).all()
    assert twins.table["finished_rounds"][0] == 1
