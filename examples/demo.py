"""Compares `twin` with `fedavg` on the embedded digits, over a slow and unreliable fleet."""

import time
from pathlib import Path

import dtfl_flower as dtfl

CONFIG = Path(__file__).with_name("demo.toml")


def main() -> None:
    folder = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    runs = [
        dtfl.run(CONFIG, {"strategy": strategy}, out=folder / strategy, report=False)
        for strategy in ("fedavg", "twin")
    ]
    print(f"\n{'strategy':<10}{'simulated seconds to target':>28}{'rounds':>8}{'updates lost':>14}")
    for run in runs:
        seconds = run.summary["time_to_target_s"]
        print(
            f"{run.config['strategy']:<10}{'missed' if seconds is None else f'{seconds:,.0f}':>28}"
            f"{run.summary['rounds']:>8}{run.summary['lost_share']:>14.1%}"
        )
    print(f"\nReport: {dtfl.write_report([folder], folder / 'report')}")


if __name__ == "__main__":
    main()
