"""Keeps buffers, such as running statistics, out of the arithmetic of Flower's strategies.

Those treat every array as a weight. Momentum would then take a variance below zero, and a count
of batches would outweigh the whole update in a norm.
"""

from collections.abc import Sequence
from dataclasses import replace

import flwr.serverapp.strategy as flower
import numpy as np

from strategies.aggregation.aggregator import Updates
from strategies.aggregation.mean import MaskedMean
from strategies.submodels.layout import ModelLayout
from twins.base.arrays import Arrays

ROBUST = (flower.Bulyan, flower.FedMedian, flower.FedTrimmedAvg, flower.MultiKrum)
"""Their result lies among the replies, and a mean would let in those that they leave out."""
PRIVATE = (
    flower.DifferentialPrivacyServerSideFixedClipping,
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
)
"""Statistics of the data must get their noise too."""
LEAST_VARIANCE_SHARE = 0.1


class BufferRule:
    """What one of Flower's strategies sees of the buffers, and what becomes of them."""

    def __init__(self, strategy: flower.Strategy, layout: ModelLayout) -> None:
        self._layout, self._noised = layout, isinstance(strategy, PRIVATE)
        buffers = {name: each for name, each in layout.sent.items() if not each.trainable}
        counts = {name for name, each in buffers.items() if each.dtype.kind != "f"}
        self._hidden, self._its_own = set[str](), set[str]()
        if isinstance(strategy, ROBUST):
            self._its_own = set(buffers)
        elif self._noised:
            self._hidden, self._its_own = counts, buffers.keys() - counts
        elif isinstance(strategy, flower.QFedAvg):
            self._hidden = set(buffers)

    def shown(self, current: Arrays, reply: Arrays) -> Arrays:
        """Return a reply in which the buffers that must not count are unchanged."""
        return reply | {name: current[name] for name in self._hidden}

    def settled(self, current: Arrays, result: Arrays, replies: Sequence[Updates]) -> Arrays:
        own = {name: current[name] for name in current.keys() - self._layout.weights}
        blocks = (
            replace(each, arrays={name: each.arrays[name] for name in own}) for each in replies
        )
        mean = MaskedMean(own, own).result_of(blocks)
        settled = result | (means := mean.arrays if mean else own)
        for name in self._its_own:
            if means[name] is not current[name]:
                settled[name] = result[name]
                if self._noised and name.endswith("running_var"):
                    settled[name] = np.maximum(result[name], LEAST_VARIANCE_SHARE * current[name])
        return settled
