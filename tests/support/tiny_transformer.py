"""A transformer and its tokenizer, small enough to build on the spot."""

from pathlib import Path

import torch

WORDS = [
    "the",
    "a",
    "of",
    "and",
    "to",
    "in",
    "is",
    "was",
    "on",
    "for",
    "good",
    "great",
    "fine",
    "happy",
    "bad",
    "awful",
    "poor",
    "sad",
    "goal",
    "match",
    "team",
    "score",
    "bank",
    "stock",
    "price",
    "trade",
    "star",
    "moon",
    "orbit",
    "rocket",
]
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "eos_token": "[SEP]"}
LONGEST = 48
HIDDEN = 16


def save_tiny(folder: Path, causal: bool = False, layers: int = 3, seed: int = 0) -> str:
    """Save a BERT, or a GPT-2 with no pad token, that knows `WORDS`. Return its `model` value."""
    import tokenizers
    import transformers

    from dtfl_flower.tasks.adapters.hub import quiet

    vocabulary = {word: at for at, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.normalizer = tokenizers.normalizers.Lowercase()
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = dict(SPECIAL)
    sizes = {
        "vocab_size": len(vocabulary),
        "hidden_size": HIDDEN,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": LONGEST,
        "initializer_range": 0.2,  # So that the words make a difference without pre-training.
    }
    with torch.random.fork_rng(devices=[]), quiet():
        torch.manual_seed(seed)
        if causal:
            del special["pad_token"]
            config = transformers.GPT2Config(**sizes, bos_token_id=3, eos_token_id=3)
            model = transformers.GPT2LMHeadModel(config)
        else:
            words.post_processor = tokenizers.processors.TemplateProcessing(
                single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
            )
            model = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=32))
        model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return f"hf:{folder}"
