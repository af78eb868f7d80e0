"""Builds a pre-trained transformer with new adapters and a new head."""

from typing import Any

import torch
from torch import Tensor, nn

from dtfl_flower.config.lora import LoraSettings
from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.adapters.head import PLAIN_TEXTS, CentredHead, pass_through
from dtfl_flower.tasks.adapters.hub import config_of, load, longest_input, tokenizer_of
from dtfl_flower.tasks.adapters.low_rank import LowRank, is_dense
from dtfl_flower.tasks.models.calling import NOTES, Notes
from dtfl_flower.tasks.processors import seeded
from twins.base.arrays import Shape
from twins.base.errors import InputError
from twins.base.streams import stream


def build_adapted(
    settings: LoraSettings, next_token: bool, name: str, input_shape: Shape, outputs: int, seed: int
) -> nn.Module:
    with seeded(torch.device("cpu"), seed):
        inner, untrained = _loaded(name, next_token, outputs)
    stack = _stack_of(inner, name)
    layers = inner.get_submodule(stack)
    if settings.layers > len(layers):
        raise InputError(f"lora.layers: {name} has only {len(layers)} layers")
    heads = [] if next_token else _heads_of(inner)
    if lacking := [n for n in untrained if not n.startswith(tuple(f"{head}." for head in heads))]:
        raise InputError(f"model: the files of {name} have no weights that fit {min(lacking)}")
    inner.requires_grad_(False)
    for at in range(len(layers))[-settings.layers :]:
        rng = stream(seed, "adapters", at)
        if not (dense := [path for path, each in layers[at].named_modules() if is_dense(each)]):
            raise InputError(f"model: layer {at} of {name} has no dense layer to adapt")
        for path in dense:
            adapter = LowRank(layers[at].get_submodule(path), settings.rank, rng)
            layers[at].set_submodule(path, adapter)
    model = Adapted(inner, stack, heads, next_token)
    vars(model)[NOTES] = Notes(scalable=[])
    x = _plain_tokens(name)
    try:
        model.keep_outputs_if_exact(x[:2])
        if heads:
            _make_head(model, untrained, x)
    except Exception as error:  # It may want images, or read a dense layer's parts itself.
        raise InputError(f"model: {name} cannot read text with adapters ({error!r})") from error
    return model


def _loaded(name: str, next_token: bool, outputs: int) -> tuple[Any, set[str]]:
    """Return the model, and the names of the weights that its files do not give."""
    config = config_of(name)
    if config.is_encoder_decoder:
        raise InputError(f"model: {name} has an encoder and a decoder; use a model with only one")
    if next_token and not _is_causal(config):
        raise InputError(f"task: next-token needs a causal model, and {name} is an encoder")
    inner, found = load(
        "AutoModelForCausalLM" if next_token else "AutoModelForSequenceClassification",
        name,
        **({} if next_token else {"num_labels": outputs}),
        pad_token_id=tokenizer_of(name).pad_token_id,
        dtype=torch.float32,
        use_safetensors=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    inner.config.use_cache = False
    return inner, {*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])}


def _is_causal(config: Any) -> bool:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return getattr(config, "is_decoder", False) or type(config) not in MODEL_FOR_MASKED_LM_MAPPING


def _stack_of(inner: Any, name: str) -> str:
    count = getattr(inner.config, "num_hidden_layers", None)
    for path, module in inner.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return str(path)
    raise InputError(f"model: {name} has no stack of separate layers to put adapters in")


def _heads_of(inner: Any) -> list[str]:
    """Name what follows the layers, in order."""
    base = inner.base_model
    pooler = [f"{inner.base_model_prefix}.pooler"] * bool(getattr(base, "pooler", None))
    others = [n for n, each in inner.named_children() if each is not base and [*each.parameters()]]
    return [*pooler, *others]


def _make_head(model: Adapted, untrained: set[str], x: Tensor) -> None:
    """Only the last dense layer learns, and whatever else the files lack. If they have a last
    layer that fits, it goes on from there."""
    inner = model.inner
    parts = [part for n in model.heads for part in inner.get_submodule(n).named_modules(prefix=n)]
    *hidden, (path, last) = [(n, each) for n, each in parts if isinstance(each, nn.Linear)]
    for name, part in parts:
        for key, weight in part.named_parameters(name, recurse=False):
            weight.requires_grad_(key in untrained or part is last)
    if f"{path}.weight" not in untrained:
        return
    for _, layer in hidden:
        if layer.in_features == layer.out_features:
            pass_through(layer.requires_grad_(False))
    seen: list[Tensor] = []
    with torch.no_grad(), last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model.answers(x)
    features = torch.cat(seen)
    if features.ndim == 3:  # A causal model answers at the last token.
        features = features[torch.arange(len(x)), (x >= 0).sum(1) - 1]
    inner.set_submodule(path, CentredHead(last, features))


def _plain_tokens(name: str) -> Tensor:
    batch = tokenizer_of(name)(
        list(PLAIN_TEXTS), padding=True, truncation=True, max_length=longest_input(name)
    )
    return torch.tensor(batch.input_ids).where(torch.tensor(batch.attention_mask) > 0, -1)
