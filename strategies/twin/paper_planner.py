"""The planner of `twin-paper`."""

import numpy as np

from strategies.twin.allocation import least_pruning
from strategies.twin.planner import Choice, TwinPlanner
from twins.base.arrays import Bools, Floats
from twins.forecast import Forecast, Outlook

SHARE_CHOICES = 24
TIME_SHARE = 0.8
"""Plans aim at this share of the deadline; aiming at all of it would lose half the updates."""


class PaperPlanner(TwinPlanner):
    """The paper's rule: invite all who are eligible, and prune as little as time allows."""

    def _inclusion(self) -> None:
        """The paper has no scouts."""

    def _places(self, outlook: Outlook) -> int:
        return len(outlook.devices)

    def _lightest(self, outlook: Outlook, deadline_s: float) -> Forecast:
        steps = self.estimator.nominal_steps(outlook.devices)
        return self.estimator.forecast(
            outlook, 0, steps, 1 / self._places(outlook), deadline_s, self.rounds.stop_in_time
        )

    def _choose(
        self,
        server_round: int,
        lightest: Forecast,
        probability: Floats,
        eligible: Bools,
        seats: Choice,
    ) -> tuple[Choice, Bools]:
        rows = np.flatnonzero(eligible)
        steps, explored = lightest.work.steps[rows], np.zeros(len(rows), bool)
        if not len(rows):
            return Choice(rows, rows, rows, np.zeros(0)), explored
        deadline_s, equal_share = float(lightest.deadline_s[0, 0]), 1 / len(eligible)
        grid = np.unique([equal_share, *np.geomspace(equal_share / 4, 1, SHARE_CHOICES)])
        levels = np.arange(len(self.estimator.widths))
        options = self.estimator.forecast(
            lightest.outlook[rows],
            levels.repeat(len(grid)),
            steps,
            np.tile(grid, len(levels)),
            deadline_s,
            self.rounds.stop_in_time,
        )
        likely = self.foresight.probability(options) > self.settings.threshold
        in_time = options.total_s <= TIME_SHARE * options.working_s
        meets = (likely & in_time).reshape(len(rows), len(levels), len(grid))
        needed = np.where(meets.any(2), grid[meets.argmax(2)], np.inf)
        needed[np.isinf(needed[:, 0]), 0] = equal_share  # The plan that made the device eligible.
        chosen, shares = least_pruning(needed, options.work.pruning_ratio[0, :: len(grid)])
        return Choice(rows, chosen, steps[:, 0], shares), explored
