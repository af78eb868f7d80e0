"""The layout of a frozen model with adapters, whose sub-models have less depth and lower rank."""

from dataclasses import dataclass, replace
from functools import cached_property

from strategies.protocol.codecs import PLAIN, Codec
from strategies.submodels.layout import Cost, ModelLayout, share_of
from strategies.submodels.masks import Mask


@dataclass(frozen=True)
class AdapterLayout(ModelLayout):
    """A group is a layer, the lowest first, and its units are the ranks of its adapters.

    Growth wakes top layers at their full rank. A sub-model has its width's share of those layers,
    and of their rank."""

    layers: tuple[tuple[str, ...], ...] = ()
    """For each group, all the tensors of its layer."""
    separable: bool = True
    starts_silent: bool = True

    def awake_sizes(self, awake: float) -> list[int]:
        return self.kept_sizes(1.0, awake)

    def kept_sizes(self, width: float, awake: float) -> list[int]:
        lowest = len(self.layers) - max(1, share_of(self._depth(awake), width))
        return [share_of(rank, width) * (at >= lowest) for at, rank in enumerate(self.group_sizes)]

    def widened(self, awake: float) -> float:
        return min(1.0, 2 * self._depth(awake) / len(self.layers))

    def _depth(self, awake: float) -> int:
        return max(1, share_of(len(self.layers), awake))

    def cost(self, mask: Mask | None, batch_size: int, codec: Codec = PLAIN) -> Cost:
        """The backward pass stops at the lowest adapter."""
        shapes = mask.shapes if mask else self.shapes
        bare = sum(any(0 in shapes[name] for name in names) for names in self.layers)
        return self._by_bare_layers[bare].cost(mask, batch_size, codec)

    @cached_property
    def _by_bare_layers(self) -> list[ModelLayout]:
        return [self._without_adapters_below(lowest) for lowest in range(len(self.layers))]

    def _without_adapters_below(self, lowest: int) -> ModelLayout:
        passes = {name: 1.0 for names in self.layers[:lowest] for name in names}
        if len(self.layers[lowest]) == len(self.layers[0]):  # Its input now needs no gradient.
            like = zip(self.layers[lowest], self.layers[0], strict=True)
            passes |= {name: self.tensors[other].passes for name, other in like}
        return ModelLayout(
            self.tensors | {n: replace(self.tensors[n], passes=own) for n, own in passes.items()},
            wire_scale=self.wire_scale,
            load=self.load,
            attention_multiply_adds=self.attention_multiply_adds,
            attention_passes=1 + (self.attention_passes - 1) * (1 - lowest / len(self.layers)),
        )
