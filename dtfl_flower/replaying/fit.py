"""Fits a fleet to a real run's records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dtfl_flower.config.schema import make_config
from dtfl_flower.records.folder import Run
from dtfl_flower.records.tables import as_text
from dtfl_flower.replaying.delays import Basis, Delay, clock_offset_s, delays_of
from dtfl_flower.replaying.observations import exchanges_of, require_real
from dtfl_flower.replaying.phases import (
    FASTEST_MBPS,
    censored,
    downloads_in,
    phases_of,
    slowness_at_first,
    usual_of,
    warmed,
)
from dtfl_flower.replaying.placement import placement_of
from dtfl_flower.replaying.server_time import ServerTime, server_time
from dtfl_flower.replaying.timeline import rows_of, with_first_delays
from simulation.fleets.trace_file import RANGES
from simulation.fleets.trace_logs import some_of
from twins.base.errors import InputError

DIGITS = 10
"""In the fleet file. Its rows may be a fraction of a millisecond apart."""
BY_BASIS = {
    Basis.OTHERS: "The delay of {} is that of the other nodes, for want of quick rehearsals.",
    Basis.QUICKEST: "No rehearsal was answered, so the delay of {} is that of the run's quickest "
    "exchange. Predictions for messages of another size are rough.",
    Basis.COLD: "Every message to {} took seconds, as on a stock SuperNode, which hides "
    "the transfers. Predictions for messages of another size are rough.",
}
UNPLACED = (
    "The records do not give each node a partition of its own, so the nodes take the partitions "
    "in the order of their names."
)


@dataclass(frozen=True)
class FittedFleet:
    table: pd.DataFrame
    """The rows of a fleet file. Device i holds partition i."""
    server: ServerTime
    examples: dict[str, float]
    """How many each device trained on; NaN if it never said."""
    notes: list[str]
    """What the records could not determine."""

    def as_file(self) -> pd.DataFrame:
        return self.table.assign(device=self.table.device.map(as_text))


@dataclass
class _Node:
    name: str
    exchanges: pd.DataFrame
    delay: Delay
    loading_s: float = 0.0

    def __post_init__(self) -> None:
        own = self.exchanges
        self.offset_s = clock_offset_s(own, self.delay.most_s)
        work = own[(own.kind == "train") & (own.bytes_down > 0)]
        trained = work[(work.outcome == "answered") & (work.bytes_up > 0)]
        self.phases = phases_of(trained, self.delay.most_s, self.offset_s)
        # A node's first work of any kind waits for it to load.
        loaded_s = own.sent_s[own.bytes_down > 0].min()
        scored = downloads_in(own, self.delay.most_s)
        self.scored = scored[scored.sent_s > loaded_s]
        # Flower reports a node that has gone with an error, and only after a minute.
        self.unanswered = work[work.outcome != "answered"]
        self.answered_at_first = len(trained) > 0 and trained.index[0] == work.index[0]
        self.only_failed = len(work) > 0 and bool((work.outcome == "error").all())

    @property
    def is_mostly_delay(self) -> bool:
        """Where nodes are cold, that has been said already."""
        small = self.phases.down_s + self.phases.up_s < self.phases.latency_s / 2
        return bool(small.mean() > 0.5) and self.delay.basis != Basis.COLD


def fit_fleet(run: Run) -> FittedFleet:
    require_real(run)
    config, exchanges = make_config(run.config), exchanges_of(run)
    shares = exchanges.bandwidth_share.where(exchanges.bandwidth_share > 0)
    exchanges["bandwidth_share"] = shares.fillna(1.0) if config.uplink == "shared" else 1.0
    heard = list({*run.telemetry.device, *run.clients.device})
    placement = placement_of(run, heard, config.nodes_hold_data)
    delays, by_device = delays_of(exchanges, heard), dict(list(exchanges.groupby("device")))
    nodes = [
        _Node(name, by_device.get(name, exchanges[:0]), delays[name])
        for name in placement.devices
        if name in delays
    ]
    if not any(len(node.phases) for node in nodes):
        raise InputError(f"{run.folder}: no device finished a round, so no link was measured")

    first = run.clients[run.clients["round"] == run.clients["round"].min()]
    invited = set(first.device)
    _set_loading_apart([node for node in nodes if node.name in invited])
    server = server_time(run, exchanges)

    typical = usual_of(pd.concat([node.phases for node in nodes if len(node.phases)]))
    typical = typical.fillna({"gflops": config.hardware.gflops})
    span_s = first.started_s.min(), max(run.rounds.clock_s.max(), exchanges.sent_s.max())
    readings, tables, slow = dict(list(run.telemetry.groupby("device"))), [], []
    examples = dict.fromkeys(placement.devices, np.nan)
    for node in nodes:
        usual = usual_of(node.phases).fillna(typical)
        slowed, own = censored(node.unanswered, usual), readings.get(node.name, run.telemetry[:0])
        rows = rows_of(node.exchanges, node.phases, slowed, node.scored, own, usual, span_s)
        rows = with_first_delays(rows, node.exchanges, server.start_s, node.loading_s)
        # No round waits for a node that fails at once, as none does for one that is offline.
        is_useless = node.only_failed and not len(slowed)
        tables.append(rows.assign(device=node.name, online=rows.online * (not is_useless)))
        slow += [node.name] * len(slowed)
        examples[node.name] = _examples(node.phases, config.batch_size, config.local_epochs)
    if absent := [name for name in placement.devices if name not in delays]:
        rates = typical[["latency_s", "downlink_mbps", "link_mbps", "gflops"]].to_dict()
        tables.append(pd.DataFrame({"device": absent, "time_s": 0.0, "online": 0, **rates}))
    notes = [*_notes(nodes, slow), *[UNPLACED] * (not placement.is_known)]
    return FittedFleet(_joined(tables, placement.devices), server, examples, notes)


def _joined(tables: list[pd.DataFrame], devices: list[str]) -> pd.DataFrame:
    """Put the devices in order, and keep nodes' absurd claims from making the file unreadable."""
    table = pd.concat(tables).dropna(axis=1, how="all").set_index("device").loc[devices]
    for name in table.columns.intersection(list(RANGES)):
        table[name] = table[name].clip(*RANGES[name])
    return table.reset_index()


