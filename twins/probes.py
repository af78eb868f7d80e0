"""Measures the machine that this process runs on."""

import psutil

CPU_SAMPLE_S = 0.1


def read_sensors() -> dict[str, float]:
    """Return the readings that this machine has, by their names in `SENSORS`."""
    readings = {
        "cpu_load": psutil.cpu_percent(CPU_SAMPLE_S) / 100,
        "memory_load": psutil.virtual_memory().percent / 100,
    }
    if battery := psutil.sensors_battery():
        readings["battery"] = battery.percent / 100
        readings["charging"] = float(bool(battery.power_plugged))
    return readings
