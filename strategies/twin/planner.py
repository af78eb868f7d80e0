"""The twin planner: who is invited, with what width, steps and share, and by when."""

import math
from dataclasses import dataclass, replace

import numpy as np

from predictor.evidence import Evidence
from strategies.channels.channel import FleetView
from strategies.planning.estimator import times_to_stop_by
from strategies.planning.foresight import Foresight
from strategies.planning.patience import SLACK, grace_s, patience_s
from strategies.planning.plan import Candidates, Planner, RoundPlan, RoundState
from strategies.planning.sampling import weighted_sample
from strategies.rounds.growth import Growth
from strategies.settings import DEFAULT_DEADLINE_S, RoundSettings, TwinSettings
from strategies.twin.allocation import LEFT_OUT, solve_knapsack
from strategies.twin.inclusion import Inclusion
from strategies.twin.neglect import Neglect
from strategies.twin.pace import Pace, haste_in
from strategies.twin.ranking import Ranking
from strategies.twin.scouting import Scouting
from twins.base.arrays import Bools, Floats, Ints
from twins.base.streams import stream
from twins.forecast import Forecast, Outlook, outlook_of
from twins.work import reserve_s

UNITS_PER_EQUAL_SHARE = 8
SHARE_UNITS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 40])
STEP_FILLS = np.array([0.45, 0.7, 1.0, 1.6])
"""Step counts to try, as multiples of the steps that would just fill the deadline."""
SCREENING_SHARES = 1.5
LIGHT_WORK_SLACK = 2.0
LEAD_SLACK = 0.25
OUTLIER_FACTOR = 1.4
"""A chosen deadline covers twice the lightest work, or a quarter more than the fixed delay, but
not for devices that need this many times the median."""
FIXED_DEADLINE_MARGIN = 2.0
"""A deadline that cannot follow the twins is chosen before they know any device's speed."""
HARDLY_LONGER = 1.15
CAUTION = 4
"""A plan is worth its value times this power of its chance: a lost update also makes the round
wait for its deadline."""
SEAT_SLACK = 1.25
FEWEST_UNSEATED = 4
IDLE_ROUNDS_BEFORE_EXPLORING = 2
LONGEST_CHOSEN_S = 900.0
LARGEST_BACK_OFF = 64.0


@dataclass(frozen=True)
class Choice:
    """One plan for each of some rows of the polled devices."""

    rows: Ints
    levels: Ints
    steps: Ints
    shares: Floats

    def joined(self, other: "Choice") -> "Choice":
        return Choice(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )


