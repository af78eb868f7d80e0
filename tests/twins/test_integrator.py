import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import fleet_of, toy_work

from twins.integrator import Fate, execute
from twins.process import SyntheticProcess
from twins.radio import Uplink
from twins.settings import HardwareSettings, SyntheticSettings
from twins.state import BATTERY, CHARGING, CPU_LOAD, LINK, MEMORY_LOAD
from twins.work import STEP_MARGIN, UPLOAD_MARGIN, examples_in, should_stop

HARDWARE = HardwareSettings(battery_wh=100 / 3600)  # 100 J.
TICK_S = 0.002
TOLD = {"told_lead_s": 1.0, "told_upload_s": 1.0}


def run_one(changes, limit_s=1000.0, drain_j=0.0, **work):
    process = fleet_of(changes).process
    return execute(
        process, np.array([0]), 0.0, toy_work(**work), limit_s, Uplink(), HARDWARE, drain_j
    )[0]


def crawl(process, start_s, work, limit_s, drain_j):
    """Step through time in tiny ticks. Return the fate, when it came, and the energy used."""
    times_s = start_s + (np.arange(round(limit_s / TICK_S)) + 0.5) * TICK_S
    states = process.states_at(np.array([0]), times_s[None])
    left = [work["download_bytes"], 40 * work["flops_per_sample"], work["upload_bytes"]]
    phase, energy_j = 0, 0.0
    ticks = zip(states.sensors[0].tolist(), states.online[0], states.gflops[0], strict=True)
    for tick, (sensors, online, gflops) in enumerate(ticks):
        if not online:
            return Fate.OFFLINE, tick * TICK_S, energy_j
        if work["memory_bytes"] > 2048 * 2**20 * (1 - sensors[MEMORY_LOAD]):
            return Fate.MEMORY, tick * TICK_S, energy_j
        bytes_per_s = sensors[LINK] * 1e6 / 8
        flops_per_s = gflops * 1e9 * max(0.05, 1 - sensors[CPU_LOAD])
        spare_s = TICK_S
        while spare_s > 0:
            rate = (bytes_per_s, flops_per_s, bytes_per_s * work["share"])[phase]
            ends = rate * spare_s >= left[phase]
            spent_s = left[phase] / rate if ends else spare_s
            left[phase] -= rate * spent_s
            energy_j += (1, 3, 1)[phase] * spent_s
            drain_j = 0.0 if sensors[CHARGING] else drain_j + (1, 3, 1)[phase] * spent_s
            spare_s -= spent_s
            if drain_j > 100 * sensors[BATTERY]:
                return Fate.BATTERY, tick * TICK_S, energy_j
            phase += ends
            if phase == 3:
                return Fate.COMPLETED, (tick + 1) * TICK_S - spare_s, energy_j
    return Fate.LATE, limit_s, energy_j


def test_agrees_with_tiny_time_steps_on_random_traces():
    fates = set()
    for seed in range(80):
        rng = np.random.default_rng(seed)
        changes = {
            time_s: {
                "link_mbps": rng.uniform(1, 30) * (rng.random() < 0.8),
                "gflops": rng.uniform(1, 4),
                "cpu_load": rng.uniform(0, 1.1),
                "memory_load": 0.99 if rng.random() < 0.015 else 0.5,
                "battery": rng.uniform(0.12, 1),
                "charging": rng.random() < 0.1,
                "online": rng.random() > 0.015,
            }
            for time_s in [0, *(rng.integers(1, 8, 11).cumsum() / 4)]
        }
        process = fleet_of(changes, lasting=False).process
        work = {
            "download_bytes": rng.uniform(1e5, 3e6),
            "upload_bytes": rng.uniform(1e5, 3e6),
            "flops_per_sample": rng.uniform(1e7, 3e8),
            "memory_bytes": 1e8,
            "share": rng.uniform(0.2, 1),
        }
        start_s, drain_j = rng.integers(200) / 10, rng.uniform(0, 10)
        run = execute(
            process, np.array([0]), start_s, toy_work(**work), 14.0, Uplink(), HARDWARE, drain_j
        )[0]

        fate, ended_s, energy_j = crawl(process, start_s, work, 14.0, drain_j)
        assert run.fate == fate, seed
        assert min(run.ended_s, 14.0) == pytest.approx(ended_s, abs=2 * TICK_S), seed
        assert run.energy_j(14.0, HARDWARE) == pytest.approx(energy_j, abs=6 * TICK_S), seed
        fates.add(fate)
    assert fates == set(Fate)


