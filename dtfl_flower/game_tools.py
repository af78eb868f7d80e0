"""`dtfl game`: estimates the payoffs from a run, and says whether honesty lasts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from dtfl_flower.records.folder import Run
from dtfl_flower.report.payoffs import PAYOFFS, Estimate, estimate
from strategies.incentives.game import PAPER_STARTS, Fate, Game, Point
from twins.base.errors import InputError
from twins.base.storage import replacing

LARGEST = 1e100
"""Beyond this, or under its inverse, a determinant leaves the range of floats."""
PORTRAIT_FORMATS = ("png", "pdf", "svg")


def verdict(game: Game) -> Iterator[str]:
    """Say whether honesty is stable, from how many starts it wins, and what would improve that."""
    honesty, use, basin = game.honesty_gain, game.use_gain, game.basins().get(Fate.HONEST_USED, 0)
    least_s1 = game.s2 + game.c1 - game.c2
    some_s1_suits_both = least_s1 < game.e1 and not math.isclose(least_s1, game.e1)
    if game.honesty_is_stable:
        yield f"Honesty is stable: {basin:.1%} of starts end with all honest and the model used."
        if honesty.at_0 <= 0 and use.at_0 <= 0 and (honesty.at_0 or use.at_0):
            ways = [f"raise e2 above {game.s2:.4g}", *_cut("s2", game.e2), *_cut("c1", game.c2)]
            yield f"For it to win from every start, {', or '.join(ways)}."
    else:
        yield f"Honesty is not stable: {basin:.1%} of starts end all honest with the model used."
    if honesty.at_1 <= 0:
        ways = _cut("s2", game.s1 - game.c1 + game.c2)
        if some_s1_suits_both:
            ways.insert(0, f"raise s1 above {least_s1:.4g} (but keep it below e1, {game.e1:.4g})")
        else:
            ways.append(f"raise s1 above {least_s1:.4g} and e1 above s1")
        lead = f"{-honesty.at_1:.4g} more than" if honesty.at_1 else "as much as"
        yield f"Dishonesty earns {lead} honesty: {', or '.join(ways)}."
    if use.at_1 <= 0:
        ways = [f"raise e1 above {game.s1:.4g}"]
        if some_s1_suits_both and game.e1 > 0:
            ways.append(f"cut s1 below {game.e1:.4g} (but keep it above {max(least_s1, 0):.4g})")
        yield f"Honest updates are worth no more than is paid for them: {', or '.join(ways)}."
    if game.s1 < game.c1:
        yield f"Honest participants make a loss, and may leave: raise s1 above {game.c1:.4g}."


def _cut(name: str, limit: float) -> list[str]:
    return [f"cut {name} below {limit:.4g}"] if limit > 0 else []


def describe(game: Game) -> Iterator[str]:
    """Yield the lines that `dtfl game` prints about a game."""
    yield "Payoffs: " + ", ".join(f"{name} = {value:.4g}" for name, value in asdict(game).items())
    yield ""
    yield from verdict(game)
    yield "\nRest points (share honest, share using the model):"
    for point in game.rest_points():
        numbers = f"determinant {point.determinant:.4g}, trace {point.trace:.4g}"
        yield f"  {_point((point.x, point.y))}  {point.kind:<10}  {numbers}"
    if game.honesty_gain.is_zero and game.use_gain.is_zero:
        yield "  and every other point"
    else:
        for line in game.rest_lines():
            yield f"  {_point(line.start)} to {_point(line.end)}  {line.kind} line"
    yield "\nBasins:"
    for fate, share in game.basins().items():
        yield f"  {share:6.1%}  {fate}"
    yield "\nTrajectories:"
    for start in PAPER_STARTS:
        end = game.end(start)
        yield f"  {_point(start)} {f'ends at {_point(end)}' if end else Fate.CYCLES}"


def _point(point: Point) -> str:
    return f"({point[0]:.3f}, {point[1]:.3f})"


def write_portrait(game: Game, out: Path) -> None:
    from dtfl_flower.report.charts.canvas import paper_style
    from dtfl_flower.report.charts.phase_portrait import portrait

    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in PORTRAIT_FORMATS:
        raise InputError(f"--out {out} must end in .{', .'.join(PORTRAIT_FORMATS)}")
    with paper_style():
        picture = portrait([("", game)]).encoded(file_format)
    try:
        with replacing(out) as scratch:
            scratch.write_bytes(picture)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written ({error.strerror})") from error


def analyse(
    folder: Path | None,
    options: Mapping[str, float | None],
    value: float | None,
    out: Path | None,
    console: Console,
) -> Game:
    """Run the command. Each of `options` that is set overrides the run's estimate."""
    given = {name: number for name, number in options.items() if number is not None}
    for name, number in {**given, "value": value or 0}.items():
        if number and not 1 / LARGEST <= abs(number) <= LARGEST:
            raise InputError(f"--{name} must be 0 or of a size from {1 / LARGEST} to {LARGEST}")
    if value is not None and value < 0:
        raise InputError("--value must be 0 or more")
    if value is not None and folder is None:
        raise InputError("--value prices a run's quality, so it needs a run; give --e1 and --e2")
    found = estimate([Run(folder)], value) if folder else Estimate({}, [])
    payoffs = found.payoffs | given
    if missing := ", ".join(f"--{name}" for name in PAYOFFS if name not in payoffs):
        if folder is None:
            raise InputError(f"name a run's folder, or give {missing}")
        raise InputError(
            f"{folder / 'payments.csv'} cannot tell every payoff: give {missing}. "
            + " ".join(found.notes[:-1])
        )
    game = Game(**{name: payoffs[name] for name in PAYOFFS})
    if out:
        write_portrait(game, out)
    notes, chance = list(found.notes), "(within two standard errors)"
    if found.costs_are_alike and not given.keys() & {"c1", "c2"}:
        notes.append(f"c1 is about c2 {chance}, so dishonesty may save no cost at all.")
    if found.profits_are_alike and given.keys() <= {"e1", "e2"}:
        notes.append(f"s1 - c1 is about s2 - c2 {chance}, so chance may decide the verdict.")
    if folder and given:
        notes.append(f"Given, not estimated: {', '.join(given)}.")
    for line in (*notes, *describe(game), *([f"\nPhase portrait: {out}"] if out else [])):
        console.print(line)
    return game
