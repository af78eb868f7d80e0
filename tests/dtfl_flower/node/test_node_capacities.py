"""What a real node measures of its machine, and how that reaches the predictor."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from flwr.app import Context, RecordDict
from toys import toy_work

from dtfl_flower.node.identity import describe_node
from predictor.features import FEATURES, encode
from strategies.channels.directory import NodeDirectory
from strategies.protocol.contract import UnusableReplyError
from twins import probes
from twins.base.errors import InputError
from twins.forecast import Forecast, outlook_of
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.store import TwinStore


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """512 MB, half of them in use, and a battery that is 40% full."""
    for name, answer in {
        "cpu_percent": 10.0,
        "virtual_memory": SimpleNamespace(total=2**29, percent=50.0),
        "sensors_battery": SimpleNamespace(percent=40, power_plugged=False),
        "sensors_temperatures": {"soc": [SimpleNamespace(current=55.0)]},
    }.items():
        monkeypatch.setattr(psutil, name, lambda *_, answer=answer: answer, raising=False)
    monkeypatch.setattr(probes, "CPU_STALE_S", -1.0)
    monkeypatch.setattr(probes, "POWER_SUPPLIES", tmp_path)
    monkeypatch.setattr(probes, "WIRELESS", tmp_path / "wireless")


def said(node_config=None):
    return describe_node(Context(1, 2, {"name": "pi", **(node_config or {})}, RecordDict(), {}))


def test_capacities_are_measured_and_the_node_config_wins(tmp_path):
    assert "battery-wh" not in said()
    for supply, attributes in {
        "AC": {"type": "Mains"},
        "BAT0": {"type": "Battery", "energy_full": 20_000_000, "energy_full_design": 24_000_000},
        "BAT1": {"type": "Battery", "charge_full": 2_000_000, "voltage_min_design": 3_500_000},
        "mouse": {"type": "Battery", "scope": "Device", "energy_full": 1_000_000},
    }.items():
        (tmp_path / supply).mkdir()
        for name, value in attributes.items():
            (tmp_path / supply / name).write_text(f"{value}\n")
    assert (said()["memory-mb"], said()["battery-wh"]) == (512, 20 + 2 * 3.5)
    assert said({"memory-mb": 256, "battery-wh": 4.5}).items() >= {
        ("memory-mb", 256),
        ("battery-wh", 4.5),
    }


def test_absurd_capacities_are_refused():
    with pytest.raises(InputError, match="battery_wh = 0, outside"):
        said({"battery-wh": 0})
    with pytest.raises(UnusableReplyError, match="memory_mb = nan"):
        NodeDirectory().hear(1, {"memory-mb": np.nan})


@pytest.mark.parametrize("error", [None, PermissionError, NotImplementedError, ValueError])
@pytest.mark.parametrize(
    ("function", "lost"),
    [
        ("cpu_percent", {"cpu-load"}),
        ("virtual_memory", {"memory-load", "memory-mb"}),
        ("sensors_battery", {"battery", "charging"}),
        ("sensors_temperatures", {"temperature-c"}),
    ],
)
def test_a_probe_that_is_absent_or_fails_loses_only_its_readings(
    monkeypatch, function, lost, error
):
    def fail(*_):
        raise error

    whole = said().keys()
    monkeypatch.setattr(psutil, function, fail)
    if error is None:
        monkeypatch.delattr(psutil, function)
    assert whole - said().keys() == lost


def test_unknown_and_absurd_readings_are_missing(monkeypatch):
    battery = SimpleNamespace(percent=40, power_plugged=None)
    chips = {"disk": [SimpleNamespace(current=None), SimpleNamespace(current=65261.85)]}
    monkeypatch.setattr(psutil, "sensors_battery", lambda: battery)
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: chips)
    probes.WIRELESS.write_text("Inter-|\n face |\n wlan0: 0000\n")
    assert said()["battery"] == 0.4
    assert not said().keys() & {"charging", "temperature-c", "signal-dbm"}


def test_the_predictor_weighs_work_against_each_nodes_own_capacities():
    directory, twins, devices = NodeDirectory(), TwinStore(4), np.arange(2)
    readings = {"battery": 0.4, "memory-load": 0.5}
    directory.hear(1, said({"battery-wh": 1.0}))
    directory.hear(2, {"name": "old", **readings})
    twins.observe(directory.poll(devices, 4))
    directory.hear(1, readings)  # Silence about its capacities takes nothing back.
    twins.observe(directory.poll(devices, 4))
    assert twins[0].capacities == {"memory_mb": 512, "battery_wh": 1}

    work = toy_work((2, 1), memory_bytes=2**27)
    forecast = Forecast.of(outlook_of(twins, devices, directory.now_s()), work, Uplink(), 12.0)
    last = encode(forecast, "full", HardwareSettings()).last[:, 0]
    inputs = dict(zip(FEATURES["full"], last.T, strict=True))
    assert inputs["memory_over_free"] == pytest.approx([128 / 256, 128 / 1024])
    left_j = 0.4 * 3600 * np.array([1, 10])
    assert inputs["energy_over_battery"] == pytest.approx(forecast.energy_j[:, 0] / left_j)


def test_only_the_first_load_is_waited_for_and_the_nodes_own_work_is_not_load(monkeypatch):
    clock, waits = SimpleNamespace(wall=0.0, own=0.0), []
    timer = SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.own)
    monkeypatch.setattr(probes, "time", timer)
    monkeypatch.setattr(probes, "CPU_STALE_S", 30.0)
    monkeypatch.setattr(probes, "_LOAD", type(probes._LOAD)())
    monkeypatch.setattr(probes.os, "cpu_count", lambda: 4)
    monkeypatch.setattr(psutil, "cpu_percent", lambda wait=None: waits.append(wait) or 75.0)
    loads = []
    for clock.wall, clock.own in [(0, 0), (2, 4), (2.01, 4), (100, 4)]:
        loads.append(probes.read_sensors()["cpu_load"])
    assert loads == [0.75, 0.25, 0.25, 0.75]
    assert waits == [0.1, None, 0.1]