def _set_loading_apart(invited: list[_Node]) -> None:
    """In round 1, nodes load torch and their data, which hides in the download and the computing.
    It must not pass for a slow link or processor."""
    loading = [
        node
        for node in invited
        if node.answered_at_first and len(node.phases) > 1 and node.delay.basis != Basis.COLD
    ]
    slowness_s = np.array([slowness_at_first(node.phases) for node in loading])
    for node, (download_s, computing_s) in zip(loading, slowness_s, strict=True):
        # All load the same, so a download that was slower than most was slowed by its link.
        download_s = min(download_s, float(np.median(slowness_s[:, 0])))
        node.phases = warmed(node.phases, download_s, computing_s)
        node.loading_s = download_s + computing_s


def _examples(phases: pd.DataFrame, batch_size: int, epochs: int) -> float:
    """0.1.0 recorded only the steps, which give the count to within a batch."""
    said = phases.examples.max()
    return float(said if said > 0 else phases.local_steps.median() * batch_size / epochs)


def _notes(nodes: list[_Node], slow: list[str]) -> Iterator[str]:
    def about(chosen: Iterable[_Node], text: str) -> Iterator[str]:
        if names := [node.name for node in chosen]:
            yield text.format(some_of(names, 5))

    timed = [node for node in nodes if len(node.phases)]
    for basis, text in BY_BASIS.items():
        yield from about((node for node in timed if node.delay.basis == basis), text)
    yield from about(
        (node for node in timed if np.isnan(node.offset_s)),
        "No steady clock tells the way down from the way up for {}, so both have one rate.",
    )
    yield from about(
        (n for n in timed if n.is_mostly_delay),
        "The transfers of {} were small beside the delay, so their rates are rough; "
        f"{FASTEST_MBPS:,.0f} Mbit/s stands for too quick to measure.",
    )
    yield from about(
        (node for node in nodes if not len(node.phases)),
        "No update came from {}, so the fit starts from the rates and speed of the others.",
    )
    if slow:
        yield (
            f"Work for {some_of(list(dict.fromkeys(slow)), 5)} was never answered ({len(slow):,} "
            "in all), which only bounds the rates of that time from above."
        )
    yield from about(
        (node for node in timed if not (node.phases.gflop / node.phases.compute_s).notna().any()),
        "The computing of {} was not timed, so it counts as transfer, at an assumed speed.",
    )