class TwinPlanner(Planner):
    """Polls, screens with the lightest plan, ranks the eligible, then allocates."""

    STATE = (
        "foresight",
        "ranking",
        "neglect",
        "inclusion",
        "fixed_deadline_s",
        "back_off",
        "idle_rounds",
    )

    def __init__(
        self, foresight: Foresight, growth: Growth, rounds: RoundSettings, settings: TwinSettings
    ) -> None:
        self.foresight, self.estimator = foresight, foresight.estimator
        self.rounds, self.settings = rounds, settings
        self.ranking = Ranking()
        self.neglect, self.growth = Neglect(), growth
        self.inclusion = self._inclusion()
        self.fixed_deadline_s = rounds.deadline_s
        self.back_off = 1.0
        self.idle_rounds = 0
        self._sent: Forecast | None = None

    def _inclusion(self) -> Inclusion | None:
        if not self.settings.scouts:
            return None
        scouting = Scouting(self.estimator, self.rounds, self.settings.scouts)
        return Inclusion(self.estimator, scouting, self.neglect)

    def own_parts(self) -> list[Inclusion]:
        return [self.inclusion] if self.inclusion else []

    @property
    def _seated(self) -> Ints:
        return self.inclusion.seated if self.inclusion else np.zeros(0, np.int64)

    def _poll(self, server_round: int, fleet: FleetView) -> Outlook:
        """Poll a sample of the fleet, and the seated whether or not they are in it."""
        outlook = self.estimator.poll(server_round, fleet, self.settings.candidates)
        if not len(missing := np.setdiff1d(self._seated, outlook.devices)):
            return outlook
        self.estimator.refresh(fleet, missing)
        others = np.setdiff1d(outlook.devices, self._seated)
        room = max(1, self.settings.candidates - len(self._seated))
        return outlook_of(
            self.estimator.twins, np.union1d(others[:room], self._seated), fleet.now_s()
        )

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        self._sent = None
        outlook = self._poll(server_round, fleet)
        if not len(outlook.devices):
            wait_s = self.fixed_deadline_s or DEFAULT_DEADLINE_S
            return RoundPlan.skip("no device that holds data is online", wait_s)
        # A deadline that is chosen once must suit the whole run.
        hasty_rounds = 0 if self.foresight.needs_fixed_deadline else self.settings.hasty_rounds
        haste = haste_in(server_round, hasty_rounds)
        self._pace = Pace.of(self.settings, haste, self.neglect.level)
        self._offer_widths(outlook)
        seats = self._seats(server_round, outlook)
        deadline_s = self._deadline_s(outlook)
        if len(seats.rows) and not self.fixed_deadline_s:
            job = self._forecast(outlook, seats, np.inf)
            needed_s = job.before_computing_s + job.compute_s + reserve_s(job.step_s, job.upload_s)
            deadline_s = max(deadline_s, SEAT_SLACK * float(needed_s.max()))
        lightest = self._lightest(outlook, deadline_s)
        evidence = self._evidence = Evidence()
        probability = self.foresight.probability(lightest, evidence)[:, 0]
        eligible = probability > self.settings.threshold
        candidates = Candidates(
            outlook.devices, outlook.sensors[:, -1], probability, eligible, evidence
        )

        choice, explored = self._choose(server_round, lightest, probability, eligible, seats)
        if not len(choice.rows):
            reason = (
                f"none of the {len(eligible)} polled devices is likely to finish within "
                f"{deadline_s:.3g} s (best chance {probability.max():.3f}, "
                f"twin.threshold {self.settings.threshold})"
            )
            if eligible.any():
                reason = f"the band leaves no device likely to finish within {deadline_s:.3g} s"
            return RoundPlan.skip(reason, deadline_s, candidates)

        self._sent = self._forecast(outlook, choice, deadline_s)
        probability[choice.rows] = self.foresight.probability(self._sent, evidence)[:, 0]
        seated = np.isin(choice.rows, seats.rows)
        explored |= seated & (probability[choice.rows] <= self.settings.threshold)
        return RoundPlan(
            outlook.devices[choice.rows],
            deadline_s,
            self.estimator.widths[choice.levels],
            choice.steps,
            choice.shares if self.estimator.uplink.shared else None,
            self.rounds.stop_in_time,
            grace_s=0 if self.rounds.deadline_s else grace_s(deadline_s, self.estimator.twins),
            told=times_to_stop_by(self._sent),
            probability=probability[choice.rows],
            explored=explored,
            candidates=candidates,
            patience_s=seated * patience_s(self._sent) * (not self.fixed_deadline_s),
        )

    def learn(self, server_round: int, state: RoundState) -> None:
        self.idle_rounds = self.idle_rounds + 1 if self._sent is None else 0
        if self._sent is not None:
            self.foresight.learn(server_round, self._sent, state)
            self.ranking.learn(server_round, state)
        if state.plan.candidates is not None:
            factor = 0.7 if state.finished or state.errors or state.rejected else 2.0
            self.back_off = float(np.clip(self.back_off * factor, 1, LARGEST_BACK_OFF))

    @property
    def _most_invited(self) -> int:
        return round(self.rounds.cohort_size * self.settings.fair_cohort)

    def _seats(self, server_round: int, outlook: Outlook) -> Choice:
        """The seated train all that is awake, for as many steps as anybody. They are the slowest,
        so they share half of the band. With too many, they take turns."""
        rows = np.flatnonzero(np.isin(outlook.devices, self._seated))
        rows = np.sort(
            np.roll(rows, server_round)[: max(self._most_invited // 2, server_round % 2)]
        )
        steps = self.estimator.nominal_steps(outlook.devices[rows])[:, 0]
        if self.settings.steps:
            steps = np.full(len(rows), self._average_steps(outlook, self._pace.max_work))
        share = max(0.5 / max(1, len(rows)), 1 / (self._places(outlook) + len(rows)))
        widest = np.full(len(rows), len(self.estimator.widths) - 1)
        seats = Choice(rows, widest, steps, np.full(len(rows), share))
        return self._in_time(outlook, seats) if len(rows) and self.fixed_deadline_s else seats

    def _in_time(self, outlook: Outlook, choice: Choice) -> Choice:
        """Narrow each plan to what trains the most within the deadline given, or else drop it."""
        levels = np.arange(len(self.estimator.widths))
        options = self.estimator.forecast(
            outlook[choice.rows],
            levels,
            choice.steps[:, None],
            choice.shares[:, None],
            self.fixed_deadline_s,
            self.rounds.stop_in_time,
        )
        probability, steps_taken = self.foresight.outcome(options)
        likely = probability > self.settings.threshold
        narrowed = replace(choice, levels=(likely * self.estimator.widths * steps_taken).argmax(1))
        return Choice(*(column[likely.any(1)] for column in vars(narrowed).values()))

    def _places(self, outlook: Outlook) -> int:
        return min(round(self.rounds.cohort_size * self._pace.cohort_factor), len(outlook.devices))

    def _average_steps(self, outlook: Outlook, multiple: float = 1.0) -> int:
        steps = self.estimator.nominal_steps(outlook.devices)
        # One device's claim to a vast data set must not set everyone's work.
        return math.ceil(multiple * steps.clip(max=10 * np.median(steps)).mean())

    def _average_job_s(self, outlook: Outlook) -> Floats:
        """Return each device's time for an average job at the greatest width on offer."""
        steps, share = self._average_steps(outlook), 1 / self._places(outlook)
        job = self.estimator.forecast(outlook, -1, steps, share, np.inf)
        return job.download_s + job.compute_s + reserve_s(job.step_s, job.upload_s)

    def _offer_widths(self, outlook: Outlook) -> None:
        """Wake more of the model for as long as that would hardly lengthen a usual device's job."""
        growth, estimator = self.growth, self.estimator
        known = (
            estimator.with_busy(outlook, self.settings.candidates) if growth.width < 1 else outlook
        )

        def round_s(width: float) -> float:
            growth.width = width
            usual_s = float(np.median(known.overhead_s + self._average_job_s(known)))
            # Time that a given deadline leaves over is free.
            return max(usual_s, self.fixed_deadline_s / self.settings.max_work)

        estimator.widths, estimator.policy.takes_turns = estimator.policy.widths, False
        # Widening cannot be undone, so it waits until some link is more than a guess.
        while (width := growth.width) < 1 and (self.fixed_deadline_s or outlook.links_known.any()):
            if round_s(growth.next_width) >= HARDLY_LONGER * round_s(width):
                break
            growth.widen()
        if growth.owes_whole and estimator.policy.settings.mode == "structured":
            estimator.widths = np.ones(1)
            lightest = self._lightest(outlook, self._deadline_s(outlook))
            if not (self.foresight.probability(lightest) > self.settings.threshold).any():
                estimator.widths = estimator.policy.widths
                estimator.policy.takes_turns = not growth.was_whole

    def _deadline_s(self, outlook: Outlook) -> float:
        """Leave time for the quicker devices to train all that is awake on an average share, and
        for enough devices to do the lightest work, unless that means waiting for outliers."""
        if self.fixed_deadline_s:
            return self.fixed_deadline_s
        places, job_s = self._places(outlook), self._average_job_s(outlook)
        telling = self.estimator.fullness(outlook.devices) == 1
        quick_s = np.quantile((outlook.lead_s + job_s)[telling], self._pace.deadline_quantile)
        light_s = LIGHT_WORK_SLACK * self._lightest(outlook, np.inf).total_s
        light_s = np.sort(outlook.lead_s + np.maximum(light_s, LEAD_SLACK * outlook.lead_s), None)
        usual_s = light_s[light_s <= OUTLIER_FACTOR * light_s[(len(light_s) - 1) // 2]]
        deadline_s = float(max(quick_s, usual_s[:places][-1]))
        if self.estimator.twins.untimed and places == len(outlook.devices):
            # With a place for each, none is an outlier on the word of a query alone.
            slowest_s = SLACK * float(outlook.overhead_s.max())
            deadline_s = max(deadline_s, min(slowest_s, DEFAULT_DEADLINE_S))
        if self.foresight.needs_fixed_deadline:
            self.fixed_deadline_s = float(f"{deadline_s * FIXED_DEADLINE_MARGIN:.1g}")
            return self.fixed_deadline_s
        # Misses raise both the back-off and the overhead, which must not feed each other for ever.
        trips_s = np.nan_to_num(self.estimator.twins.table["round_trip_s"][outlook.devices])
        needed_s = np.median(job_s[:, 0] + trips_s)
        longest_s = max(LONGEST_CHOSEN_S, LIGHT_WORK_SLACK * float(needed_s))
        return min(deadline_s * self.back_off, longest_s)

    def _lightest(self, outlook: Outlook, deadline_s: float) -> Forecast:
        """The least work worth inviting a device for, on a generous share."""
        steps = self.estimator.nominal_steps(outlook.devices)
        if self.settings.steps:
            fewest = min(self.settings.min_work, self.settings.max_work)
            steps = np.full_like(steps, self._average_steps(outlook, fewest))
        share = min(1, (SCREENING_SHARES if self.settings.shares else 1) / self._places(outlook))
        return self.estimator.forecast(
            outlook, 0, steps, share, deadline_s, self.rounds.stop_in_time
        )

    def _forecast(self, outlook: Outlook, choice: Choice, deadline_s: float) -> Forecast:
        return self.estimator.forecast(
            outlook[choice.rows],
            choice.levels[:, None],
            choice.steps[:, None],
            choice.shares[:, None],
            deadline_s,
            self.rounds.stop_in_time,
        )

    def _choose(
        self,
        server_round: int,
        lightest: Forecast,
        probability: Floats,
        eligible: Bools,
        seats: Choice,
    ) -> tuple[Choice, Bools]:
        outlook, places = lightest.outlook, self._places(lightest.outlook)
        rng = stream(self.rounds.seed, "selection", server_round)
        # Seats come out of the cohort, unless that would leave too few to stand for the rest.
        fewest = min(places, max(FEWEST_UNSEATED, places // 2))
        places = min(max(places - len(seats.rows), fewest), self._most_invited - len(seats.rows))
        explorers = np.setdiff1d(self._explorers(probability, eligible, places, rng), seats.rows)
        order = self.ranking.order(
            server_round,
            outlook.devices,
            lightest.turnaround_s[:, 0] ** -self._pace.speed_priority,
            self.estimator.fullness(outlook.devices),
            rng,
        )
        order = order[eligible[order] & ~np.isin(order, seats.rows)]
        rows = np.sort(order[: places - len(explorers)])
        self._evidence.placed = outlook.devices[rows]
        trial = Choice(
            explorers,
            np.zeros(len(explorers), np.int64),
            lightest.work.steps[explorers, 0],
            np.full(len(explorers), (1 - seats.shares.sum()) / max(1, len(rows) + len(explorers))),
        )
        choice = seats.joined(trial)
        if len(rows):
            choice = self._allocate(lightest, rows, band=1 - choice.shares.sum()).joined(choice)
        return choice, np.isin(choice.rows, explorers)

    def _explorers(
        self, probability: Floats, eligible: Bools, places: int, rng: np.random.Generator
    ) -> Ints:
        """Give a few places to devices below the threshold, so that none is shut out for ever."""
        count = int(self.settings.exploration * places + rng.random())
        if not eligible.any():
            overdue = self.idle_rounds >= IDLE_ROUNDS_BEFORE_EXPLORING
            count = int(np.ceil(self.settings.exploration * places)) if overdue else 0
        doubtful = np.flatnonzero(~eligible)
        return weighted_sample(doubtful, probability[doubtful] + 0.02, count, rng)

    def _allocate(self, lightest: Forecast, rows: Ints, band: float) -> Choice:
        """Maximise the sum of p x value over plans with p above the threshold, within the band."""
        settings, outlook = self.settings, lightest.outlook[rows]
        deadline_s = float(lightest.deadline_s[0, 0])
        capacity = UNITS_PER_EQUAL_SHARE * len(rows)
        units = np.array([UNITS_PER_EQUAL_SHARE])
        if settings.shares and self.estimator.uplink.shared:
            units = SHARE_UNITS[capacity >= SHARE_UNITS]
        fills = STEP_FILLS if settings.steps else np.ones(1)
        grid = np.meshgrid(units, np.arange(len(self.estimator.widths)), fills, indexing="ij")
        shares, levels, fill = grid[0].ravel() / capacity * band, grid[1].ravel(), grid[2].ravel()

        steps = self.estimator.nominal_steps(outlook.devices)
        if settings.steps:
            nominal = self.estimator.forecast(outlook, levels, steps, shares, deadline_s)
            filling = (nominal.working_s - nominal.transfer_s) / np.maximum(nominal.step_s, 1e-12)
            fewest = lightest.work.steps[rows]
            most = self._average_steps(lightest.outlook, self._pace.max_work)
            steps = (filling * fill).clip(fewest, most).astype(np.int64)
        options = self.estimator.forecast(
            outlook, levels, steps, shares, deadline_s, self.rounds.stop_in_time
        )
        probability, steps_taken = self.foresight.outcome(options)
        widths = self.growth.width * self.estimator.widths[levels]
        value = widths**settings.width_value * steps_taken**settings.step_value
        worth = np.where(probability > settings.threshold, probability**CAUTION * value, -np.inf)

        by_share = worth.reshape(len(rows), len(units), -1)
        picks = solve_knapsack(by_share.max(2), units, capacity)
        kept = np.flatnonzero(picks != LEFT_OUT)
        option = picks[kept] * by_share.shape[2] + by_share[kept, picks[kept]].argmax(1)
        choice = Choice(
            rows[kept], levels[option], options.work.steps[kept, option], shares[option]
        )
        return self._spread(lightest.outlook, choice, band, deadline_s) if len(kept) else choice

    def _spread(self, outlook: Outlook, choice: Choice, band: float, deadline_s: float) -> Choice:
        """Hand out what is left of the band, wherever the predictor agrees that it is no harm."""
        wider = replace(choice, shares=choice.shares * band / choice.shares.sum())
        probability = self.foresight.probability(self._forecast(outlook, wider, deadline_s))[:, 0]
        shares = np.where(probability > self.settings.threshold, wider.shares, choice.shares)
        return replace(choice, shares=shares)