@given(st.integers(0, 2**31 - 1), st.floats(0, 1e5))
def test_a_device_fares_the_same_alone_or_in_company(seed, start_s):
    rng = np.random.default_rng(seed)
    process = SyntheticProcess(seed, SyntheticSettings(), HardwareSettings())
    devices, uplink = rng.permutation(50)[:4], Uplink(band_mhz=10.0)
    work = toy_work(
        (4,),
        steps=rng.integers(0, 30, 4),
        share=rng.uniform(0.01, 0.25, 4),
        budget_s=rng.choice([10.0, 90.0, np.inf], 4),
    )
    together = execute(process, devices, start_s, work, 100.0, uplink, HardwareSettings())
    for row in range(4):
        alone = execute(
            process, devices[[row]], start_s, work[[row]], 100.0, uplink, HardwareSettings()
        )
        assert vars(alone[0]) == pytest.approx(vars(together[row]))


def test_an_outage_pauses_a_transfer():
    # Half the download by 0.5 s, nothing until 7 s, the rest by 7.5 s; then 4 s and 1 s.
    run = run_one({0.5: {"link_mbps": 0}, 7: {"link_mbps": 8}})
    assert (run.downloaded_s, run.computed_s, run.ended_s) == pytest.approx((7.5, 11.5, 12.5))


def test_a_link_that_never_returns_makes_the_device_late():
    run = run_one({0: {"link_mbps": 0}}, limit_s=60.0)
    assert run.fate == Fate.LATE
    assert run.energy_j(60.0, HARDWARE) == pytest.approx(60.0)


def test_a_saturated_processor_still_gives_a_twentieth():
    assert run_one({0: {"cpu_load": 1.0}}).ended_s == pytest.approx(1 + 4 / 0.05 + 1)


def test_finishing_at_the_very_moment_of_leaving_or_of_the_limit_counts():
    assert run_one({6: {"online": False}}, limit_s=6.0).fate == Fate.COMPLETED
    assert run_one({5.99: {"online": False}}).fate == Fate.OFFLINE
    assert run_one({}, limit_s=5.99).fate == Fate.LATE


def test_charging_during_the_work_wipes_out_earlier_drain():
    # 10 J in the battery, 9 J of it drained; the work takes 14 J.
    low = {"battery": 0.1, "charging": 0}
    assert run_one({0: low}, drain_j=9.0).ended_s == pytest.approx(1.0)
    # On the charger for the first 3 s, it has 2 s x 3 W + 1 s x 1 W = 7 J left to spend.
    run = run_one({0: {**low, "charging": 1}, 3: low}, drain_j=9.0)
    assert run.fate == Fate.COMPLETED


@given(st.integers(0, 40), st.integers(1, 50), st.integers(1, 20))
def test_examples_are_counted_batch_by_batch(steps, samples, batch_size):
    epoch = [len(range(samples)[at : at + batch_size]) for at in range(0, samples, batch_size)]
    assert examples_in(steps, samples, batch_size) == sum((epoch * steps)[:steps])


def test_the_rule_keeps_a_step_and_an_upload_in_hand():
    needed_s = 3 + 4 + STEP_MARGIN * 2 + UPLOAD_MARGIN * 5
    assert should_stop(4, 2, 3, 5, needed_s - 0.01)
    assert not should_stop(4, 2, 3, 5, needed_s + 0.01)
    assert not should_stop(1e9, 2, 3, 5, np.inf)


@pytest.mark.parametrize("expected", [1, 2, 7, 20])
def test_a_device_stops_at_the_first_step_that_leaves_too_little(expected):
    # After k steps, 1 + k seconds have passed, and a step and the upload take 1 s each.
    budget_s = 1 + expected + STEP_MARGIN + UPLOAD_MARGIN - 0.5
    run = run_one({}, steps=20, budget_s=budget_s, **TOLD)
    assert run.steps == expected
    assert run.ended_s == pytest.approx(expected + 2)


def test_a_device_takes_one_step_however_late_and_no_more_than_asked():
    assert run_one({}, budget_s=0.1).steps == 1
    assert run_one({}, budget_s=500.0).steps == 4


def test_the_rule_cannot_see_a_collapse_coming():
    budget_s = 1 + 3 + STEP_MARGIN + UPLOAD_MARGIN - 0.5
    run = run_one({4.1: {"link_mbps": 0.01}}, limit_s=budget_s, steps=20, budget_s=budget_s, **TOLD)
    assert (run.steps, run.fate) == (3, Fate.LATE)


def test_a_device_goes_by_what_it_was_told_since_it_cannot_time_its_download():
    budget_s = 1 + 3 + STEP_MARGIN + UPLOAD_MARGIN - 0.5
    run = run_one({0: {"downlink_mbps": 0.8}}, steps=20, budget_s=budget_s, **TOLD)
    assert (run.steps, run.ended_s) == (3, pytest.approx(10 + 3 + 1))
