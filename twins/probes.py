"""Measures the machine that this process runs on. What it does not tell is left out."""

import math
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

CPU_SAMPLE_S = 0.1
CPU_STALE_S = 30.0
WIRELESS = Path("/proc/net/wireless")
POWER_SUPPLIES = Path("/sys/class/power_supply")

Readings = dict[str, float]


class _ProcessorLoad(threading.local):
    """The load since the last reading, less this process's own, so that only the first one waits.

    psutil keeps its own last reading for each thread.
    """

    load, read_s, own_s = 0.0, -math.inf, 0.0

    def read(self) -> float:
        since_s = time.monotonic() - self.read_s
        if since_s > CPU_STALE_S:
            self.load = psutil.cpu_percent(CPU_SAMPLE_S) / 100
        elif since_s < CPU_SAMPLE_S:
            return self.load
        else:
            own = (time.process_time() - self.own_s) / since_s / (os.cpu_count() or 1)
            self.load = max(psutil.cpu_percent() / 100 - own, 0.0)
        self.read_s, self.own_s = time.monotonic(), time.process_time()
        return self.load


_LOAD = _ProcessorLoad()


def read_sensors() -> Readings:
    readings: Readings = {}
    for probe in (_processor, _memory, _battery, _battery_capacity, _temperature, _wireless):
        # A system may lack one of psutil's functions, deny a file, or garble what is in it.
        with suppress(Exception):
            readings |= probe()
    return readings


def _processor() -> Readings:
    return {"cpu_load": _LOAD.read()}


def _memory() -> Readings:
    memory = psutil.virtual_memory()
    return {"memory_load": memory.percent / 100, "memory_mb": memory.total / 2**20}


def _battery() -> Readings:
    if not (battery := psutil.sensors_battery()):
        return {}
    plugged = {} if battery.power_plugged is None else {"charging": float(battery.power_plugged)}
    return {"battery": min(battery.percent / 100, 1.0), **plugged}


def _battery_capacity() -> Readings:
    total_wh = sum(map(_capacity_wh, POWER_SUPPLIES.iterdir()))
    return {"battery_wh": total_wh} if total_wh else {}


def _capacity_wh(supply: Path) -> float:
    """Linux gives a battery's energy, or else its charge and its voltage, all in millionths."""

    def attribute(*names: str) -> str:
        for name in names:
            with suppress(OSError):
                return (supply / name).read_text().strip()
        return "0"

    # The battery of a mouse or a pen has the scope `Device`.
    if attribute("type") != "Battery" or attribute("scope") == "Device":
        return 0.0
    energy_wh = float(attribute("energy_full", "energy_full_design")) / 1e6
    charge_ah = float(attribute("charge_full", "charge_full_design")) / 1e6
    return energy_wh or charge_ah * float(attribute("voltage_min_design", "voltage_now")) / 1e6


def _temperature() -> Readings:
    degrees = [probe.current for chip in psutil.sensors_temperatures().values() for probe in chip]
    known = [each for each in degrees if each is not None and math.isfinite(each)]
    return {"temperature_c": max(known)} if known else {}


def _wireless() -> Readings:
    return wireless_readings(WIRELESS.read_text())


def wireless_readings(table: str) -> Readings:
    """Read the first interface of Linux's wireless table. Many drivers report no noise."""
    for line in table.splitlines()[2:]:
        signal_dbm, noise_dbm = map(float, line.split()[3:5])
        if -200 < signal_dbm < 0:
            snr = {"snr_db": signal_dbm - noise_dbm} if -200 < noise_dbm < 0 else {}
            return {"signal_dbm": signal_dbm, **snr}
    return {}
