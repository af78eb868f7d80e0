"""The game's phase portrait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from dtfl_flower.report.charts.canvas import Chart, facets
from strategies.incentives.game import PAPER_STARTS, Fate, Game, Kind, RestPoint

PIXELS = 300
PATH_COLOUR = "#B24500"
FATE_COLOURS = {
    Fate.HONEST_USED: "#C6E0F2",
    Fate.HONEST_UNUSED: "#C4E9DD",
    Fate.DISHONEST_USED: "#F2D9E7",
    Fate.DISHONEST_UNUSED: "#F8D9BF",
    Fate.MIXED_USED: "#DDD9F2",
    Fate.MIXED_UNUSED: "#FAF3BE",
    Fate.HONEST_MIXED: "#DDEEC4",
    Fate.DISHONEST_MIXED: "#E5D5C8",
    Fate.CYCLES: "#ECECEC",
    Fate.STAYS: "#F8F8F8",
}
_MARK: dict[str, Any] = {"color": "black", "linestyle": "", "markersize": 7}
_LINE: dict[str, Any] = {"linewidth": 3, "solid_capstyle": "butt"}
KIND_LOOKS: dict[Kind, dict[str, Any]] = {
    Kind.STABLE: _MARK | {"marker": "o"},
    Kind.UNSTABLE: _MARK | {"marker": "o", "markerfacecolor": "white"},
    Kind.SADDLE: _MARK | {"marker": "X", "markerfacecolor": "white"},
    Kind.CENTRE: _MARK | {"marker": "D", "markerfacecolor": "white", "markersize": 5},
    Kind.ATTRACTING: _LINE | {"color": "black"},
    Kind.REPELLING: _LINE | {"color": "black", "linestyle": (0, (1, 1))},
    Kind.NEUTRAL: _LINE | {"color": "#888888"},
}
CAPTION = (
    "Grey lines show how the shares move, and shading where each start ends. The dark paths start "
    "at the four dots."
)


def portrait(games: Sequence[tuple[str, Game]], remarks: Sequence[str] = ()) -> Chart:
    """Draw a panel for each titled game."""
    centres = (np.arange(PIXELS) + 0.5) / PIXELS
    # Offset, so that no diagonal of pixels lies on a symmetric game's boundary.
    fates = [game.fates(*np.meshgrid(centres, centres + 1e-6)) for _, game in games]
    points = {point.kind for _, game in games for point in _isolated(game)}
    lines = {line.kind for _, game in games for line in game.rest_lines()}
    legend: list[tuple[Artist, str]] = [
        (Patch(color=colour), fate)
        for fate, colour in FATE_COLOURS.items()
        if any((each == fate).any() for each in fates)
    ]
    for kind, look in KIND_LOOKS.items():
        if kind in points | lines:
            legend.append(
                (Line2D([], [], **look), f"{kind} {'line' if kind in lines else 'point'}")
            )
    figure, panels = facets(
        [title for title, _ in games],
        "Share of honest participants, x",
        "Share using the model, y",
        legend,
        square=True,
    )
    for axes, (_, game), each in zip(panels, games, fates, strict=True):
        picture = np.ones((PIXELS, PIXELS, 3))
        for fate, colour in FATE_COLOURS.items():
            picture[each == fate] = to_rgb(colour)
        axes.imshow(picture, origin="lower", extent=(0, 1, 0, 1), interpolation="nearest")
        _draw(axes, game, density=0.8 if len(games) == 1 else 0.5)
    return Chart("The game's phase portrait", " ".join([CAPTION, *remarks]), figure)


def _isolated(game: Game) -> list[RestPoint]:
    """The other rest points are the ends of lines, and are drawn as part of them."""
    return [point for point in game.rest_points() if point.determinant]


def _draw(axes: Axes, game: Game, density: float) -> None:
    shares = np.linspace(0, 1, 41)
    dx, dy = game.velocity(*np.meshgrid(shares, shares))
    axes.streamplot(shares, shares, dx, dy, density, 0.5, "#8A8A8A", arrowsize=0.7)
    for start in PAPER_STARTS:
        axes.plot(*game.trajectory(start), color=PATH_COLOUR, marker="o", markevery=[0], zorder=3)
    for line in game.rest_lines():
        axes.plot(*zip(line.start, line.end, strict=True), zorder=4, **KIND_LOOKS[line.kind])
    for point in _isolated(game):
        axes.plot(point.x, point.y, zorder=5, **KIND_LOOKS[point.kind])
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
