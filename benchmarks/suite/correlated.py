"""The data set of the correlated scenario, in which slow devices hold classes of their own."""

from pathlib import Path

import numpy as np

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
