"""The twins of a fleet, stored as arrays, with a view of one device."""

from dataclasses import dataclass

import numpy as np

from twins.base.arrays import Arrays, Floats, Ints
from twins.state import ABILITIES, CAPACITIES, SENSORS, Telemetry

UNKNOWN_GFLOPS = 0.5
UNKNOWN_SPEED_VARIANCE = 0.8**2
UNKNOWN_POWER_W = 3.0


def typical(values: Floats, default: float) -> float:
    """Return the median of the values that are known."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else default


class TwinStore:
    """One row per device. `table` grows as devices appear; NaN marks what is not known yet."""

    STATE = ("columns",)

    def __init__(self, window: int) -> None:
        self.window = window
        columns: list[tuple[str, str, tuple[int, ...], float]] = [
            ("time_s", "f8", (window,), np.nan),
            ("sensors", "f4", (window, len(SENSORS)), np.nan),
            ("pruning_history", "f4", (window,), 0),
            ("pruning_ratio", "f8", (), 0),
            ("samples", "f8", (), np.nan),
            ("log_gflops", "f8", (), np.nan),  # When idle.
            ("speed_variance", "f8", (), UNKNOWN_SPEED_VARIANCE),
            ("log_link_factor", "f8", (), 0),  # The rate achieved over that reported or assumed.
            ("link_variance", "f8", (), np.nan),
            ("link_swing", "f8", (), np.nan),  # Of the logarithm, from one timing to the next.
            ("timed_s", "f8", (), np.nan),  # When the link was last judged.
            ("round_trip_s", "f8", (), np.nan),  # Of an empty message.
            ("overhead_s", "f8", (), 0),  # The fixed delay of an exchange.
            ("overhead_variance", "f8", (), 0),
            ("overhead_swing_s", "f8", (), 0),  # 0 until a training message has been timed.
            ("power_w", "f8", (), np.nan),
            ("miss_rate", "f8", (), 0),
            ("finished_rounds", "i8", (), 0),
            ("abilities", "?", (len(ABILITIES),), True),
            *((name, "f8", (), np.nan) for name in CAPACITIES),
        ]
        self._blank = np.array(tuple(c[3] for c in columns), dtype=[c[:3] for c in columns])
        self.table = np.full(0, self._blank)

    @property
    def columns(self) -> Arrays:
        return {name: self.table[name] for name in self._blank.dtype.names or ()}

    @columns.setter
    def columns(self, saved: Arrays) -> None:
        self.table = np.full(len(saved["time_s"]), self._blank)
        for name, values in saved.items():
            self.table[name] = values

    def __getitem__(self, device: int) -> "DigitalTwin":
        return DigitalTwin(self, device)

    @property
    def untimed(self) -> bool:
        """No device has finished a round yet."""
        return not self.table["finished_rounds"].any()

    def make_room(self, devices: Ints) -> None:
        needed = int(devices.max(initial=-1)) + 1
        if needed > len(self.table):
            extra = max(needed - len(self.table), len(self.table) // 4)
            self.table = np.concatenate([self.table, np.full(extra, self._blank)])

    def observe(self, telemetry: Telemetry) -> None:
        """Add readings to the histories, which keep the newest `window` distinct times."""
        devices = telemetry.devices
        self.make_room(devices)
        rows = self.table[devices]
        same_time = rows["time_s"][:, :, None] == telemetry.time_s[:, None, :]
        repeated = same_time.any(-1)
        time_s = np.hstack([telemetry.time_s, rows["time_s"]])
        age_order = np.hstack([telemetry.time_s, np.where(repeated, np.nan, rows["time_s"])])
        newest = np.argsort(np.nan_to_num(age_order, nan=-np.inf), axis=1, kind="stable")
        keep = np.arange(len(devices))[:, None], newest[:, -self.window :]
        empty = np.isnan(age_order[keep])
        recorded = (same_time * rows["pruning_history"][:, :, None]).sum(1)
        in_force = np.where(same_time.any(1), recorded, rows["pruning_ratio"][:, None])
        rows["time_s"] = np.where(empty, np.nan, time_s[keep])
        sensors = np.concatenate([telemetry.sensors, rows["sensors"]], axis=1)[keep]
        rows["sensors"] = np.where(empty[..., None], np.nan, sensors)
        rows["pruning_history"] = np.hstack([in_force, rows["pruning_history"]])[keep]
        rows["samples"] = np.where(np.isnan(telemetry.samples), rows["samples"], telemetry.samples)
        if telemetry.abilities is not None:
            rows["abilities"] = telemetry.abilities
        if telemetry.capacities is not None:
            for name, said in zip(CAPACITIES, telemetry.capacities.T, strict=True):
                rows[name] = np.where(np.isnan(said), rows[name], said)
        if telemetry.round_trip_s is not None:
            # A node that has just started gets a fresh chance. An empty message's round trip is
            # only a hint of its overhead; the next training message says what that is.
            started = ~np.isnan(telemetry.round_trip_s)
            rows["overhead_s"][started] = telemetry.round_trip_s[started]
            rows["round_trip_s"][started] = telemetry.round_trip_s[started]
            rows["overhead_swing_s"][started] = rows["miss_rate"][started] = 0
        self.table[devices] = rows

    def estimate(self, column: str, devices: Ints, default: float) -> Floats:
        """Return a column, where a device not yet measured is taken to be like those that are."""
        values = self.table[column][devices]
        if not np.isnan(values).any():
            return values
        return np.where(np.isnan(values), typical(self.table[column], default), values)

    def log_gflops(self, devices: Ints) -> Floats:
        return self.estimate("log_gflops", devices, np.log(UNKNOWN_GFLOPS))

    def power_w(self, devices: Ints) -> Floats:
        return self.estimate("power_w", devices, UNKNOWN_POWER_W)


@dataclass(frozen=True)
class DigitalTwin:
    """What the server believes about one device."""

    store: TwinStore
    device: int

    @property
    def history(self) -> dict[str, Floats]:
        """The last states by feature, oldest first."""
        row = self.store.table[self.device]
        return {
            "time_s": row["time_s"],
            **dict(zip(SENSORS, row["sensors"].T, strict=True)),
            "pruning_ratio": row["pruning_history"],
        }

    @property
    def abilities(self) -> dict[str, bool]:
        declared = self.store.table["abilities"][self.device].tolist()
        return dict(zip(ABILITIES, declared, strict=True))

    @property
    def capacities(self) -> dict[str, float]:
        """Memory size and battery capacity; NaN where the device has not said."""
        return {name: float(self.store.table[name][self.device]) for name in CAPACITIES}

    @property
    def idle_gflops(self) -> float:
        return float(np.exp(self.store.log_gflops(np.array([self.device]))[0]))

    @property
    def power_w(self) -> float:
        return float(self.store.power_w(np.array([self.device]))[0])

    @property
    def link_factor(self) -> float:
        """The rate that transfers achieve over the rate that the device reports."""
        return float(np.exp(self.store.table["log_link_factor"][self.device]))

    def age_s(self, now_s: float) -> float:
        """How old the newest reading is; NaN if there is none."""
        return now_s - float(self.store.table["time_s"][self.device, -1])
