"""Trained adapters in the form that peft loads."""

from pathlib import Path

from safetensors.numpy import save_file

from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.adapters.hub import source_of, tokenizer_of
from dtfl_flower.tasks.adapters.low_rank import ALPHA, LowRank, is_transposed
from twins.base.arrays import Arrays

THEIR_PREFIX = "base_model.model."


def save_for_peft(model: Adapted, name: str, trained: Arrays, folder: Path) -> None:
    """`trained` holds the second factors and the head."""
    import peft

    adapters = {n: m for n, m in model.inner.named_modules() if isinstance(m, LowRank)}
    arrays = {key.removeprefix("inner."): values for key, values in trained.items()}
    for path, adapter in adapters.items():
        arrays[f"{path}.lora_A.weight"] = adapter.first.numpy(force=True)
        arrays[f"{path}.lora_B.weight"] = arrays.pop(f"{path}.second")
    save_file(
        {f"{THEIR_PREFIX}{key}": values.copy() for key, values in arrays.items()},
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
