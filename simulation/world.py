"""A fleet at work: who is online, what work costs, and what training has drained."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from simulation.fleets.edges import EdgeProcess
from simulation.fleets.fleet import Fleet
from simulation.fleets.settings import NetworkSettings
from strategies.channels.orders import Orders
from strategies.protocol.client_algorithm import Load
from strategies.submodels.layout import Cost, ModelLayout
from strategies.submodels.masks import Mask
from strategies.submodels.pricing import work_of
from twins.base.arrays import Arrays, Bools, Floats, Ints
from twins.integrator import Execution, Fate, bytes_moved, execute
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.state import BATTERY, StateProcess
from twins.work import Transfers, Work

NO_EDGE = -1


@dataclass(frozen=True)
class Workload:
    """What the clock must know to price an order."""

    layout: ModelLayout
    samples: Ints
    batch_size: int
    local_epochs: int
    max_ghz: float = 1.0

    @cached_property
    def _scored(self) -> ModelLayout:
        """A client algorithm's records go only with training."""
        return replace(self.layout, load=Load()) if any(self.layout.load) else self.layout

    def work(self, orders: Orders, shares: Floats, abilities: Bools) -> Work:
        """Price training, or else evaluation: one forward pass over the data, and no upload."""
        samples, trains = self.samples[orders.devices], orders.trains
        full_batch = np.array(orders.column("full_batch", False)) & abilities[:, 1]
        sizes = np.where(full_batch, samples.clip(1), orders.column("batch_size", self.batch_size))
        layout = self.layout if trains else self._scored

        def costs(masks: Iterable[Mask | None]) -> Arrays:
            kinds = list(zip(masks, sizes.tolist(), (m.codec for m in orders.models), strict=True))
            known = {kind: [*vars(layout.cost(*kind)).values()] for kind in set(kinds)}
            table = np.array([known[kind] for kind in kinds], float)
            return dict(zip(Cost.__annotations__, table.T, strict=True))

        own = costs(model.mask for model in orders.models)
        work = work_of(
            own,
            own if abilities.all() else costs([None] * len(samples)),
            abilities.T,
            samples,
            sizes,
            orders.column("local_epochs", self.local_epochs) if trains else 1,
            np.where(samples > 0, orders.column("local_steps", -1), 0),
            full_batch,
            orders.column("time_budget_s", np.inf),
            share=shares,
            clock_share=np.divide(orders.column("frequency_ghz", self.max_ghz), self.max_ghz),
            broadcast_mbps=orders.column("broadcast_mbps", np.inf),
            told_lead_s=orders.column("lead_s", 0.0),
            told_upload_s=orders.column("upload_s", 0.0),
        )
        if "scores_first" in orders.told:
            scored = samples * np.array(orders.column("scores_first", False))
            work = replace(work, scoring_flops=work.forward_flops_per_sample * scored)
        flops = work.flops_per_sample if trains else work.forward_flops_per_sample
        upload = {name: getattr(work, name) * trains for name in ("upload_bytes", "encoding_flops")}
        return replace(work, flops_per_sample=flops, **upload)


class World:
    STATE = ("drain_j", "drained_at_s", "flat")

    def __init__(
        self, fleet: Fleet, uplink: Uplink, hardware: HardwareSettings, network: NetworkSettings
    ) -> None:
        self.fleet, self.uplink, self.hardware, self.network = fleet, uplink, hardware, network
        self.drain_j = np.zeros(len(fleet.names))
        self.drained_at_s = np.zeros(len(fleet.names))
        self.flat = np.zeros(len(fleet.names), bool)

    def online(self, now_s: float) -> Ints:
        """Return who is online. A device that training has emptied is off until it charges."""
        online = self.fleet.process.online_at(np.arange(len(self.flat)), now_s)
        flat = np.flatnonzero(self.flat)
        if len(flat):
            self.flat[flat] = self._drain_j(flat, now_s) > 0
        return np.flatnonzero(online & ~self.flat)

    def delay_s(self, devices: Ints, now_s: float) -> Floats:
        """Return the fixed delay of an exchange with each device that begins now."""
        if not self._has_own_delays:
            return np.full(len(devices), self.network.latency_s)
        own_s = self.fleet.process.states_at(devices, np.full((len(devices), 1), now_s)).latency_s
        return np.nan_to_num(np.ravel(own_s), nan=self.network.latency_s)

    @cached_property
    def _has_own_delays(self) -> bool:
        """Spares a large synthetic fleet from working out states that nobody needs."""
        first = self.fleet.process.states_at(np.zeros(1, np.int64), np.zeros((1, 1)))
        return bool(np.ndim(first.latency_s))

    def drained(self, devices: Ints, sensors: Floats, now_s: float) -> Floats:
        """Take what training has used from the fleet's own readings [device, time, sensor]."""
        share = self._drain_j(devices, now_s)[:, None] / self.hardware.battery_j
        sensors[..., BATTERY] = np.maximum(sensors[..., BATTERY] - share, 0)
        return sensors

    def execute(
        self, devices: Ints, now_s: float, work: Work, limit_s: Floats, edges: Ints | None = None
    ) -> Execution:
        """`edges` gives the edge that each device talks to, or NO_EDGE."""
        return execute(
            self._process(devices, edges),
            devices,
            now_s,
            work,
            limit_s,
            self.uplink,
            self.hardware,
            self._drain_j(devices, now_s),
            self.delay_s(devices, now_s),
        )

    def bytes_moved(
        self,
        devices: Ints,
        sent_s: float,
        work: Transfers,
        run: Execution,
        until_s: Floats,
        edges: Ints,
    ) -> Floats:
        process = self._process(devices, edges)
        return bytes_moved(process, devices, sent_s, work, run, until_s, self.uplink)

    def _process(self, devices: Ints, edges: Ints | None) -> StateProcess:
        process = self.fleet.process
        if edges is None or not isinstance(process, EdgeProcess) or (edges == NO_EDGE).any():
            return process
        return replace(process, attached=dict(zip(devices.tolist(), edges.tolist(), strict=True)))

    def spend(self, devices: Ints, run: Execution, started_s: Floats, now_s: float) -> Floats:
        """Take from the batteries what work has used by now, and return that energy."""
        energy_j = run.energy_j(now_s - started_s, self.hardware)
        charged_s = self.fleet.process.last_charged_s(devices, now_s)
        recharged_j = run.energy_j(np.maximum(charged_s - started_s, 0), self.hardware)
        self.drain_j[devices] = self._drain_j(devices, now_s) + energy_j - recharged_j
        self.drained_at_s[devices] = now_s
        self.flat[devices] |= (run.fate == Fate.BATTERY) & (started_s + run.ended_s <= now_s)
        return energy_j

    def _drain_j(self, devices: Ints, now_s: float) -> Floats:
        charged = self.fleet.process.last_charged_s(devices, now_s) > self.drained_at_s[devices]
        return np.where(charged, 0.0, self.drain_j[devices])
