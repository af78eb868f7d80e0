"""Trained adapters in the form that peft loads."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.adapters.head import CentredHead
from dtfl_flower.tasks.adapters.hub import source_of, tokenizer_of
from dtfl_flower.tasks.adapters.low_rank import ALPHA, LowRank, is_transposed

THEIR_PREFIX = "base_model.model."


def save_for_peft(model: Adapted, name: str, folder: Path) -> None:
    import peft

    adapters = {n: m for n, m in model.inner.named_modules() if isinstance(m, LowRank)}
    tensors = _of_heads(model)
    for path, adapter in adapters.items():
        tensors[f"{path}.lora_A.weight"] = adapter.first
        tensors[f"{path}.lora_B.weight"] = adapter.second
    save_file(
        {THEIR_PREFIX + key: each.detach().contiguous() for key, each in tensors.items()},
        folder / "adapter_model.safetensors",
        {"format": "pt"},
    )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if model.next_token else "SEQ_CLS",
        base_model_name_or_path=source_of(name),
        r=len(adapter.first),
        lora_alpha=ALPHA,
        fan_in_fan_out=is_transposed(adapter.base),
        modules_to_save=model.heads or None,
        inference_mode=True,
    )
    config.target_modules = list(adapters)  # It would make a set of them, in no fixed order.
    config.save_pretrained(str(folder))
    tokenizer_of(name).save_pretrained(folder)


def _of_heads(model: Adapted) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for head in model.heads:
        for path, layer in model.inner.get_submodule(head).named_modules(prefix=head):
            own = layer.plain() if isinstance(layer, CentredHead) else layer
            tensors |= dict(own.named_parameters(path, recurse=False))
    return tensors
