"""A pre-trained transformer with adapters, as a model from tokens to answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dtfl_flower.tasks.adapters.kept_outputs import kept_for
from dtfl_flower.tasks.adapters.low_rank import LowRank

FEWEST_IN_GROUP, GROUP_WORK = 4, 25_000_000
"""On a CPU, a batch runs in groups of like length, which need hardly any padding. A group has so
many tokens, times the squared hidden size, that its products still run at full speed."""


class _ReachedError(Exception):
    """Ends a pass at some layer, and carries that layer's input."""


class Adapted(nn.Module):
    """Takes token ids, [example, position], that are padded on the right with -1."""

    frozen_is_published = True

    def __init__(self, inner: nn.Module, stack: str, heads: list[str], next_token: bool) -> None:
        """`stack` names the list of layers in `inner`, and `heads` the parts that follow it."""
        super().__init__()
        self.inner: Any = inner.eval()
        self.stack, self.heads, self.next_token = stack, heads, next_token
        self.keeps_outputs = False
        """Of the layers below the lowest adapter that is at work."""
        self._extra_outputs: int | None = None

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.inner.get_submodule(self.stack))

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, or no frozen layer would give the same output twice."""
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        x = x.long()
        depth = self._idle_depth() if self.keeps_outputs and x.is_cpu else 0
        lengths = (x >= 0).sum(1)
        work = int(lengths.sum()) * self.inner.config.hidden_size**2 if x.is_cpu else 0
        if (count := min(len(x) // FEWEST_IN_GROUP, work // GROUP_WORK)) < 2:
            return self.answers(x, depth)
        order = lengths.argsort(stable=True)
        groups = [self.answers(x[rows], depth) for rows in order.tensor_split(count)]
        return torch.cat(groups)[order.argsort()]

    def _idle_depth(self) -> int:
        *lower, _ = self.layers
        for depth, layer in enumerate(lower):
            if not all(each.is_idle for each in layer.modules() if isinstance(each, LowRank)):
                return depth
        return len(lower)

    def answers(self, x: Tensor, depth: int = 0) -> Tensor:
        """Run one batch, from the kept outputs of its lowest `depth` layers."""
        lengths = (x >= 0).sum(1).clamp(min=1).tolist()
        tokens = x[:, : max(lengths, default=1)]
        if depth:
            rows = [row[:length] for row, length in zip(x, lengths, strict=True)]
            kept = kept_for(self.inner.get_input_embeddings().weight)
            below = [
                kept.get(depth, row.numpy().tobytes(), partial(self._input_of, depth, row))
                for row in rows
            ]
            logits = self._from(depth, pad_sequence(below, batch_first=True), tokens)
        else:
            logits = self._logits(tokens)
        if self.next_token and (trimmed := x.shape[1] - tokens.shape[1]):
            return functional.pad(logits, (0, 0, 0, trimmed))
        return logits

    def _logits(self, tokens: Tensor) -> Tensor:
        attended = tokens >= 0
        ids = tokens.where(attended, self.inner.config.pad_token_id)
        attended[:, 0] = True  # Even an empty text needs something to attend to.
        logits: Tensor = self.inner(input_ids=ids, attention_mask=attended.long()).logits
        return logits

    @torch.no_grad()
    def _input_of(self, depth: int, row: Tensor) -> Tensor:
        """An example goes alone, so that not even rounding depends on its first batch."""

        def stop(hidden_states: Tensor, *_: Any, **__: Any) -> None:
            raise _ReachedError(hidden_states)

        try:
            with _replaced([self.layers[depth]], stop):
                self._logits(row[None])
        except _ReachedError as reached:
            hidden: Tensor = reached.args[0][0]
            return hidden
        raise RuntimeError(f"the model does not run its layer {depth}")

    def _from(self, depth: int, hidden: Tensor, tokens: Tensor) -> Tensor:
        extra = self._extra_outputs
        output = hidden if extra is None else (hidden, *[None] * extra)
        with _replaced(self.layers[:depth], lambda *_, **__: output):
            return self._logits(tokens)

    @torch.no_grad()
    def keep_outputs_if_exact(self, x: Tensor) -> None:
        """Layers can be skipped only if they hand on nothing but their hidden states."""

        def note(layer: nn.Module, inputs: Any, output: Any) -> None:
            self._extra_outputs = None if isinstance(output, Tensor) else len(output) - 1

        with self.layers[0].register_forward_hook(note):
            whole = self.answers(x, 0)
        try:
            skipping = self.answers(x, len(self.layers) - 1)
        except Exception:  # A model that needs more may raise anything.
            return
        real = x >= 0 if self.next_token else ...
        self.keeps_outputs = bool((skipping - whole)[real].norm() <= 1e-4 * whole[real].norm())


@contextmanager
def _replaced(layers: list[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Each lane has its own copy of the layers, so this affects no other."""
    for layer in layers:
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
