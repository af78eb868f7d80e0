"""A selector of your own: dtfl run --set strategy=examples.own_selector:Quickest"""

from dtfl_flower import Experiment, FleetView, Planner, RoundPlan, RoundState, stream


class Quickest(Planner):
    """Tries each device once, then invites those that were quickest last time."""

    STATE = ("took_s",)  # What a checkpoint saves.

    def __init__(self, experiment: Experiment) -> None:
        self.config = experiment.config
        self.took_s: dict[int, float] = {}

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        devices = stream(self.config.seed, "selection", server_round).permutation(fleet.available())
        order = sorted(range(len(devices)), key=lambda row: self.took_s.get(devices[row], 0.0))
        return RoundPlan(devices[order[: self.config.cohort_size]], self.config.wait_s)

    def learn(self, server_round: int, state: RoundState) -> None:
        for device in state.plan.devices.tolist():
            self.took_s[device] = state.arrivals_s.get(device, state.waited_s)
