"""The work that an order means for a device. The clock charges it, and the twins forecast it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twins.base.arrays import Bools
from twins.work import Work, steps_per_epoch


def work_of(
    costs: Mapping[str, Any],
    whole: Mapping[str, Any],
    abilities: Bools,
    samples: Any,
    batch_size: ArrayLike,
    epochs: ArrayLike,
    steps: Any,
    full_batch: ArrayLike,
    budget_s: ArrayLike,
    **more: ArrayLike,
) -> Work:
    """Return what devices would really do, given `abilities` [ability, device]. All broadcast.

    `costs` and `whole` hold the fields of `Cost`, for the sub-models and for the whole model.
    Where `steps` is negative, a device trains for its epochs.
    """
    shrinks, limits_steps, stops = abilities
    padded = {
        n: np.where(shrinks, costs[n], whole[n])
        for n in ("flops_per_sample", "forward_flops_per_sample", "memory_bytes")
    }
    batch_size = np.where(limits_steps & np.asarray(full_batch), np.maximum(samples, 1), batch_size)
    own_steps = np.multiply(epochs, steps_per_epoch(samples, batch_size))
    return Work.of(
        **{**costs, **padded, **more},
        samples=samples,
        batch_size=batch_size,
        steps=np.where(limits_steps & (steps >= 0), steps, own_steps),
        budget_s=np.where(stops, budget_s, np.inf),
    )
