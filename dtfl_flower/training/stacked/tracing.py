"""Watches a model's forward pass, and writes it down as a program if it can be stacked."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dtfl_flower.tasks.models.state import tensors_of
from dtfl_flower.tasks.task import Task
from dtfl_flower.training.stacked import layers
from dtfl_flower.training.stacked.operations import RULES, Call, require
from dtfl_flower.training.stacked.program import Program, Step, Value
from dtfl_flower.training.trials import generator_states

QUESTIONS = (
    "size",
    "dim",
    "shape",
    "ndim",
    "__len__",
    "dtype",
    "device",
    "is_floating_point",
    "promote_types",
)
TYPES = (torch.float32, torch.int64)


class _Watcher(TorchFunctionMode):
    """Raises at the first operation that cannot be stacked."""

    def __init__(self, state: dict[str, Tensor], x: Tensor) -> None:
        self.steps: list[Step] = []
        self.values = [Value(0, tuple(x.shape[1:]))]
        self.counter: str | None = None
        self._examples = len(x)
        self._zeros: Tensor | None = None
        """The last that the pass made, as a GRU does for its first state."""
        self._names = {id(tensor): name for name, tensor in state.items()}
        # The tensors are held, so that no other takes the same id.
        self._seen = {id(x): (self.values[0], x, x._version)}

    def value_of(self, tensor: Tensor) -> Value:
        value, _, version = self._seen[id(tensor)]
        require(tensor._version == version)  # Or else it was changed through a view.
        return value

    def _described(self, argument: Any, met: list[Value | str]) -> Any:
        if isinstance(argument, Tensor):
            met.append(self._names.get(id(argument)) or self.value_of(argument))
            return met[-1]
        if type(argument) in (list, tuple):
            return type(argument)(self._described(part, met) for part in argument)
        return argument

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        asked = getattr(func, "__self__", func) if func.__name__ == "__get__" else func
        if asked.__name__ in QUESTIONS:
            return func(*args, **kwargs)
        if func is torch.zeros:
            self._zeros = func(*args, **kwargs)
            return self._zeros
        met: list[Value | str] = []
        is_gru = func is torch.gru and args[1] is self._zeros
        arguments = self._described((args[0], None, *args[2:]) if is_gru else args, met)
        keywords = {key: self._described(value, met) for key, value in kwargs.items()}
        if func is Tensor.add_ and str(met[0]).endswith("num_batches_tracked"):
            require(not self.counter and arguments[1:] == (1,))
            self.counter = str(met[0])
            return args[0]
        name, rule = RULES[func]
        with torch.random.fork_rng(devices=[]):  # A stack draws for dropout itself.
            # That would refuse a single example, and only the shape matters here.
            whole = args[0].clone() if func is functional.batch_norm else func(*args, **kwargs)
        result = whole[0] if is_gru else whole  # Its last state is not followed.
        require(len(result) == self._examples and result.dtype in TYPES)
        require(torch.is_grad_enabled() and id(result) not in self._names)
        if name in ("to", "float", "long") and result.dtype == args[0].dtype:
            made = arguments[0]
        else:
            made = rule(Call(name, result, self.counter), *arguments, **keywords)
        if isinstance(made, Step):
            names = [name for name in made.names if name]
            require(all(isinstance(value, Value) for value in made.inputs))
            require(all(isinstance(name, str) for name in names))
            require(Counter([*made.inputs, *names]) == Counter(filter(None, [*met, self.counter])))
            self.steps.append(made)
            self.values.append(made := Value(len(self.values), tuple(result.shape[1:])))
            self.counter = None
        require(isinstance(made, Value) and (name != "view" or result.dtype == args[0].dtype))
        self._seen[id(result)] = made, result, result._version
        return whole


def program_of(model: nn.Module, task: Task, batches: Sequence[Tensor]) -> Program | None:
    """Return the program, if `model` follows the same one for each batch. This runs `model`."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            first, *others = (_watch(model, task, batch.clone()) for batch in batches)
    except Exception:  # A refusal, or anything that a user's forward pass raises.
        return None
    return first if all(other == first for other in others) else None


def _watch(model: nn.Module, task: Task, x: Tensor) -> Program:
    state, before = tensors_of(model), _hidden_state(model)
    require(all(tensor.dtype in TYPES for tensor in state.values()))
    require(len(set(map(id, state.values()))) == len(state))  # None is tied to another.
    with _Watcher(state, x) as watcher:
        answers = task.outputs(model, x)
    steps, outputs = watcher.steps, [watcher.value_of(answer) for answer in answers]
    require(before == _hidden_state(model) and not watcher.counter)

    uses = Counter(name for step in steps for name in step.names if name)
    readers = Counter([*outputs, *(value for step in steps for value in step.inputs)])
    learning = [name for name, p in model.named_parameters() if p.requires_grad and model.training]
    require(set(readers) == set(watcher.values) and max(uses.values()) == 1)
    require(uses.keys() >= set(learning))
    axes = {layers.dense: 0, layers.convolution: 1}
    return Program(
        _pooling_early(steps, readers),
        outputs,
        learning,
        {str(step.names[0]): axes[step.layer] for step in steps if step.layer in axes},
        any(step.layer in (layers.convolution, layers.pool) for step in steps),
        4 * sum(math.prod(value.shape) for value in watcher.values),
    )


def _pooling_early(steps: list[Step], readers: Counter[Value]) -> list[Step]:
    """Move max-pooling before a ReLU and into a convolution, which leaves those less to do."""
    steps = list(steps)
    for at in range(1, len(steps)):
        if steps[at].options.get("function") is not functional.max_pool2d:
            continue
        for late in range(at, 0, -1):
            first, pool = steps[late - 1 : late + 1]
            if pool.inputs[0].slot != late or readers[pool.inputs[0]] != 1:
                break
            if first.options.get("function") is functional.relu:
                steps[late - 1] = replace(pool, inputs=first.inputs)
                steps[late] = replace(first, inputs=pool.inputs)
                continue
            if first.layer is layers.convolution:
                pooling = {"pooling": pool.options["arguments"]}
                steps[late - 1] = replace(first, options=first.options | pooling)
                steps[late] = Step(layers.unchanged, pool.inputs)
            break
    return steps


def _hidden_state(model: nn.Module) -> object:
    """A pass that changes any of this may take another way the next time."""
    attributes = [[*map(id, vars(layer).values())] for layer in model.modules()]
    return attributes, generator_states()
