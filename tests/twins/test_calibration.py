from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from toys import telemetry_of, toy_work, twin_of

from twins.calibration import (
    DRIFT,
    DROPOUT_CHANCE,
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
    variance = prior + SPEED_NOISE
    cut = np.log(deadline_s / 4) / np.sqrt(variance)
    tail = stats.truncnorm(cut, np.inf)
    too_slow = (1 - DROPOUT_CHANCE) * stats.norm.sf(cut)
    too_slow /= too_slow + DROPOUT_CHANCE
    mean = too_slow * tail.mean()
    spread = too_slow * tail.moment(2) + (1 - too_slow) - mean**2
    assert twins[0].idle_gflops == pytest.approx(
        1.5 * np.exp(-prior / np.sqrt(variance) * mean), rel=0.02
    )
    assert twins[0].idle_gflops < 1.5
    expected_variance = min(prior, prior - prior**2 / variance * (1 - spread))
    assert twins.table["speed_variance"][0] == pytest.approx(expected_variance, rel=0.02)
    assert twins[0].link_factor == 1


def test_a_miss_that_was_all_transfer_blames_the_link():
    twins = twin_of(gflops=1.5, link_mbps=8)
    play(twins, deadline_s=2.0, flops_per_sample=1.0)
    assert twins[0].link_factor < 0.99
    assert twins[0].idle_gflops == pytest.approx(1.5, rel=0.02)


def test_a_miss_with_ample_time_is_put_down_to_leaving():
    twins = twin_of(gflops=1.5, link_mbps=8)
    play(twins, deadline_s=1e4)
    assert twins[0].idle_gflops == pytest.approx(1.5, rel=0.01)
    assert twins.table["miss_rate"][0] > 0
    assert twins.table["finished_rounds"][0] == 0


@pytest.mark.parametrize("measured", [(6, NAN, NAN, NAN), (0, 0, 0, 0), (6, 0, 4, NAN)])
def test_a_reply_without_usable_timings_leaves_the_speed_alone(measured):
    twins = twin_of(gflops=1.5, link_mbps=8)
    play(twins, measured)
    assert twins[0].idle_gflops == pytest.approx(1.5)
    assert np.isfinite([twins[0].link_factor, twins[0].power_w]).all()
    assert twins.table["finished_rounds"][0] == 1


def introduce(twins, device, round_trip_s):
    twins.observe(replace(telemetry_of(device, [20.0]), round_trip_s=np.array([round_trip_s])))


def outlook(twins, device, now_s=20.0):
    return outlook_of(twins, np.array([device]), now_s)


def test_messages_of_two_sizes_tell_the_delay_from_the_link():
    twins = twin_of(gflops=1.5)
    introduce(twins, 0, 1.0)
    for size in [1e6, 1e4] * 20:  # At 2 Mbit/s, behind a delay of 2 s.
        play(twins, (2 + 4 + size * 8e-6, 4, 4, NAN), download_bytes=size, upload_bytes=size)
    assert outlook(twins, 0).overhead_s.item() == pytest.approx(2, rel=0.1)
    assert outlook(twins, 0).link_mbps.item() == pytest.approx(2, rel=0.1)


def test_a_device_not_yet_timed_is_like_those_that_are():
    twins = twin_of(gflops=1.5)
    introduce(twins, 0, 1.0)
    introduce(twins, 1, 2.0)
    for size in [1e6, 1e4] * 5:
        play(twins, (3 + 4 + size * 8e-6, 4, 4, NAN), download_bytes=size, upload_bytes=size)
    timed, new = outlook(twins, 0), outlook(twins, 1)
    assert new.link_mbps == pytest.approx(timed.link_mbps)
    assert new.lead_s == pytest.approx(2 * timed.lead_s)
    assert (timed.links_known.item(), new.links_known.item()) == (True, False)


def test_the_time_allowed_for_a_delay_covers_its_spread():
    twins, rng, covered = twin_of(gflops=1.5), np.random.default_rng(0), []
    introduce(twins, 0, 4.0)
    for delay_s in rng.uniform(5, 15, 100):
        covered.append(delay_s < outlook(twins, 0).lead_s.item())
        play(twins, (delay_s + 4, 4, 4, NAN), download_bytes=100, upload_bytes=100)
    assert np.mean(covered[5:]) > 0.9
    assert outlook(twins, 0).lead_s < 25


def test_an_old_timing_of_a_swinging_link_counts_for_less():
    twins = twin_of(gflops=1.5)
    for transfer_s in [1, 4] * 3:
        play(twins, (4 + transfer_s, 4, 4, NAN))
    variances = [outlook(twins, 0, now_s).link_variance.item() for now_s in (20, 120, 1e5)]
    assert variances[0] < variances[1] < variances[2] == pytest.approx(1.5**2)
