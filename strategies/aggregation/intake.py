"""Decodes and checks updates on their way to an aggregator. What a node sends is untrusted."""

from dataclasses import dataclass, replace

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Updates
from strategies.protocol.codecs import PLAIN
from strategies.protocol.contract import HELD_CLASSES, UnusableReplyError
from strategies.submodels.layout import ModelLayout
from strategies.submodels.policy import SubModel

LARGEST_WEIGHT = 1e6
LARGEST_BUFFER = 1e15  # The variance of unscaled inputs can be large, but no sum may overflow.


@dataclass
class Intake:
    layout: ModelLayout
    aggregator: Aggregator

    def take_upload(
        self, upload: Updates, model: SubModel, own_classes_only: bool
    ) -> dict[int, str]:
        """As `take`, for what one device has sent back of `model`."""
        if model.codec != PLAIN:
            try:
                parts = model.codec.decode(upload.first, model.arrays, self.layout.coded)
            except UnusableReplyError as error:
                return {int(upload.devices[0]): str(error)}
            arrays, held = ({name: each[None] for name, each in own.items()} for own in parts)
            upload = replace(upload, arrays=arrays, held=held)
        return self.take(upload, own_classes_only)

    def take(self, block: Updates, own_classes_only: bool = False) -> dict[int, str]:
        """Pass the sound updates on, and return what is wrong with each other device's."""
        try:
            block = self._checked(block, own_classes_only)
        except UnusableReplyError as error:
            return dict.fromkeys(block.devices.tolist(), str(error))
        faults: dict[int, str] = {}
        for name, values in block.arrays.items():
            limit = LARGEST_WEIGHT if self.layout.tensors[name].trainable else LARGEST_BUFFER
            for row in () if _within(values, limit) else range(len(values)):
                if not _within(values[row, ...], limit):
                    faults.setdefault(
                        int(block.devices[row]),
                        f"{name} holds NaN, infinite or huge values; "
                        "if all replies do, lower learning-rate",
                    )
        if len(faults) < len(block.devices):
            self.aggregator.add(block[~np.isin(block.devices, list(faults))] if faults else block)
        return faults

    def _checked(self, block: Updates, own_classes_only: bool) -> Updates:
        shapes = block.mask.shapes if block.mask else self.layout.shapes
        arrays, held = dict(block.arrays), dict(block.held)
        if own_classes_only:
            classes = arrays.pop(HELD_CLASSES, np.zeros(0))
            for name in self.layout.sent.keys() & self.layout.classifier:
                if classes.dtype != bool or classes.shape[1:] != shapes[name][:1]:
                    raise UnusableReplyError("it does not say which classes it holds")
                rows = classes.reshape(*classes.shape, *[1] * (len(shapes[name]) - 1))
                held[name] = rows & held.get(name, True)
        if arrays.keys() != self.layout.sent.keys():
            raise UnusableReplyError("its tensors are not the model's")
        for name, values in arrays.items():
            if values.shape[1:] != shapes[name]:
                raise UnusableReplyError(f"{name} has shape {values.shape[1:]}, not {shapes[name]}")
        return replace(block, arrays=arrays, held=held)


def _within(values: np.ndarray, limit: float) -> bool:
    flat = values.ravel("K")
    if flat.dtype == np.float32 and np.vdot(flat, flat) < limit**2:  # One pass settles most.
        return True
    return not flat.size or -limit < float(flat.min()) <= float(flat.max()) < limit
