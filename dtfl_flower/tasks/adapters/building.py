"""Builds a pre-trained transformer with new adapters and a new head."""

import torch
from torch import Tensor, nn

from dtfl_flower.config.lora import LoraSettings
from dtfl_flower.tasks.adapters.hub import load, tokenizer_of
from twins.base.arrays import Shape


class Adapted(nn.Module):
    def __init__(self, inner: nn.Module, pad: int) -> None:
        super().__init__()
        self.inner, self.pad = inner, pad

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, : max(1, int((x >= 0).sum(1).max()))].long()
        logits: Tensor = self.inner(x.where(x >= 0, self.pad), attention_mask=x >= 0).logits
        return logits


def build_adapted(
    settings: LoraSettings, next_token: bool, name: str, input_shape: Shape, outputs: int, seed: int
) -> nn.Module:
    pad = tokenizer_of(name).pad_token_id
    import peft

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        kind = "AutoModelForSequenceClassification"
        base = load(kind, name, num_labels=outputs, pad_token_id=pad, use_safetensors=True)
        config = peft.LoraConfig(task_type="SEQ_CLS", r=settings.rank)
        return Adapted(peft.get_peft_model(base, config), pad)
