"""Inputs that the time-to-accuracy benchmark derives from those that it is given."""

from pathlib import Path

import numpy as np
import pandas as pd

from dtfl_flower.data.sources.files import read_idx

SLOW_DEVICES, DEVICES, SLOW_CLASSES, DIRICHLET_ALPHA = 30, 100, 3, 0.5


def correlated_data(data_dir: Path, out: Path) -> Path:
    """Give the first devices the first classes, and the other devices the rest, each unevenly."""
    if not out.exists():
        arrays, rng = read_idx(data_dir), np.random.default_rng(0)
        client = np.zeros(len(arrays["y_train"]), int)
        for label in np.unique(arrays["y_train"]):
            holders = np.split(np.arange(DEVICES), [SLOW_DEVICES])[int(label >= SLOW_CLASSES)]
            rows = arrays["y_train"] == label
            shares = rng.dirichlet(np.full(len(holders), DIRICHLET_ALPHA))
            client[rows] = rng.choice(holders, rows.sum(), p=shares)
        np.savez(scratch := out.with_name("unfinished.npz"), **arrays, client=client)
        scratch.replace(out)
    return out


def altered_fleets(fleet: Path, folder: Path) -> dict[str, Path]:
    table = pd.read_csv(fleet)
    altered = {
        "links x 0.2": table.assign(link_mbps=table.link_mbps * 0.2),
        "links x 5": table.assign(link_mbps=table.link_mbps * 5),
        "no signal or distance": table.drop(columns=["snr_db", "distance_m"]),
    }
    paths = {name: folder / f"{name.replace(' ', '-')}.csv" for name in altered}
    for name, path in paths.items():
        altered[name].to_csv(path, index=False)
    return paths
