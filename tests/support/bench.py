"""A strategy on a fleet whose devices take known times."""

import numpy as np
from flwr.app import ArrayRecord

import dtfl_flower as dtfl
from dtfl_flower.config.schema import make_config
from dtfl_flower.running.engines import batched_grid
from dtfl_flower.running.factories import build_strategy
from strategies.planning.plan import Finished, RoundPlan, RoundState
from strategies.protocol.contract import Report

MLP_MEGABITS = 4810 * 32e-6


def timed_fleet(folder, transfer_s, leaves_s=None):
    """Return the keys of a fleet where device d moves the model one way in `transfer_s[d]`,
    computes in no time to speak of, and goes offline at `leaves_s[d]` if that is given."""
    rows = ["device,time_s,link_mbps,gflops,online"]
    for device, seconds in enumerate(transfer_s):
        leaves = (leaves_s or {}).get(device, 1e6)
        times = {0: 1, leaves: 0, 2e6: 0}
        rows += [f"d{device:02},{t},{MLP_MEGABITS / seconds},1e4,{on}" for t, on in times.items()]
    path = folder / "fleet.csv"
    path.write_text("\n".join(rows))
    return {"fleet": str(path), "uplink": "independent", "samples-per-client": 20}


def recorded(folder, values):
    return dtfl.run({"out-dir": str(folder), **values}, quiet=True, report=False)


class Bench:
    def __init__(self, values):
        self.experiment = dtfl.Experiment(make_config(values))
        self.grid, self.strategy = batched_grid(self.experiment), build_strategy(self.experiment)
        self.start = ArrayRecord(self.experiment.model.state_dict())
        self.pushes = []
        push = self.grid.push

        def noting_push(messages):
            self.pushes.append((self.grid.now_s(), list(messages)))
            push(messages)

        self.grid.push = noting_push

    @property
    def sent(self):
        return [message for _, messages in self.pushes for message in messages]

    def run(self, rounds):
        events = []
        self.strategy.start(self.grid, self.start, rounds, on_round=events.append)
        return events


def flat(record):
    return np.concatenate([array.numpy().ravel() for array in record.values()])


def ended_round(invited, replies, waited_s=10.0):
    """`replies` gives each finisher's (seconds, examples, loss)."""
    state = RoundState(RoundPlan(np.array(invited), waited_s), 0.0, waited_s=waited_s)
    for device, (seconds, examples, loss) in replies.items():
        state.arrivals_s[device] = seconds
        state.finished[device] = Finished(seconds, examples, Report(1, loss, loss**2))
    return state
