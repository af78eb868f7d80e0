"""Settings of a simulated fleet's network, and of how a fleet file names its columns."""

from typing import Literal

from pydantic import Field

from twins.settings import Settings

ShareUnit = Literal["fraction", "percent"]
RateUnit = Literal["Mbit/s", "bit/s", "kbit/s", "Gbit/s", "B/s", "kB/s", "MB/s"]
LONGEST_LATENCY_S = 3600.0


class NetworkSettings(Settings):
    latency_s: float = Field(1.0, ge=0, le=LONGEST_LATENCY_S)
    """In simulation, the fixed delay of every exchange with a device. It is 0 by default on the
    `ideal` and `square` fleets. A fleet file's `latency_s` column wins."""
    server_mbps: float = Field(0.0, ge=0)
    """In simulation, the server's own link, which is divided at dispatch among the transfers in
    each direction; 0 is unlimited."""
    server_s: float = Field(0.0, ge=0, le=LONGEST_LATENCY_S)
    """In simulation, the server's own time in each round, for planning, aggregating and
    evaluating."""
    start_s: float = Field(0.0, ge=0)
    """In simulation, the time that passes before round 1, as while real nodes connect and load."""
    busy_stragglers: bool = False
    """A simulated device that misses its round is not invited again until its work would have
    ended, as a real node is not. By default it is free at once."""
    link_sensor: bool = False
    """Simulated devices report their link's rate and their other readings unprompted, as the papers
    assume. It is `true` by default under `twin-paper` and the hierarchy."""


class TraceSettings(Settings):
    device_column: str = "device"
    """The title of a fleet file's column of device names."""
    time_column: str = "time_s"
    """Its column of times or dates."""
    time_unit: Literal["s", "ms", "us", "ns", "min", "h", "days"] = "s"
    """The unit of times that are numbers."""
    link_column: str = "link_mbps"
    """Its column of link rates."""
    link_unit: RateUnit = "Mbit/s"
    """The unit of link rates; `B` is bytes and `k` is 1,000."""
    downlink_column: str = "downlink_mbps"
    """Its column of download rates, where they differ from those of uploads."""
    downlink_unit: RateUnit = "Mbit/s"
    """The unit of download rates."""
    latency_column: str = "latency_s"
    """Its column of the fixed delays of exchanges."""
    latency_unit: Literal["s", "ms"] = "s"
    """The unit of those delays."""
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
