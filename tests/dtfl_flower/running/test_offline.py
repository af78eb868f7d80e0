"""Waiting for a fleet moves the clock, and a run that cannot train fails."""

import pytest
from bench import recorded

import dtfl_flower as dtfl

STRATEGIES = ["twin", "fedavg", "fedbuff", "refl", "hierarchical", "FedAvg"]


def fleet(folder, online):
    """Four devices that are online or not from the times given."""
    rows = (f"d{device},{time_s},20,{on}" for device in range(4) for time_s, on in online.items())
    (folder / "f.csv").write_text("\n".join(["device,time_s,link_mbps,online", *rows]))
    return {"fleet": str(folder / "f.csv"), "samples-per-client": 20, "num-server-rounds": 2}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_hour_offline_uses_up_no_round(tmp_path, strategy):
    values = fleet(tmp_path, {0: 0, 3600: 1, 9000: 1}) | {"hierarchy.edge-rounds": 1}
    rounds = recorded(tmp_path, values | {"strategy": strategy}).rounds
    assert (rounds.completed > 0).all()
    assert rounds.clock_s.between(3600, 3700).all()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_fleet_that_never_comes_online_fails(tmp_path, strategy):
    values = fleet(tmp_path, {0: 0, 50: 0}) | {"strategy": strategy}
    with pytest.raises(dtfl.InputError, match="none ever will be"):
        dtfl.run(values, out=tmp_path / "run", quiet=True)
    assert not {"summary.json", "model.safetensors"} & {p.name for p in tmp_path.glob("run/*")}


@pytest.mark.parametrize("strategy", ["twin", "fedavg"])
@pytest.mark.parametrize("readings", ["0,1", "20,0"], ids=["no link", "no charge"])
def test_an_hour_in_which_nobody_can_work_uses_up_no_round(tmp_path, strategy, readings):
    rows = [f"a,0,{readings}", "a,3590,20,1", "a,9000,20,1"]
    (tmp_path / "f.csv").write_text("\n".join(["device,time_s,link_mbps,battery", *rows]))
    values = {"fleet": str(tmp_path / "f.csv"), "samples-per-client": 20, "num-server-rounds": 3}
    rounds = recorded(tmp_path, values | {"strategy": strategy, "predictor.rule": True}).rounds
    assert rounds.completed.sum() >= 2
    assert rounds.clock_s.between(3590, 3700).all()


def test_the_wait_ends_with_the_clock_that_was_allowed(tmp_path):
    values = fleet(tmp_path, {0: 0, 3600: 1}) | {"strategy": "fedavg", "max-clock-s": 100.0}
    with pytest.raises(dtfl.InputError, match="no usable update came"):
        dtfl.run(values, out=tmp_path / "run", quiet=True)
    assert dtfl.Run(tmp_path / "run").rounds.clock_s.tolist() == [160]


@pytest.mark.parametrize("charging", [0, 1])
def test_emptied_devices_are_waited_for_only_if_they_will_charge(tmp_path, charging):
    rows = ["device,time_s,link_mbps,battery,charging", "a,0,1,0.5,0", f"a,5000,1,0.5,{charging}"]
    (tmp_path / "f.csv").write_text("\n".join(rows))
    values = {"fleet": str(tmp_path / "f.csv"), "strategy": "fedavg", "num-server-rounds": 6}
    values |= {"hardware.battery-wh": 0.0005, "samples-per-client": 20, "latency-s": 0.0}
    options = {"out": tmp_path / "run", "quiet": True, "report": False}
    if charging:
        assert dtfl.run(values, **options).rounds.clock_s.iloc[-1] == pytest.approx(5001, abs=1)
        return
    with pytest.raises(
        dtfl.InputError, match=r"To keep the model.*num-server-rounds=(\d)"
    ) as error:
        dtfl.run(values, **options)
    done = {"num-server-rounds": int(str(error.value)[-1])}
    assert dtfl.run(None, done, resume=True, **options).summary["outcomes"]["completed"] > 0
