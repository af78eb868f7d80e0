"""The evolutionary game between participants and organisers (Sun, Zhao and Liao's EBFLIM).

x is the share of participants who are honest, and y the share of organisers who use the model.
"""

import itertools
from dataclasses import astuple, dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import solve_ivp
from scipy.special import expit, logit, xlogy

from twins.base.arrays import Floats

Point = tuple[float, float]
PAPER_STARTS = ((0.2, 0.8), (0.4, 0.6), (0.6, 0.4), (0.8, 0.2))
ROUNDING = 1e-9
BASIN_STARTS = 20_000
AT_SADDLE = 1e-4


class Kind(StrEnum):
    """What a rest point does to the shares near it. The last three have a determinant of 0."""

    STABLE = "stable"
    UNSTABLE = "unstable"
    SADDLE = "saddle"
    CENTRE = "centre"
    ATTRACTING = "attracting"
    REPELLING = "repelling"
    NEUTRAL = "neutral"


class Fate(StrEnum):
    """Where a start ends. "Mixed" is somewhere along an edge that is a line of rest points."""

    HONEST_USED = "honest, model used"
    HONEST_UNUSED = "honest, model unused"
    DISHONEST_USED = "dishonest, model used"
    DISHONEST_UNUSED = "dishonest, model unused"
    MIXED_USED = "mixed honesty, model used"
    MIXED_UNUSED = "mixed honesty, model unused"
    HONEST_MIXED = "honest, mixed use"
    DISHONEST_MIXED = "dishonest, mixed use"
    CYCLES = "cycles for ever"
    STAYS = "never moves"


_FATES = np.array(
    [
        [Fate.DISHONEST_UNUSED, Fate.DISHONEST_MIXED, Fate.DISHONEST_USED],
        [Fate.MIXED_UNUSED, Fate.STAYS, Fate.MIXED_USED],
        [Fate.HONEST_UNUSED, Fate.HONEST_MIXED, Fate.HONEST_USED],
    ]
)
"""By where x ends, then y: at 0, in between, or at 1."""


@dataclass(frozen=True)
class RestPoint:
    x: float
    y: float
    determinant: float
    trace: float
    kind: Kind


@dataclass(frozen=True)
class RestLine:
    """A stretch on which every point is at rest. `kind` holds between its ends."""

    start: Point
    end: Point
    kind: Kind


@dataclass(frozen=True)
class Gain:
    """What one side gains by its first strategy, which is linear in the other side's share."""

    at_0: float
    at_1: float

    def __call__(self, share: Any) -> Any:
        return self.at_0 * (1 - share) + self.at_1 * share

    @property
    def is_zero(self) -> bool:
        return self.at_0 == self.at_1 == 0

    @property
    def slope(self) -> float:
        return self.at_1 - self.at_0

    @property
    def root(self) -> float | None:
        """The share, strictly between 0 and 1, at which the gain changes sign."""
        return -self.at_0 / self.slope if min(astuple(self)) < 0 < max(astuple(self)) else None

    def potential(self, share: Any) -> Any:
        """The integral of the gain over the share's logit."""
        return xlogy(self.at_0, share) - xlogy(self.at_1, 1 - share)


