"""`dtfl game`: estimates worked by hand, the advice, and bad input."""

import re
from dataclasses import asdict, replace

import numpy as np
import pytest
from fabricated import PAYMENTS, add_table, make_run
from typer.testing import CliRunner

from dtfl_flower.cli import app
from dtfl_flower.game_tools import estimate, verdict
from strategies.incentives.game import Fate, Game
from twins.base.errors import InputError

OPTIONS = "--s1 4 --s2 2 --c1 2 --c2 1 --e1 5 --e2 1"


def paid_run(folder, rows=PAYMENTS, **incentive):
    return add_table(make_run(folder, incentive=incentive), "payments.csv", rows)


def game(*arguments):
    words = [word for a in arguments for word in (a.split() if isinstance(a, str) else [str(a)])]
    return CliRunner().invoke(app, ["game", *words], catch_exceptions=False).output


def test_estimates_are_group_means(tmp_path):
    run = paid_run(tmp_path / "a", **{"cost-price": 2, "budget": 100})
    found = estimate([run], value=80)
    assert found.game == Game(s1=47.5, s2=5, c1=6, c2=4, e1=70, e2=20)
    assert (found.costs_are_alike, found.profits_are_alike) == (True, False)
    # Two rounds are worth 400, and hold 4 units of accepted quality.
    assert estimate([run, run]).game == Game(47.5, 5, 6, 4, e1=87.5, e2=25)


def test_real_nodes_are_grouped_by_flag_and_costed_by_audit(tmp_path):
    found = estimate([paid_run(tmp_path / "a", [(*row[:9], "", "") for row in PAYMENTS])], 3)
    assert asdict(found.game) == pytest.approx(asdict(Game(50, 50 / 3, 9.5 / 3, 9.5 / 3, 3, 1)))
    assert "flagged updates count as dishonest" in " ".join(found.notes)


def test_a_missing_group_must_be_given_and_options_override(tmp_path):
    run = paid_run(tmp_path / "a", PAYMENTS[:2])
    with pytest.raises(InputError, match=r"give --s2, --e2\. .*Only honest participants"):
        game(run.folder, "--c2 1")
    printed = game(run.folder, "--s1 7 --s2 2 --c2 1 --e2 0 --value 100")
    assert "s1 = 7, s2 = 2, c1 = 3, c2 = 1, e1 = 75, e2 = 0" in printed


def test_the_command_gives_the_basin_the_ends_and_a_portrait(tmp_path):
    printed = game(OPTIONS, "--out", tmp_path / "game.svg")
    assert "Honesty is stable: 50.0%" in printed
    assert printed.count("ends at (0.500, 0.500)") == 4  # All four lie on the basins' boundary.
    assert "saddle point" in (tmp_path / "game.svg").read_text()


def test_following_the_advice_works():
    for payoffs in np.random.default_rng(0).integers(1, 9, (20, 6)).tolist():
        before = Game(*payoffs)
        for sentence in verdict(before):
            for verb, name, limit in re.findall(r"(raise|cut) (\w\d) \w+ (\d+)", sentence):
                after = replace(before, **{name: int(limit) + (0.01 if verb == "raise" else -0.01)})
                if "every start" in sentence:
                    assert after.basins() == {Fate.HONEST_USED: 1}
                elif sentence.startswith("Dishonesty earns"):
                    assert 0 < (after.s1 - after.c1) - (after.s2 - after.c2) < 0.02
                elif sentence.startswith("Honest updates"):
                    assert 0 < after.e1 - after.s1 < 0.02
    assert "raise s1 above 5 (but keep it below e1, 9)" in " ".join(verdict(Game(3, 4, 2, 1, 9, 0)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--s1 1 --s2 1 --c1 1 --c2 1", "give --e1, --e2"),
        (f"{OPTIONS} --c1 nan", "--c1 must"),
        (f"{OPTIONS} --value 2", "--value"),
        (f"{OPTIONS} --out game.txt", "--out game.txt must end"),
        ("nowhere", "nowhere is not a run's folder"),
    ],
)
def test_a_bad_option_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        game(arguments)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("true_cost", "cost", "has no column true_cost"),
        (",40,1,1,", ",lots,1,1,", "row 2: payment is 'lots'"),
        (",40,1,1,", ",,1,1,", "row 2: payment is empty"),
        (",10,1,1,", ",10,2,1,", "row 3: flagged"),
        ("free-riding", "lazy", "row 4: behaviour is 'lazy'"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, old, new, message):
    path = paid_run(tmp_path / "a").folder / "payments.csv"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"payments.csv: {message}"):
        game(path.parent)
