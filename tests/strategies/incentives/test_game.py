"""The game, against the paper's formula, hand-worked cases and plain integration."""

import itertools

import numpy as np
import pytest

from strategies.incentives.game import Fate, Game, Kind

BISTABLE = Game(s1=4, s2=2, c1=2, c2=1, e1=5, e2=1)  # Symmetric: the saddle is at (0.5, 0.5).
CYCLING = Game(s1=4, s2=2, c1=2, c2=1, e1=3, e2=5)
SAME_COSTS = Game(s1=3, s2=1, c1=1, c2=1, e1=4, e2=0)


def with_gains(honest_unused, honest_used, use_dishonest, use_honest):
    s1 = 10 + honest_used - honest_unused
    return Game(s1, 10, 5, 5 + honest_unused, s1 + use_honest, 10 + use_dishonest)


def seeded_games(signs):
    rng = np.random.default_rng(0)
    return [with_gains(*rng.uniform(1, 2, 4) * each) for each in itertools.product(signs, repeat=4)]


def field(p, x, y):
    """The dynamics from the payoff matrix: a share grows by its lead over the mean payoff."""
    honest = y * (p.s1 - p.c1) - (1 - y) * p.c1
    dishonest = y * (p.s2 - p.c2) - (1 - y) * p.c2
    use = x * (p.e1 - p.s1) + (1 - x) * (p.e2 - p.s2)
    return np.array([x * (honest - x * honest - (1 - x) * dishonest), y * (use - y * use)])


def integrate(games, starts, steps, step=0.1):
    """Runge-Kutta on starts of [x or y, game, start]. Returns the whole paths."""
    names = ("s1", "s2", "c1", "c2", "e1", "e2")
    payoffs = Game(*(np.array([[getattr(game, name)] for game in games]) for name in names))
    path = [starts]
    for _ in range(steps):
        k1 = field(payoffs, *path[-1])
        k2 = field(payoffs, *(path[-1] + step / 2 * k1))
        k3 = field(payoffs, *(path[-1] + step / 2 * k2))
        k4 = field(payoffs, *(path[-1] + step * k3))
        path.append(np.clip(path[-1] + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4), 0, 1))
    return np.array(path)


def test_the_jacobian_has_the_papers_trace_and_the_fields_slopes():
    for *payoffs, x, y in np.random.default_rng(1).uniform(size=(20, 8)):
        s1, s2, c1, c2, e1, e2 = payoffs
        game = Game(*payoffs)
        equation_21 = (1 - 2 * x) * (y * (s1 - s2) + (c2 - c1)) + (1 - 2 * y) * (
            x * (s2 - s1 + e1 - e2) + (e2 - s2)
        )
        assert np.trace(game.jacobian(x, y)) == pytest.approx(equation_21)
        slopes = np.c_[field(game, x + 1e-20j, y).imag, field(game, x, y + 1e-20j).imag] * 1e20
        assert game.jacobian(x, y) == pytest.approx(slopes)
        assert game.velocity(x, y) == pytest.approx(field(game, x, y))


def test_kinds_match_what_nearby_paths_do():
    cases = [(game, point) for game in seeded_games((-1, 1)) for point in game.rest_points()]
    rests = np.array([(point.x, point.y) for _, point in cases]).T[..., None]
    inwards = np.where(rests == 1, -1, 1) * 1e-4 * np.array([[1, 0, 1], [0, 1, 1]])[:, None]
    paths = integrate([game for game, _ in cases], rests + inwards, 250)
    distances = np.hypot(*np.moveaxis(paths - rests, 1, 0))
    for index, (_, point) in enumerate(cases):
        returns, leaves = distances[-1, index] < 1e-6, distances[:, index].max(0) > 1e-2
        if returns.all():
            seen = Kind.STABLE
        elif not leaves.any():
            seen = Kind.CENTRE
        else:  # An interior point's trace is 0, so it cannot repel on every side.
            seen = Kind.UNSTABLE if leaves.all() and point.x in (0, 1) else Kind.SADDLE
        assert point.kind == seen
    assert len({point.kind for _, point in cases}) == 4


