"""The bins in which predicted and observed rates are compared. The report needs no torch."""

import numpy as np

from twins.base.arrays import Floats, Ints

CALIBRATION_BINS = 10


def calibration_bins(probability: Floats) -> Ints:
    return np.minimum(probability * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
