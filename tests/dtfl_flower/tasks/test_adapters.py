"""A tiny transformer with adapters: what it computes, what that costs, and what it refuses."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_transformer import HIDDEN, save_tiny
from torch.utils.flop_counter import FlopCounterMode

from dtfl_flower import InputError
from dtfl_flower.config.lora import LoraSettings
from dtfl_flower.tasks.adapters import hub
from dtfl_flower.tasks.adapters.building import build_adapted
from dtfl_flower.tasks.adapters.description import describe_adapted
from dtfl_flower.tasks.adapters.kept_outputs import KeptOutputs
from dtfl_flower.tasks.adapters.low_rank import LowRank
from dtfl_flower.tasks.models.frozen import Frozen, exchanged_names
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import arrays_of
from strategies.rounds.growth import why_no_growth

LENGTH, LAYERS = 12, 4


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return {
        causal: save_tiny(tmp_path_factory.mktemp("tiny"), causal, LAYERS)
        for causal in (False, True)
    }


def built(name, next_token=False, seed=0, **lora):
    return build_adapted(LoraSettings(**lora), next_token, name, (LENGTH,), 3, seed)


def as_if_trained(model):
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.detach().normal_(0, 0.1, generator=generator)
    return model


def tokens(count):
    rng = np.random.default_rng(0)
    ids, lengths = rng.integers(4, 30, (count, LENGTH)), rng.integers(1, LENGTH, (count, 1))
    return torch.from_numpy(np.where(np.arange(LENGTH) < lengths, ids, -1))


def cut(model, width, awake=1.0):
    shared = Frozen(model, exchanged_names(model)).shared(torch.device("cpu"))
    return shrink(model, describe_adapted(model, LENGTH).mask(width, awake=awake), shared=shared)


def ranks(model):
    return [
        max((len(each.first) for each in layer.modules() if isinstance(each, LowRank)), default=0)
        for layer in model.layers
    ]


@pytest.mark.parametrize("causal", [False, True])
def test_an_answer_depends_on_neither_padding_nor_the_rest_of_the_batch(names, causal, monkeypatch):
    monkeypatch.setattr("dtfl_flower.tasks.adapters.adapted.GROUP_WORK", 1)
    model, x = as_if_trained(built(names[causal])), tokens(20)
    with torch.no_grad():
        alone = torch.cat([model(row[row >= 0][None]) for row in x])
        assert torch.allclose(model(x), alone, atol=1e-4)
    assert alone.std(0).min() > 0.01


def test_new_adapters_leave_a_language_model_as_it_was(names):
    import transformers

    plain = transformers.AutoModelForCausalLM.from_pretrained(hub.source_of(names[True]))
    model, x = built(names[True], next_token=True), tokens(3)
    assert all(name.endswith(".second") for name in exchanged_names(model))
    assert model(x).shape == (3, LENGTH, plain.config.vocab_size)
    assert torch.allclose(model(x)[x >= 0], plain(x.clamp(min=0)).logits[x >= 0], atol=1e-4)


def test_sub_models_lose_lower_layers_and_rank_while_growth_only_deepens(names):
    model = built(names[False])
    assert ranks(cut(model, 0.5)) == [0, 0, 4, 4]
    assert ranks(cut(model, 1, awake=0.5)) == [0, 0, 8, 8]
    assert ranks(cut(model, 0.5, awake=0.5)) == [0, 0, 0, 4]
    assert ranks(built(names[False], rank=3, layers=2)) == [0, 0, 3, 3]
    layout = describe_adapted(model, LENGTH)
    assert [layout.widened(each) for each in (0.01, 0.25, 0.5, 0.75)] == [0.5, 0.5, 1, 1]
    assert not why_no_growth(layout)
    assert why_no_growth(describe_adapted(built(names[False], layers=1), LENGTH))


def test_a_sub_model_is_the_whole_with_the_rest_of_its_second_factors_at_zero(names):
    model, x = as_if_trained(built(names[False])), tokens(5)
    small = cut(model, 0.5)
    assert not torch.allclose(small(x), model(x), atol=1e-2)
    for name, weight in model.named_parameters():
        if name.endswith(".second"):
            weight.detach()[:, small.get_parameter(name).shape[1] :] = 0
    assert torch.allclose(small(x), model(x), atol=1e-4)


@pytest.mark.parametrize("width", [0.25, 0.5, 1.0])
def test_the_clock_charges_what_pytorch_counts(names, width):
    model = built(names[False])
    layout = describe_adapted(model, LENGTH).sending(exchanged_names(model))
    cost, small = layout.cost(layout.mask(width), 1), cut(model, width)
    small.keeps_outputs = False
    small.inner.set_attn_implementation("eager")  # PyTorch does not count the fused kernel.
    with FlopCounterMode(display=False) as counter:
        small(torch.full((1, LENGTH), 5)).sum().backward()
    assert cost.flops_per_sample == pytest.approx(counter.get_total_flops(), rel=0.03)
    outputs_of_a_layer, head = 5 * HIDDEN + 32, 3 * HIDDEN + 3 + 2 * HIDDEN
    assert cost.upload_bytes == 4 * (LAYERS * width * 8 * width * outputs_of_a_layer + head)


@pytest.mark.parametrize("causal", [False, True])
def test_kept_outputs_change_no_gradient_and_spare_the_lower_layers(names, causal):
    model, x, calls = as_if_trained(built(names[causal])), tokens(6), []

    def gradients(keeps):
        small = cut(model, 0.5)
        small.keeps_outputs &= keeps
        next(small.layers[0].children()).register_forward_hook(lambda *_: calls.append(keeps))
        small(x).square().sum().backward()
        return torch.cat([p.grad.flatten() for p in small.parameters() if p.grad is not None])

    plain, first, again = gradients(False), gradients(True), gradients(True)
    assert calls == [False] + [True] * len(x)
    assert torch.equal(first, again)
    assert (first - plain).norm() < 1e-4 * plain.norm()


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 9))), st.integers(0, 200))
def test_kept_outputs_are_right_and_stay_within_their_memory(requests, most_bytes):
    kept = KeptOutputs(most_bytes)
    for depth, size in requests:
        right = torch.full((size,), float(depth))
        assert torch.equal(kept.get(depth, bytes(size), right.clone), right)
        held = [each for shelf in kept._depths.values() for each in shelf.values()]
        assert sum(each.nbytes for each in held) == kept.size_bytes <= most_bytes


def test_the_seed_alone_decides_the_frozen_weights(names):
    def checksum(seed):
        torch.rand(1)
        return Frozen(model := built(names[False], seed=seed), exchanged_names(model)).checksum

    assert checksum(1) == checksum(1) != checksum(2)


def test_a_head_that_fits_is_trained_on_from_where_it_is(names, tmp_path):
    import transformers

    kind, x = transformers.AutoModelForSequenceClassification, tokens(4)
    tuned = kind.from_pretrained(hub.source_of(names[False]), num_labels=3)
    tuned.save_pretrained(tmp_path)
    hub.tokenizer_of(names[False]).save_pretrained(tmp_path)
    model = built(f"hf:{tmp_path}")
    assert torch.allclose(model(x), tuned(x.clamp(min=0), x >= 0).logits, atol=1e-4)
    assert "inner.classifier.weight" in arrays_of(model, exchanged_names(model))


def test_what_cannot_work_is_refused_by_its_key(names, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="task: next-token needs a causal model"):
        built(names[False], next_token=True)
    with pytest.raises(InputError, match=r"lora.layers: .* only 4 layers"):
        built(names[False], layers=5)
    with pytest.raises(InputError, match=r"model: .* neither a folder nor a name"):
        built(f"hf:{tmp_path}/none")
    save_tiny(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"model: .* has no model.safetensors"):
        built(f"hf:{tmp_path}")
    monkeypatch.setattr(hub, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'dtfl-flower\[hf\]'"):
        built("hf:some/model")


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    name = save_tiny(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    with pytest.raises(InputError, match="model: cannot load"):
        built(name)
    assert not (tmp_path / "ran").exists()
