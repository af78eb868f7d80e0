"""The incentive layer on MNIST. Each part resumes if stopped.

`paper` is the paper's experiment, `audit` needs --fleet, `screening` trains on flipped labels,
`skew` counts the updates discarded under each partition, and `adaptation` lets participants copy
the better paid.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import dtfl_flower as dtfl
from dtfl_flower.game_tools import describe, estimate, write_portrait

SKEWED = {"partition": "dirichlet", "dirichlet-alpha": 0.3, "incentive.scheme": "ebflim"}


def swept(arguments: argparse.Namespace, config: dict[str, Any], **sweep: Any) -> pd.DataFrame:
    out = arguments.out / arguments.part
    sweep = {"config": {"dataset": str(arguments.mnist), **config}, "seeds": [0, 1, 2], **sweep}
    cells = dtfl.run_sweep(sweep, out=out)
    return cells.assign(run=[dtfl.Run(out / folder) for folder in cells.folder])


def ledgers(cells: pd.DataFrame, *keys: str) -> pd.DataFrame:
    return pd.concat(
        cell.run.payments.assign(**{key: cell[key] for key in (*keys, "seed")})
        for _, cell in cells.iterrows()
    )


def paper(arguments: argparse.Namespace) -> None:
    config = {
        "strategy": "fedavg",
        "fleet": "ideal",
        "num-clients": 10,
        "partition": "dirichlet",
        "dirichlet-alpha": 1.0,
        "num-server-rounds": 10,
        "participants.inflating": 0.5,
    }
    keys = "incentive.scheme", "incentive.audit"
    grid = dict(zip(keys, (["ebflim", "equal", "marginal"], ["twin", "quality"]), strict=True))
    cells = swept(arguments, config, grid=grid, seeds=[0, 1, 2, 3, 4])
    paid = ledgers(cells, *keys).groupby([*keys, "behaviour"]).payment.mean().unstack()
    print(paid.round(2).to_string(), "\n\nChange under ebflim (%), against:")
    for baseline in ("equal", "marginal"):
        print(baseline, (100 * (paid.loc["ebflim"] / paid.loc[baseline] - 1)).round(1), sep="\n")
    ours = cells[(cells[keys[0]] == "ebflim") & (cells[keys[1]] == "twin")]
    game = estimate(list(ours.run)).game
    print("\n".join(describe(game)))
    write_portrait(game, arguments.out / "portrait.png")


def audit(arguments: argparse.Namespace) -> None:
    config = {
        **SKEWED,
        "fleet": str(arguments.fleet),
        "model": "2nn",
        "num-server-rounds": 60,
        "evaluate-every": 60,
        "participants.inflating": 0.3,
        "participants.stalling": 0.15,
        "participants.inflation": 1.5,
    }
    cells = swept(arguments, config, grid={"incentive.audit": ["twin", "quality"]})
    keys = ["incentive.audit", "behaviour"]
    rows = ledgers(cells, keys[0]).assign(stretch=lambda rows: rows.reported_cost / rows.true_cost)
    devices = rows.groupby([*keys, "seed", "device"]).agg(
        flagged=("flagged", "last"),
        updates=("payment", "size"),
        paid=("payment", "sum"),
        paid_each=("payment", "mean"),
        stretch=("stretch", "mean"),
    )
    print(devices.groupby(keys).mean().join(devices.groupby(keys).size().rename("n")).round(3))
    print(devices.groupby([*keys, "seed"]).flagged.mean().unstack().round(3))


def screening(arguments: argparse.Namespace) -> None:
    config = {**SKEWED, "num-clients": 100, "num-server-rounds": 50, "fleet": "ideal"}
    keys = ["participants.mislabelling", "incentive.threshold"]
    grid = dict(zip(keys, ([0.0, 0.3], [0.0, 0.8]), strict=True))
    cells = swept(arguments, {**config, "strategy": "fedavg"}, grid=grid)
    cells["accuracy"] = [100 * run.rounds.accuracy.tail(15).mean() for run in cells.run]
    table = cells.groupby(keys).accuracy.mean().unstack()
    (clean, screened_clean), (flipped, screened) = table.to_numpy()
    print(
        table.round(2),
        ledgers(cells, *keys).groupby([*keys, "behaviour"]).accepted.mean(),
        sep="\n",
    )
    print(f"Recovered {(screened - flipped) / (clean - flipped):.0%} of the loss.")
    print(f"With no flipped labels, screening costs {clean - screened_clean:.2f} points.")


def skew(arguments: argparse.Namespace) -> None:
    """Screening on the built-in digits, whose devices take only a step or two in a round."""
    config = {"dataset": "digits", "strategy": "fedavg", "incentive.scheme": "ebflim"}
    grid = {
        "partition": ["iid", "dirichlet", "shards", "labels"],
        "participants.mislabelling": [0.0, 0.3],
    }
    accepted = ledgers(swept(arguments, config, grid=grid), *grid).groupby([*grid, "behaviour"])
    print("Discarded (%):", (100 - 100 * accepted.accepted.mean()).unstack().round(1), sep="\n")


def adaptation(arguments: argparse.Namespace) -> None:
    config = {
        "strategy": "fedavg",
        "fleet": "ideal",
        "num-clients": 60,
        "cohort-size": 60,
        "samples-per-client": 100,
        "num-server-rounds": 20,
        "participants.inflating": 0.8,
        "participants.adaptation": 0.2,
    }
    cells = swept(arguments, config, grid={"incentive.scheme": ["ebflim", "equal"]})
    rows = ledgers(cells, "incentive.scheme").assign(honest=lambda rows: rows.behaviour == "honest")
    shares = rows.groupby(["incentive.scheme", "round"]).honest.mean().unstack()
    print(shares[[1, 5, 10, 15, 20]].round(2))


PARTS = {part.__name__: part for part in (paper, audit, screening, skew, adaptation)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="an .npz file")
    parser.add_argument("--part", choices=PARTS, default="paper")
    parser.add_argument("--fleet", type=Path, help="a fleet file")
    parser.add_argument("--out", type=Path, default=Path("runs", "incentives"))
    arguments = parser.parse_args()
    if arguments.part == "audit" and not arguments.fleet:
        parser.error("the audit needs --fleet")
    PARTS[arguments.part](arguments)


if __name__ == "__main__":
    main()