def test_fates_match_integration_for_every_pattern_of_signs_and_ties():
    games = [game for game in seeded_games((-1, 0, 1)) if not game.cycles]
    starts = np.random.default_rng(2).uniform(0.1, 0.9, (2, len(games), 12))
    *_, before, ends = integrate(games, starts, 600, step=0.4)
    ends = np.where(abs(ends - before) < 1e-9, ends, np.nan)
    compared = 0
    for game, start, end in zip(games, starts.swapaxes(0, 1), ends.swapaxes(0, 1), strict=True):
        for fate, (x, y) in zip(game.fates(*start), end.T, strict=True):
            if np.isnan(x + y) or any(1e-9 < min(share, 1 - share) < 1e-2 for share in (x, y)):
                continue  # Not settled yet.
            who = "dishonest" if x < 1e-9 else "honest" if x > 1 - 1e-9 else "mixed honesty"
            use = "model unused" if y < 1e-9 else "model used" if y > 1 - 1e-9 else "mixed use"
            assert fate == f"{who}, {use}".replace("mixed honesty, mixed use", "never moves")
            compared += 1
    assert compared > 0.9 * starts[0].size


def test_a_symmetric_game_splits_the_square_along_the_diagonal():
    saddle = BISTABLE.interior
    assert (saddle.x, saddle.y, saddle.determinant, saddle.trace) == (0.5, 0.5, -0.25, 0)
    halves = {Fate.HONEST_USED: 0.5, Fate.DISHONEST_UNUSED: 0.5}
    assert BISTABLE.basins() == pytest.approx(halves, abs=1e-3)
    assert BISTABLE.end((0.2, 0.8)) == pytest.approx((0.5, 0.5), abs=1e-3)
    assert BISTABLE.end((0.21, 0.8)) == pytest.approx((1, 1))
    on_a_root = BISTABLE.fates(np.array([0.5, 0.4]), np.array([0.6, 0.5]))
    assert list(on_a_root) == [Fate.HONEST_USED, Fate.DISHONEST_UNUSED]


def test_a_centre_is_circled_and_never_reached():
    assert (CYCLING.interior.kind, CYCLING.basins()) == (Kind.CENTRE, {Fate.CYCLES: 1})
    assert CYCLING.end((0.2, 0.8)) is None
    assert CYCLING.end((0.75, 0.5)) == (0.75, 0.5)
    x, y = CYCLING.trajectory((0.2, 0.8))
    assert x**3 * (1 - x) * y * (1 - y) == pytest.approx(0.2**3 * 0.8 * 0.8 * 0.2)
    assert np.ptp(np.unwrap(np.arctan2(y - 0.5, x - 0.75))) > 2 * np.pi


def test_equal_costs_make_a_line_of_rest_points_that_attracts_in_part():
    lines = [(line.start, line.end, line.kind) for line in SAME_COSTS.rest_lines()]
    assert lines == [((0, 0), (0.5, 0), Kind.ATTRACTING), ((0.5, 0), (1, 0), Kind.REPELLING)]
    # Paths keep x (1 - x) / (1 - y)^2, so the boundary is a quarter of an ellipse.
    assert SAME_COSTS.basins()[Fate.MIXED_UNUSED] == pytest.approx(0.5 - np.pi / 8, abs=1e-3)
    x, y = SAME_COSTS.end((0.1, 0.2))
    assert (x * (1 - x), y) == pytest.approx((0.09 / 0.64, 0))


def test_an_indifferent_side_makes_a_line_across_the_square():
    game = Game(s1=0.3, s2=0.3, c1=0.1 + 0.2, c2=0.3, e1=0.6, e2=0.2)
    (line,) = [line for line in game.rest_lines() if line.kind is Kind.NEUTRAL]
    assert (*line.start, *line.end) == pytest.approx((0.25, 0, 0.25, 1))
    assert not game.honesty_is_stable
    assert Game(0, 0, 0, 0, 0, 0).basins() == {Fate.STAYS: 1}
