"""A real run's exchanges with its nodes, from whatever its version recorded."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from dtfl_flower.records.folder import Run
from dtfl_flower.records.rows import ExchangeRow
from strategies.channels.orders import EXPIRY_GRACE_S
from twins.base.errors import InputError
from twins.state import SENSORS
from twins.work import free_share

TEXT = ("device", "kind", "outcome")
NEEDED = {
    "rounds": ("round", "clock_s", "deadline_s"),
    "clients": ("round", "device", "outcome", "started_s", "duration_s", "bytes_up", "bytes_down"),
    "telemetry": ("device", "time_s", *SENSORS, "measured_mbps", "measured_gflops"),
}
PLACES = ("partition_id", "num_partitions")
SAME_MOMENT_S = 0.5


def require_real(run: Run) -> None:
    """Refuse a folder that no fleet can be fitted to."""
    if not (run.folder / "config.toml").is_file():
        raise InputError(f"{run.folder} is not a run's folder: it has no config.toml")
    if run.config.get("fleet") != "real":
        raise InputError(
            f"{run.folder} did not run on real nodes, so there is no fleet to fit. To change a "
            f"simulated run, use dtfl run {run.folder / 'config.toml'} --set KEY=VALUE"
        )
    for name, columns in NEEDED.items():
        _require_columns(run, name, columns)
    _require_columns(run, "telemetry", run.telemetry.columns.intersection(list(PLACES)))
    for name, column in (("rounds", "clock_s"), ("clients", "started_s")):
        if (blank := getattr(run, name)[column].isna()).any():
            raise InputError(
                f"{run.folder / name}.csv, row {blank.argmax() + 2}: {column} is empty"
            )
    if not len(run.rounds) or run.clients.duration_s.isna().all():
        raise InputError(f"{run.folder}: no device finished a round, so no link was measured")


def _require_columns(run: Run, name: str, columns: Iterable[str]) -> None:
    table, path = getattr(run, name), run.folder / f"{name}.csv"
    for column in columns:
        if column not in table:
            raise InputError(f"{path}: the column {column} is missing")
        if column not in TEXT:
            numbers = pd.to_numeric(table[column], errors="coerce").astype(float)
            if (bad := table[column].notna() & ~np.isfinite(numbers)).any():
                row = int(bad.argmax())
                raise InputError(
                    f"{path}, row {row + 2}, column {column}: "
                    f"{str(table[column][row])!r:.40} is not a number"
                )
            table[column] = table[column] if table[column].dtype.kind in "if" else numbers


def exchanges_of(run: Run) -> pd.DataFrame:
    """Return the columns of exchanges.csv, in the order of sending, and two more: `took_s`, and
    `outside_s`, which is that less the computing."""
    parts, timed_from_s = [], np.inf
    if (run.folder / "exchanges.csv").exists():
        _require_columns(run, "exchanges", ExchangeRow._fields)
        if len(run.exchanges):
            parts, timed_from_s = [run.exchanges], run.exchanges.sent_s.min()
    # A run of 0.1.0 has no such table, or has it only from where it was resumed.
    if len(earlier := run.clients[run.clients.started_s < timed_from_s - SAME_MOMENT_S]):
        parts.append(_from_invitations(run, earlier))
    table = pd.concat([part.reindex(columns=ExchangeRow._fields) for part in parts])
    table = table.astype({name: float for name in ExchangeRow._fields if name not in TEXT})
    table["took_s"] = table.ended_s - table.sent_s
    # A node's word on its computing counts only if that fits into the time that it had.
    table["compute_s"] = table.compute_s.where(table.compute_s.between(1e-9, table.took_s))
    table["outside_s"] = table.took_s - table.compute_s.fillna(0)
    if run.config.get("fine-tune-steps"):  # Its time would pass for that of a slow download.
        table = table[(table.kind != "evaluate") | (table.sent_s < run.rounds.clock_s.max())]
    return table[table.took_s > 0].sort_values("sent_s", kind="stable", ignore_index=True)


def _from_invitations(run: Run, clients: pd.DataFrame) -> pd.DataFrame:
    """Invitations have durations, and the readings that came with their replies have rates."""
    arrived = clients.duration_s.notna()
    deadline_s = clients["round"].map(run.rounds.groupby("round").deadline_s.last())
    closed_s = clients["round"].map(run.rounds.groupby("round").clock_s.last())
    waited_s = clients.duration_s.fillna(deadline_s.clip(upper=closed_s - clients.started_s))
    table = clients.assign(
        kind="train",
        outcome=np.select([arrived, clients.outcome == "error"], ["answered", "error"], "open"),
        sent_s=clients.started_s,
        ended_s=clients.started_s + waited_s,
        bytes_up=clients.bytes_up.where(arrived),
        expires_s=clients.started_s + deadline_s + EXPIRY_GRACE_S,
    ).dropna(subset="ended_s")
    if run.config.get("uplink") == "shared":
        equal = 1 / table.groupby("round").device.transform("size")
        table["bandwidth_share"] = table.bandwidth_share.astype(float).fillna(equal)
    # A node that has work says nothing more until it replies, or answers a query after the expiry.
    table = pd.merge_asof(
        table.sort_values("sent_s"),
        run.telemetry.dropna(subset="time_s").astype({"time_s": float}).sort_values("time_s"),
        left_on="sent_s",
        right_on="time_s",
        by="device",
        direction="forward",
        allow_exact_matches=False,
    )
    late, in_time = table.outcome == "open", table.time_s <= table.expires_s
    lost = late & ~in_time & (table.expires_s < run.rounds.clock_s.max())
    table["outcome"] = table.outcome.mask(late & in_time, "answered").mask(lost, "expired")
    table["ended_s"] = table.ended_s.mask(late & in_time, table.time_s).mask(lost, table.expires_s)
    table["bytes_up"] = table.bytes_up.mask(late & in_time, table.bytes_down)
    megabits = (table.bytes_down + table.bytes_up) * 8e-6
    table["compute_s"] = table.duration_s - megabits / table.measured_mbps
    idle_s = table.compute_s * free_share(table.cpu_load.to_numpy(float))
    table["gflop"] = table.measured_gflops * idle_s
    return table
