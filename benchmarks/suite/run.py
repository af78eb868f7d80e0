"""`twin` against tuned rivals that have every lever. Start it again to resume.

Each scenario is a sweep, whose file and folder go into --out. The tables are written last.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
import tomli_w
from correlated import correlated_data
from sweeps import FIRST_STARTS, HERE, SCENARIOS, Scenario
from tables import ranked_rivals, reported, tables

import dtfl_flower as dtfl
from dtfl_flower.config.schema import Values, read_values

FIRST = next(iter(SCENARIOS))
FULL_FIELD = [name for name, scenario in SCENARIOS.items() if not scenario.rivals]


def finished(out: Path) -> dict[str, pd.DataFrame]:
    done = [name for name in SCENARIOS if (out / name / "best.json").exists()]
    return {name: reported(out / name) for name in done}


def starts_for(scenario: Scenario, out: Path) -> dict[str, Values]:
    if scenario.name == FIRST:
        return FIRST_STARTS
    results = finished(out)
    needed = FULL_FIELD if scenario.rivals else [FIRST]
    if missing := [name for name in needed if name not in results]:
        raise SystemExit(f"{scenario.name} starts from the results of {missing[0]}; run that first")
    best = {each["strategy"]: each for each in json.loads((out / FIRST / "best.json").read_bytes())}
    if not scenario.rivals:
        return best
    rivals = ranked_rivals([results[name] for name in needed])[: scenario.rivals]
    return {name: best[name] for name in ("twin", *rivals)}


def inputs_of(base: Path, data_dir: Path, out: Path) -> Values:
    if base.stem == "correlated":
        return {"dataset": str(correlated_data(data_dir, out / "correlated.npz"))}
    return {"data-dir": str(data_dir)} if read_values(base)["dataset"] == "fashion-mnist" else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", type=Path, help="the folder of cork-2nn.toml and the others")
    parser.add_argument("data_dir", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--only", nargs="*", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--out", type=Path, default=Path("runs", "suite"))
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    for scenario in map(SCENARIOS.__getitem__, arguments.only):
        folder = HERE if (HERE / scenario.base).exists() else arguments.scenarios.resolve()
        inputs = inputs_of(base := folder / scenario.base, arguments.data_dir.resolve(), out)
        file = out / f"{scenario.name}.toml"
        file.write_text(tomli_w.dumps(scenario.sweep(base, inputs, starts_for(scenario, out))))
        table = dtfl.run_sweep(file, out=out / scenario.name, workers=arguments.workers)
        (out / scenario.name / "best.json").write_text(json.dumps(table.attrs["best"], indent=2))
    if results := finished(out):
        (out / "tables.md").write_text(text := tables(results))
        print(text)


if __name__ == "__main__":
    main()
