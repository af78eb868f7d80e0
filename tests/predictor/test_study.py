from importlib import import_module

import numpy as np
import pytest
import torch
from paths import ROOT

from predictor.adam import Adam
from simulation.fleets.fleet import synthetic_fleet
from twins.radio import Uplink
from twins.rollouts import play_rounds
from twins.settings import HardwareSettings, SyntheticSettings


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_the_halves_share_no_device_and_no_time(monkeypatch):
    hardware = HardwareSettings()
    fleet = synthetic_fleet(12, 0, SyntheticSettings(), hardware)
    online_at, asked = fleet.process.online_at, []

    def noted(_, devices, time_s):
        asked.append((devices, time_s))
        return online_at(devices, time_s)

    monkeypatch.setattr(type(fleet.process), "online_at", noted)
    seen = []
    for part in import_module("predictor_split").halves(fleet, 0):
        rng = np.random.default_rng(0)
        trials = play_rounds(part, 6, Uplink(), hardware, window=8, rounds=20, rng=rng)
        seen.append([asked[-1] for _ in trials])
    early, late = ({int(d) for devices, _ in half for d in devices} for half in seen)
    assert len(early) == len(late) == 6 and not early & late
    assert max(time_s for _, time_s in seen[0]) < 1500
    assert all(1800 < time_s < 3300 for _, time_s in seen[1])


@pytest.mark.parametrize(
    "name", ["NoFeatureAttention", "NoTemporalAttention", "NoConcatenation", "Lstm", "Mlp"]
)
def test_a_rival_network_learns_with_all_of_its_weights(name):
    torch.manual_seed(0)
    network = getattr(import_module("predictor_rivals"), name)(13)
    sequences, optimiser = torch.randn(16, 8, 13), Adam(network)
    finished = (sequences[:, -1, 0] > 0).float()
    for _ in range(25):  # A step fails if any weight is unused.
        loss = torch.nn.functional.binary_cross_entropy_with_logits(network(sequences), finished)
        optimiser.step(loss, 0.02)
    assert loss < 0.3
