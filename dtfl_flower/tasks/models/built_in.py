"""Builds the model that the settings name."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from dtfl_flower.config.learning import BUILT_IN_MODELS, GRU
from dtfl_flower.config.references import is_reference, load_callable
from dtfl_flower.config.schema import suggestion
from dtfl_flower.tasks.models.calling import heads_in, heads_of, in_mode, study, tensors_in
from dtfl_flower.tasks.models.copying import copy_model
from dtfl_flower.tasks.models.draws import drawn_from_seed
from dtfl_flower.tasks.models.examples import example_for
from dtfl_flower.tasks.models.frozen import note_moving
from dtfl_flower.tasks.models.gru import CharacterGru
from dtfl_flower.tasks.models.probing import same_draws
from dtfl_flower.tasks.models.state import arrays_of, load_arrays
from strategies.aggregation.intake import LARGEST_BUFFER
from twins.base.arrays import Shape
from twins.base.errors import InputError
from twins.base.streams import stream

LAYER_WIDTHS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "mlp": ((), (64,)),
    "2nn": ((), (200, 200)),
    "lenet": ((6, 16), (120, 84)),
    "cnn": ((16, 32), (128,)),
}
"""Channels of the convolutions, then units of the hidden dense layers."""

KERNEL_PX = 5
UNPADDED_FROM_PX = 28
SMALL_STEM_UP_TO_PX = 64


def build_model(
    name: str,
    input_shape: Shape,
    num_classes: int,
    seed: int,
    vocabulary: int = 0,
    per_position: bool = False,
) -> nn.Module:
    """Return a new model whose weights depend on `seed` alone.

    A model of text looks up a `vocabulary`, and may answer at each position."""
    with same_draws(int(stream(seed, "model").integers(2**63))):
        if name == GRU:
            model: nn.Module = CharacterGru(vocabulary, num_classes, per_position)
            study(model, torch.ones(1, *input_shape, dtype=torch.int64))
            return model
        if name in BUILT_IN_MODELS:
            build = partial(_sequential, name) if name in LAYER_WIDTHS else _resnet18
            study(model := build(input_shape, num_classes), torch.ones(1, *input_shape))
            return model
        if is_reference(name):
            model = _call_factory(name, input_shape, num_classes, vocabulary)
            example = example_for(model, input_shape)
            _keep_masks_local(model)
            _require_logits(name, model, example, (*input_shape * per_position, num_classes))
            _require_training(name, in_mode(model, True), example)
            return model
    raise InputError(
        f"model: unknown name {name!r}{suggestion(name, BUILT_IN_MODELS) or '.'} "
        f"Choose from {', '.join(BUILT_IN_MODELS)}, hf:OWNER/NAME or module:callable"
    )


def _sequential(name: str, input_shape: tuple[int, ...], num_classes: int) -> nn.Sequential:
    channels, hidden_units = LAYER_WIDTHS[name]
    layers: list[nn.Module] = []
    shape = input_shape
    if channels:
        _require_images(name, input_shape, smallest_px=2 ** len(channels))
        padding = 0 if min(input_shape[1:]) >= UNPADDED_FROM_PX else KERNEL_PX // 2
        for width in channels:
            convolution = nn.Conv2d(shape[0], width, KERNEL_PX, padding=padding)
            layers += [convolution, nn.ReLU(), nn.MaxPool2d(2)]
            shape = (width, *((side + 2 * padding - KERNEL_PX + 1) // 2 for side in shape[1:]))
    layers.append(nn.Flatten())
    for inputs, outputs in pairwise((math.prod(shape), *hidden_units)):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden_units[-1], num_classes))


def _resnet18(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    _require_images("resnet18", input_shape, smallest_px=1)
    from torchvision.models import resnet18

    model = resnet18(num_classes=num_classes)
    channels, width = input_shape[0], model.conv1.out_channels
    if max(input_shape[1:]) <= SMALL_STEM_UP_TO_PX:
        # ImageNet's stem shrinks each side fourfold, which leaves too little of a small image.
        model.conv1 = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(channels, width, 7, stride=2, padding=3, bias=False)
    # As torchvision initialises the other convolutions.
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


def _require_images(name: str, input_shape: tuple[int, ...], smallest_px: int) -> None:
    if len(input_shape) != 3 or min(input_shape[1:]) < smallest_px:
        raise InputError(
            f"model: {name!r} needs images of at least {smallest_px}x{smallest_px} pixels, but "
            f"the examples have shape {input_shape}; use 'mlp' or '2nn'"
        )


def _call_factory(reference: str, input_shape: Shape, outputs: int, vocabulary: int) -> nn.Module:
    factory = load_callable("model", reference)
    offered = {"input_shape": input_shape, "num_classes": outputs, "num_outputs": outputs}
    offered |= {"vocabulary": vocabulary} if vocabulary else {}
    try:
        named = inspect.signature(factory).parameters
        model = factory(**{name: value for name, value in offered.items() if name in named})
    except Exception as error:
        raise InputError(
            f"model: calling {reference!r} failed ({error!r}); it may take {', '.join(offered)}"
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model: {reference!r} returned {type(model).__name__}, not a torch.nn.Module"
        )
    return model


def _keep_masks_local(model: nn.Module) -> None:
    """A buffer of infinite or huge values, such as an attention mask, cannot be averaged."""
    for layer in model.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            measurable = not buffer.is_complex() and not nn.parameter.is_lazy(buffer)
            if measurable and not (buffer.to_dense().double().abs() < LARGEST_BUFFER).all():
                layer.register_buffer(name, buffer, persistent=False)


def _require_logits(reference: str, model: nn.Module, example: Tensor, answer: Shape) -> None:
    num_classes = answer[-1]
    try:
        output = study(model, example, num_classes)
    except Exception as error:
        shape = tuple(example.shape[1:])
        raise InputError(
            f"model: {reference!r} cannot take examples of shape {shape} ({error})"
        ) from error
    needed = len(example), *answer
    if [head.shape for head in heads_in(output, num_classes)[:1]] != [needed]:
        shapes = ", ".join(str(tuple(each.shape)) for each in tensors_in(output))
        raise InputError(
            f"model: {reference!r} gives {shapes or type(output).__name__} for {len(example)} "
            f"examples, but the data needs a tensor of shape {needed}"
        )


def _require_training(reference: str, model: nn.Module, example: Tensor) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"model: {reference!r} has no parameters to train")
    trial = copy_model(model)
    try:
        with torch.enable_grad():
            torch.stack(heads_of(trial, example)).sum().backward()
        if any(values.dtype.kind == "c" for values in arrays_of(trial).values()):
            raise TypeError("complex weights cannot be sent")
    except Exception as error:
        raise InputError(f"model: {reference!r} fails in a step of training ({error!r})") from error
    if all(parameter.grad is None for parameter in trial.parameters()):
        raise InputError(f"model: {reference!r} leaves no gradient to train with")
    note_moving(model, trial, example)


def require_repeatable(name: str, model: nn.Module, again: nn.Module, input_shape: Shape) -> None:
    """Nodes, and whoever loads the run, build the model `again` and give it the state alone."""
    example, answers = example_for(model, input_shape), []
    for each in (copy_model(model), load_arrays(again, arrays_of(model))):
        with same_draws(), torch.no_grad():
            answers.append(heads_of(in_mode(each, False), example)[0])
    if not torch.allclose(answers[0], answers[1], rtol=1e-3, atol=1e-5, equal_nan=True):
        raise InputError(
            f"model: {name!r} holds numbers that differ each time it is built and are not in its "
            "state_dict, so they could not be saved; register them with register_buffer"
        )


def starts_at_random(
    name: str, input_shape: Shape, outputs: int, build: Callable[..., nn.Module] = build_model
) -> bool:
    """Weights that a factory loads, copies, trains or perturbs are the user's own."""
    return name in BUILT_IN_MODELS or drawn_from_seed(
        lambda seed: build(name, input_shape, outputs, seed)
    )
