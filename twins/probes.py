"""Measures the machine that this process runs on. A sensor that it lacks is left out."""

from pathlib import Path

import psutil

CPU_SAMPLE_S = 0.1
WIRELESS = Path("/proc/net/wireless")


def read_sensors() -> dict[str, float]:
    readings = {
        "cpu_load": psutil.cpu_percent(CPU_SAMPLE_S) / 100,
        "memory_load": psutil.virtual_memory().percent / 100,
    }
    if battery := psutil.sensors_battery():
        readings["battery"] = min(battery.percent / 100, 1.0)
        readings["charging"] = float(bool(battery.power_plugged))
    # psutil has no temperatures on macOS and Windows.
    chips = psutil.sensors_temperatures() if hasattr(psutil, "sensors_temperatures") else {}
    if degrees := [probe.current for chip in chips.values() for probe in chip]:
        readings["temperature_c"] = max(degrees)
    return readings | (wireless_readings(WIRELESS.read_text()) if WIRELESS.exists() else {})


def wireless_readings(table: str) -> dict[str, float]:
    """Read the first interface of Linux's wireless table. Many drivers report no noise."""
    for line in table.splitlines()[2:]:
        signal_dbm, noise_dbm = map(float, line.split()[3:5])
        if -200 < signal_dbm < 0:
            snr = {"snr_db": signal_dbm - noise_dbm} if -200 < noise_dbm < 0 else {}
            return {"signal_dbm": signal_dbm, **snr}
    return {}
