"""How a fleet file names its columns, and which units it uses."""

from typing import Literal

from twins.settings import Settings

ShareUnit = Literal["fraction", "percent"]


class TraceSettings(Settings):
    device_column: str = "device"
    """The title of a fleet file's column of device names."""
    time_column: str = "time_s"
    """Its column of times or dates."""
    time_unit: Literal["s", "ms", "us", "ns", "min", "h", "days"] = "s"
    """The unit of times that are numbers."""
    link_column: str = "link_mbps"
    """Its column of link rates."""
    link_unit: Literal["Mbit/s", "bit/s", "kbit/s", "Gbit/s", "B/s", "kB/s", "MB/s"] = "Mbit/s"
    """The unit of link rates; `B` is bytes and `k` is 1,000."""
    snr_column: str = "snr_db"
    """Its column of signal-to-noise ratios, in dB."""
    distance_column: str = "distance_m"
    """Its column of distances to the base station."""
    distance_unit: Literal["m", "km"] = "m"
    """The unit of distances."""
    cpu_load_column: str = "cpu_load"
    """Its column of processor loads."""
    cpu_load_unit: ShareUnit = "fraction"
    """The unit of processor loads."""
    memory_load_column: str = "memory_load"
    """Its column of memory in use."""
    memory_load_unit: ShareUnit = "fraction"
    """The unit of memory in use."""
    battery_column: str = "battery"
    """Its column of battery levels."""
    battery_unit: ShareUnit = "fraction"
    """The unit of battery levels."""
    charging_column: str = "charging"
    """Its column that says whether a device is charging."""
    online_column: str = "online"
    """Its column that says whether a device is online."""
    gflops_column: str = "gflops"
    """Its column of idle training speeds, in GFLOP/s."""
    decimal_mark: Literal["auto", "point", "comma"] = "auto"
    """Settles a fleet file whose numbers all look like `1,234`."""
