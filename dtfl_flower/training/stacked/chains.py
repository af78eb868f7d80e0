"""Finds out, by watching a forward pass, whether a model is a plain chain of layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dtfl_flower.tasks.models.copying import copy_model, has_hooks
from dtfl_flower.training.trials import generator_states

Kind = Literal["convolution", "dense", "pool", "flatten", "activation", "dropout"]

RELUS = (functional.relu, torch.relu, Tensor.relu)
KINDS: dict[Callable[..., Any], Kind] = {
    functional.conv2d: "convolution",
    functional.linear: "dense",
    functional.dropout: "dropout",
    **dict.fromkeys((functional.max_pool2d, functional.avg_pool2d), "pool"),
    **dict.fromkeys((torch.flatten, Tensor.flatten, Tensor.view, Tensor.reshape), "flatten"),
    **dict.fromkeys((*RELUS, torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid), "activation"),
    **dict.fromkeys((functional.leaky_relu, functional.gelu, functional.silu), "activation"),
}
QUESTIONS = ("size", "dim", "shape", "ndim")


@dataclass(frozen=True)
class Link:
    kind: Kind
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    """Those after the input and any weights."""
    keywords: dict[str, Any]
    names: tuple[str, ...] = ()
    """Of its weight and bias."""

    def __call__(self, x: Tensor, *weights: Tensor) -> Tensor:
        if self.kind == "flatten":
            return x.flatten(1)
        return self.function(x, *weights, *self.arguments, **self.keywords)


class _Watcher(TorchFunctionMode):
    """Raises at the first operation that is not the next link of a chain."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self.links: list[Link] = []
        self.x = x
        self._unused = {
            (id(layer.weight), id(layer.bias)): (f"{prefix}.weight", f"{prefix}.bias")
            for prefix, layer in model.named_modules()
            if type(layer) in (nn.Linear, nn.Conv2d) and getattr(layer, "groups", 1) == 1
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        asked = getattr(func, "__self__", func) if func.__name__ == "__get__" else func
        if asked.__name__ in QUESTIONS:
            return result
        if func is functional.dropout and not (kwargs["training"] and kwargs["p"]):
            return result
        kind, (x, *arguments) = KINDS[func], args
        names: tuple[str, ...] = ()
        if kind in ("convolution", "dense"):
            names = self._unused.pop((id(arguments.pop(0)), id(arguments.pop(0))))
        fits = {
            "convolution": x.ndim == 4 and len(arguments) == 4,
            "dense": x.ndim == 2,
            "pool": x.ndim == 4,
            "flatten": result.shape == (len(x), x[0].numel()),
            "activation": True,
            "dropout": kwargs.get("p") != 1,
        }
        if x is not self.x or not fits[kind] or not torch.is_grad_enabled():
            raise LookupError
        keywords = {key: value for key, value in kwargs.items() if key != "inplace"}
        self.links.append(Link(kind, func, tuple(arguments), keywords, names))
        self.x = result
        return result


def chain_of(model: nn.Module, example: Tensor, training: bool) -> list[Link] | None:
    """Return the links, if the model is convolutions, then dense layers, and all of it learns."""
    if has_hooks(model) or not all(parameter.requires_grad for parameter in model.parameters()):
        return None
    model, x = copy_model(model).train(training), example.clone()
    before = _hidden_state(model)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), _Watcher(model, x) as watcher:
            ends_there = model(x) is watcher.x
    except Exception:  # The watcher's refusal, or anything that a user's forward pass raises.
        return None
    links = watcher.links
    used = {name for link in links for name in link.names}
    # Of two tied parameters, only one is listed.
    whole = used == set(model.state_dict()) == set(dict(model.named_parameters()))
    if not (ends_there and whole and links[-1].kind == "dense" and before == _hidden_state(model)):
        return None
    for position in range(len(links) - 1):
        first, second = links[position : position + 2]
        # The two commute, and pooling first leaves ReLU a quarter of the work.
        if first.function in RELUS and second.function is functional.max_pool2d:
            links[position : position + 2] = second, first
    return links


def _hidden_state(model: nn.Module) -> object:
    """A pass that changes any of this may take another way the next time."""
    attributes = [[*map(id, vars(layer).values())] for layer in model.modules()]
    return attributes, generator_states()
