"""Stopping in time, for strategies that do not forecast their devices' work themselves."""

from typing import Any

import numpy as np

from strategies.channels.channel import FleetView
from strategies.channels.orders import Orders
from strategies.planning.estimator import Estimator, columns_of
from strategies.planning.plan import RoundState
from strategies.rounds.part import Horizon, Part
from twins.base.arrays import Arrays
from twins.forecast import Forecast, outlook_of
from twins.work import Work


class Stopping(Part):
    """Keeps twins of its own, to tell each device how long its transfers will take."""

    STATE = ("estimator", "pending")

    def __init__(self, estimator: Estimator, wait_s: float) -> None:
        """`wait_s` is the time that devices get from a strategy that makes no plan beforehand."""
        self.estimator, self._wait_s = estimator, wait_s
        self.pending: dict[int, dict[str, Any]] = {}
        """For each device at work, the fields of its `Work`."""

    def before(self, server_round: int, model: Arrays, fleet: FleetView, horizon: Horizon) -> None:
        self._fleet = fleet

    def planned(self, server_round: int, model: Arrays, state: RoundState) -> Arrays:
        self._budget_s = state.plan.deadline_s if len(state.plan.devices) else self._wait_s
        return model

    def ordering(self, orders: Orders) -> Orders:
        if "lead_s" in orders.told or not len(orders.devices):
            return orders
        # A resumed run orders the work in flight again, and that must be told the same.
        devices = orders.devices.tolist()
        if not self.pending.keys() >= set(devices):
            work = self._forecast(orders).as_told
            rows = zip(*(column[:, 0].tolist() for column in vars(work).values()), strict=True)
            for device, row in zip(devices, rows, strict=True):
                self.pending[device] = dict(zip(vars(work), row, strict=True))
        work = self._work_of(devices)
        return orders.telling(
            time_budget_s=work.budget_s[:, 0],
            lead_s=work.told_lead_s[:, 0],
            upload_s=work.told_upload_s[:, 0],
        )

    def after(self, server_round: int, state: RoundState) -> None:
        if not (ended := [d for d in state.plan.devices.tolist() if d in self.pending]):
            return
        work, now_s = self._work_of(ended), self._fleet.now_s()
        sent_s = np.array([[state.sent_s.get(device, state.started_s)] for device in ended])
        outlook = outlook_of(self.estimator.twins, np.array(ended), now_s)
        # A round that closed early shows only that the rest took longer than it did.
        waited_s = np.minimum(work.budget_s, now_s - sent_s)
        self.estimator.calibrate(Forecast.of(outlook, work, self.estimator.uplink, waited_s), state)
        for device in ended:
            del self.pending[device]

    def _work_of(self, devices: list[int]) -> Work:
        columns = columns_of([self.pending[device] for device in devices])
        return Work(**{name: column[:, None] for name, column in columns.items()})

    def _forecast(self, orders: Orders) -> Forecast:
        estimator, devices = self.estimator, orders.devices
        estimator.refresh(self._fleet, devices)
        costs = columns_of([vars(m.cost or estimator.policy.cost(1.0)) for m in orders.models])
        return estimator.priced(
            outlook_of(estimator.twins, devices, self._fleet.now_s()),
            {name: column[:, None] for name, column in costs.items()},
            np.c_[orders.column("local_steps", -1)],
            np.c_[orders.column("bandwidth_share", 1 / len(devices))],
            self._budget_s,
            stop_in_time=True,
        )
