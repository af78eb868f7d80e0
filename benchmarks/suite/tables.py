"""The suite's tables. Given the folders of any sweeps that include `twin`, it prints theirs."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats


def reported(folder: Path) -> pd.DataFrame:
    """Return the reported cells. A miss, or a failure, counts as the longest of all the runs."""
    cells = pd.read_csv(folder / "results.csv").query("phase == 'report'")
    time_s = cells.time_to_target_s
    return cells.assign(missed=time_s.isna(), time_s=time_s.fillna(cells.clock_s.max()))


def ranked(cells: pd.DataFrame) -> list[str]:
    """Return the strategies, the quickest first. Fewer misses count before less time."""
    means = cells.assign(log_s=np.log(cells.time_s)).groupby("strategy")[["missed", "log_s"]].mean()
    return list(means.sort_values(["missed", "log_s"]).index)


def ranked_rivals(scenarios: list[pd.DataFrame]) -> list[str]:
    return ranked(pd.concat(scenarios).query("strategy != 'twin'"))


def with_interval(values: pd.Series, digits: int) -> str:
    """Return the geometric mean, and its 95% interval from Student's t on the logarithms."""
    logs = np.log(values)
    reach = stats.t.ppf(0.975, len(logs) - 1) * logs.sem()
    mean, low, high = np.exp(logs.mean() + np.array([0, -reach, reach]))
    return f"{mean:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] + ["--:"] * (len(rows[0]) - 1), *(r.values() for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def scenario_table(cells: pd.DataFrame) -> str:
    def row(name: str, own: pd.DataFrame) -> dict[str, str]:
        misses = f", {own.missed.sum()} missed" if own.missed.any() else ""
        return {
            "Strategy": f"`{name}`",
            "Seconds": with_interval(own.time_s, 0) + misses,
            "Energy (kJ)": f"{own.energy_j.mean() / 1e3:.2f}",
            "Up (MB)": f"{own.bytes_up.mean() / 1e6:.1f}",
            "Down (MB)": f"{own.bytes_down.mean() / 1e6:.1f}",
            "Accuracy (%)": f"{100 * own.final_accuracy.mean():.1f}",
            "Worst class (%)": f"{100 * own.worst_class_accuracy.mean():.1f}",
        }

    return markdown([row(name, cells[cells.strategy == name]) for name in ranked(cells)])


def lead_table(scenarios: dict[str, pd.DataFrame]) -> str:
    """The lead is the best rival's time over `twin`'s, seed by seed."""
    leads, rows = {}, []
    for name, cells in scenarios.items():
        rival = ranked_rivals([cells])[0]
        times_s = cells.pivot(index="seed", columns="strategy", values="time_s")
        leads[name] = times_s[rival] / times_s["twin"]
        misses = cells[cells.strategy.isin(["twin", rival])].groupby("strategy").missed.sum()
        said = "".join(f", `{each}` missed {count}" for each, count in misses.items() if count)
        rows.append((name, f"`{rival}`", with_interval(leads[name], 2) + said))
    overall = np.exp(np.log(pd.DataFrame(leads)).mean(axis=1))
    rows.append(("Geometric mean", "", with_interval(overall, 2)))
    headings = "Scenario", "Best rival", "`twin`'s lead"
    return markdown([dict(zip(headings, row, strict=True)) for row in rows])


def tables(scenarios: dict[str, pd.DataFrame]) -> str:
    each = (f"{name}\n\n{scenario_table(cells)}" for name, cells in scenarios.items())
    return "\n\n".join([lead_table(scenarios), *each]) + "\n"


if __name__ == "__main__":
    print(tables({folder.name: reported(folder) for folder in map(Path, sys.argv[1:])}))
