"""Builds a pre-trained transformer with new adapters and a new head."""

from typing import Any

import torch
from torch import nn

from dtfl_flower.config.lora import LoraSettings
from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.adapters.hub import config_of, load, tokenizer_of
from dtfl_flower.tasks.adapters.low_rank import LowRank, is_dense
from dtfl_flower.tasks.models.calling import NOTES, Notes
from dtfl_flower.tasks.processors import seeded
from twins.base.arrays import Shape
from twins.base.errors import InputError
from twins.base.streams import stream

TRIAL_TEXTS = ["the match was good", "a bad score for the team in the match"]


def build_adapted(
    settings: LoraSettings, next_token: bool, name: str, input_shape: Shape, outputs: int, seed: int
) -> nn.Module:
    with seeded(torch.device("cpu"), seed):
        inner, untrained = _loaded(name, next_token, outputs)
    stack = _stack_of(inner, name)
    layers = inner.get_submodule(stack)
    if settings.layers > len(layers):
        raise InputError(f"lora.layers: {name} has only {len(layers)} layers")
    heads = [] if next_token else _heads_of(inner, untrained)
    inner.requires_grad_(False)
    for head in heads:
        inner.get_submodule(head).requires_grad_()
    if lacking := [
        n for n, p in inner.named_parameters() if n in untrained and not p.requires_grad
    ]:
        raise InputError(f"model: the files of {name} have no weights that fit {lacking[0]}")
    for at in range(len(layers))[-settings.layers :]:
        rng = stream(seed, "adapters", at)
        if not (dense := [path for path, each in layers[at].named_modules() if is_dense(each)]):
            raise InputError(f"model: layer {at} of {name} has no dense layer to adapt")
        for path in dense:
            adapter = LowRank(layers[at].get_submodule(path), settings.rank, rng)
            layers[at].set_submodule(path, adapter)
    model = Adapted(inner, stack, heads, next_token)
    vars(model)[NOTES] = Notes(scalable=[])
    _try_out(model, name)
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


def _heads_of(inner: Any, untrained: set[str]) -> list[str]:
    """Name what follows the base model, and its pooler if that was never trained."""
    base, pooler = inner.base_model, f"{inner.base_model_prefix}.pooler"
    heads = [n for n, each in inner.named_children() if each is not base and [*each.parameters()]]
    return [*heads, *[pooler] * any(name.startswith(f"{pooler}.") for name in untrained)]


def _try_out(model: Adapted, name: str) -> None:
    batch = tokenizer_of(name)(TRIAL_TEXTS, padding=True, return_tensors="pt")
    try:
        model.keep_outputs_if_exact(batch["input_ids"].where(batch["attention_mask"] > 0, -1))
    except Exception as error:  # It may want images, or read a dense layer's parts itself.
        raise InputError(f"model: {name} cannot read text with adapters ({error!r})") from error