@dataclass(frozen=True)
class Game:
    """Payments s, true costs c and the organiser's benefits e; 1 is honest and 2 dishonest."""

    s1: float
    s2: float
    c1: float
    c2: float
    e1: float
    e2: float

    @cached_property
    def honesty_gain(self) -> Gain:
        """What honesty gains a participant, given y."""
        return self._gain(self.c2 - self.c1, self.s1 - self.s2 + self.c2 - self.c1)

    @cached_property
    def use_gain(self) -> Gain:
        """What using the model gains an organiser, given x."""
        return self._gain(self.e2 - self.s2, self.e1 - self.s1)

    def _gain(self, *ends: float) -> Gain:
        # Otherwise rounding would decide a tie such as 0.3 - 0.1 - 0.2.
        least = ROUNDING * max(map(abs, astuple(self)))
        return Gain(*(end if abs(end) > least else 0.0 for end in ends))

    def velocity(self, x: Any, y: Any) -> tuple[Any, Any]:
        """The replicator dynamics: dx/dt and dy/dt."""
        return x * (1 - x) * self.honesty_gain(y), y * (1 - y) * self.use_gain(x)

    def jacobian(self, x: float, y: float) -> Floats:
        honesty, use = self.honesty_gain, self.use_gain
        # Exactly 0 at a root, so that the interior point's trace has no sign.
        honest = 0.0 if y == honesty.root else honesty(y)
        used = 0.0 if x == use.root else use(x)
        return np.array(
            [
                [(1 - 2 * x) * honest, x * (1 - x) * honesty.slope],
                [y * (1 - y) * use.slope, (1 - 2 * y) * used],
            ]
        )

    def classify(self, x: float, y: float) -> RestPoint:
        (a, b), (c, d) = self.jacobian(x, y).tolist()
        determinant, trace = a * d - b * c + 0.0, a + d + 0.0  # Adding 0.0 unsigns a zero.
        if determinant < 0:
            kind = Kind.SADDLE
        elif trace == 0:
            # Linearising cannot prove a centre; the conserved `_level` does.
            kind = Kind.CENTRE if determinant else Kind.NEUTRAL
        elif determinant:
            kind = Kind.STABLE if trace < 0 else Kind.UNSTABLE
        else:
            kind = Kind.ATTRACTING if trace < 0 else Kind.REPELLING
        return RestPoint(x, y, determinant, trace, kind)

    @cached_property
    def interior(self) -> RestPoint | None:
        x, y = self.use_gain.root, self.honesty_gain.root
        return None if x is None or y is None else self.classify(x, y)

    @property
    def cycles(self) -> bool:
        return self.interior is not None and self.interior.kind is Kind.CENTRE

    @property
    def honesty_is_stable(self) -> bool:
        return self.classify(1, 1).kind is Kind.STABLE

    def rest_points(self) -> list[RestPoint]:
        """Return the corners and any interior point."""
        corners = [self.classify(x, y) for x in (0.0, 1.0) for y in (0.0, 1.0)]
        return [*corners, self.interior] if self.interior else corners

    def rest_lines(self) -> list[RestLine]:
        """Return the lines that ties make, each cut where its kind changes.

        If both gains are zero the whole square is at rest, and these are its edges.
        """
        honesty, use = self.honesty_gain, self.use_gain
        ends = [((a, y), (b, y)) for y, a, b in _stretches(honesty, use)]
        ends += [((x, a), (x, b)) for x, a, b in _stretches(use, honesty)]
        return [
            RestLine(p, q, self.classify((p[0] + q[0]) / 2, (p[1] + q[1]) / 2).kind)
            for p, q in ends
        ]

    def trajectory(self, start: Point) -> Floats:
        """Integrate from inside the square until rest, or once round a cycle: [x or y, step]."""
        honesty, use, interior = self.honesty_gain, self.use_gain, self.interior
        rates = [abs(rate) for rate in (*astuple(honesty), *astuple(use)) if rate]
        if not rates or (interior and _distance(start, interior) <= AT_SADDLE):
            return np.array([start, start], float).T

        # In logits the shares cannot leave the square, and steps grow as they settle.
        def slope(_: float, logits: Floats) -> Floats:
            return np.array([honesty(expit(logits[1])), use(expit(logits[0]))]) / max(rates)

        def stop(_: float, logits: Floats) -> float:
            if self.cycles:
                return float(use(expit(logits[0])))
            # Rounding would push a path off the saddle that it leads to.
            return _distance(expit(logits), interior) - AT_SADDLE if interior else 1.0

        vars(stop)["terminal"] = 3 if self.cycles else 1
        span = (0, 1e6 * max(rates) / min(rates))
        solution: Any = solve_ivp(
            slope,
            span,
            logit(start),
            "DOP853",
            dense_output=True,
            events=stop,
            rtol=1e-10,
            atol=1e-10,
        )
        steps = np.arange(len(solution.t))
        times = np.interp(np.linspace(0, steps[-1], 16 * len(steps)), steps, solution.t)
        return np.asarray(expit(solution.sol(times)))

    def end(self, start: Point) -> Point | None:
        """Return where a start comes to rest, or None if it cycles."""
        x, y = self.trajectory(start)
        return None if self.cycles and np.ptp(x) else (float(x[-1]), float(y[-1]))

    def fates(self, x: Floats, y: Floats) -> NDArray[np.str_]:
        """Return the Fate of starts inside the square, from the level that each path keeps.

        Integrating would be slow near a tie, where estimated costs usually are.
        """
        if self.cycles:
            return np.full(np.shape(x), Fate.CYCLES.value)
        honesty, use, level = self.honesty_gain, self.use_gain, self._level(x, y)
        dx, dy = np.sign(honesty(y)), np.sign(use(x))
        dx, dy = (
            np.where(dx, dx, np.sign(honesty.slope) * dy),
            np.where(dy, dy, np.sign(use.slope) * dx),
        )

        def lead(x_stop: Any, y_stop: Any) -> Any:
            """Positive if x gets to its stop before y, and NaN if both take for ever."""
            with np.errstate(invalid="ignore"):
                return dx * dy * (level - self._level(x_stop, y_stop))

        # Without a centre, at most one share crosses its root, which turns the other round.
        (x_stop, x_crosses), (y_stop, y_crosses) = _stop(x, dx, use), _stop(y, dy, honesty)
        first = lead(x_stop, y_stop)
        x_turns, y_turns = y_crosses & (first < 0), x_crosses & (first >= 0)
        dx, dy = np.where(x_turns, -dx, dx), np.where(y_turns, -dy, dy)
        last = np.where(x_turns | y_turns, lead(1.0 * (dx > 0), 1.0 * (dy > 0)), first)
        x_ends, y_ends = np.where(last < 0, 0, dx), np.where(last > 0, 0, dy)
        return _FATES[x_ends.astype(int) + 1, y_ends.astype(int) + 1]

    def basins(self) -> dict[Fate, float]:
        """Return the share of the square that meets each fate, largest first."""
        # A golden-ratio lattice: a grid would put a whole diagonal on a symmetric game's boundary.
        index = np.arange(BASIN_STARTS) + 0.5
        fates = self.fates(index / BASIN_STARTS, index * (5**0.5 - 1) / 2 % 1)
        counts = zip(*np.unique(fates, return_counts=True), strict=True)
        return {Fate(f): int(n) / BASIN_STARTS for f, n in sorted(counts, key=lambda c: -c[1])}

    def _level(self, x: Any, y: Any) -> Any:
        """The quantity that is constant along every path."""
        return self.use_gain.potential(x) - self.honesty_gain.potential(y)


def _distance(point: Any, rest: RestPoint) -> float:
    return float(np.hypot(point[0] - rest.x, point[1] - rest.y))


def _stop(share: Floats, direction: Floats, gain: Gain) -> tuple[Any, Any]:
    """Return the root or edge that a share meets next, and whether that is the root."""
    root = np.nan if gain.root is None else gain.root
    is_ahead = (root - share) * direction > 0
    return np.where(is_ahead, root, 1.0 * (direction > 0)), is_ahead


def _stretches(own: Gain, other: Gain) -> list[tuple[float, float, float]]:
    """Return (the other side's share, from, to) wherever neither side has cause to move."""
    cuts = [0.0, 1.0] if other.root is None else [0.0, other.root, 1.0]
    found = [(e, a, b) for e in (0.0, 1.0) if own(e) == 0 for a, b in itertools.pairwise(cuts)]
    return [*found, (own.root, 0.0, 1.0)] if other.is_zero and own.root is not None else found
