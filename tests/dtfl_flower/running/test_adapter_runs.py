"""Whole runs of a tiny transformer with adapters."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from nodes import InProcessNodes
from safetensors.numpy import load_file
from tiny_transformer import WORDS, save_tiny

import dtfl_flower as dtfl
from dtfl_flower.experiment import Experiment
from dtfl_flower.node import supplying
from dtfl_flower.tasks.models.state import arrays_of
from strategies.channels.orders import Orders
from strategies.settings import PruningSettings

pytestmark = pytest.mark.slow
TOPICS = {"sport": WORDS[-12:-8], "money": WORDS[-8:-4], "space": WORDS[-4:]}


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(TOPICS), count)
    texts = [" ".join(rng.choice([*TOPICS[each], "the"], rng.integers(3, 9))) for each in labels]
    return pd.DataFrame({"text": texts, "label": labels})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    table(200).to_csv(folder / "texts.csv", index=False)
    return {
        "model": save_tiny(folder / "encoder"),
        "dataset": str(folder / "texts.csv"),
        "strategy": "fedavg",
        "fleet": "ideal",
        "partition": "iid",
        "num-clients": 4,
        "cohort-size": 2,
        "batch-size": 16,
        "num-server-rounds": 2,
    }


def run(base, out, **keys):
    return dtfl.run(base, keys, out=out, quiet=True, report=False)


def by_peft(finished, kind, texts, **options):
    import peft
    import transformers

    folder = finished.folder / "adapter"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(peft, kind).from_pretrained(
        folder, pad_token_id=tokenizer.pad_token_id, **options
    )
    batch = tokenizer(list(texts), padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        return model(**batch).logits, batch


@pytest.mark.parametrize(("causal", "layers"), [(False, 0), (True, 2)])
def test_it_learns_and_peft_alone_gives_the_same_predictions(base, tmp_path, causal, layers):
    keys = {"model": save_tiny(tmp_path / "base", causal), "lora.layers": layers}
    done = run(base, tmp_path / "run", **keys, **{"local-epochs": 5, "learning-rate": 0.01})
    assert done.summary["final_accuracy"] > 0.7  # Chance is a third.
    new, labels = table(9, seed=1), json.loads((done.folder / "adapter/labels.json").read_text())
    kind = "AutoPeftModelForSequenceClassification"
    logits, _ = by_peft(done, kind, new.text, num_labels=len(labels))
    ours = done.predict(new[["text"]])[[f"probability_{each}" for each in labels]]
    assert np.allclose(logits.softmax(1), ours, atol=1e-4)
    with pytest.raises(dtfl.InputError, match="width: "):
        done.model(0.5)


def test_peft_alone_gives_the_same_numbers_in_regression(base, tmp_path):
    data = table(100).assign(label=lambda own: 1000 + own.text.str.len() * 1.5)
    data.to_csv(tmp_path / "lengths.csv", index=False)
    done = run(base, tmp_path / "run", dataset=str(tmp_path / "lengths.csv"), task="regression")
    (target,) = json.loads((done.folder / "adapter/labels.json").read_text())
    kind = "AutoPeftModelForSequenceClassification"
    answers, _ = by_peft(done, kind, data.text[:5], num_labels=1)
    theirs = target["mean"] + target["deviation"] * answers[:, 0]
    assert np.allclose(theirs, done.predict(data[["text"]][:5]).prediction, atol=1e-2)


def test_peft_alone_gives_the_same_next_tokens(base, tmp_path):
    table(100)[["text"]].to_csv(tmp_path / "texts.csv", index=False)
    keys = {"model": save_tiny(tmp_path / "base", True), "dataset": str(tmp_path / "texts.csv")}
    done = run(base, tmp_path / "run", task="next-token", **keys)
    assert done.rounds.loss.iloc[-1] < done.rounds.loss.iloc[0]
    logits, batch = by_peft(done, "AutoPeftModelForCausalLM", ["the goal match team"])
    assert torch.allclose(logits, done.model()(batch["input_ids"]), atol=1e-4)


@pytest.mark.parametrize(
    "strategy", ["twin", "twin-paper", "heterofl", "fedrolex", "federated-dropout", "fedbuff"]
)
def test_other_strategies_train_adapters(base, tmp_path, strategy):
    done = run(base, tmp_path, strategy=strategy, **{"num-server-rounds": 3, "deadline-s": 30})
    trained = load_file(done.folder / "model.safetensors")
    assert all(a.any() for n, a in trained.items() if "layer.2" in n)
    assert done.clients.bytes_up.max() <= sum(each.nbytes for each in trained.values())


def test_growth_deepens_and_leaves_the_lower_layers_alone_until_then(base, tmp_path):
    done = run(base, tmp_path, **{"start-width": 0.3, "num-server-rounds": 6})
    sent = done.rounds.bytes_up.drop_duplicates().tolist()
    assert np.diff(sent).tolist() == [2 * 4 * 8 * (5 * 16 + 32)] * 2


def test_a_device_that_cannot_shrink_sends_what_one_that_can_would(base):
    experiment = Experiment(dtfl.load_config(base))
    start = arrays_of(experiment.model, experiment.layout.sent)
    policy, devices = experiment.policy(PruningSettings()), np.array([0])
    models = policy.cut(1, start, devices, np.array([0.5]))
    small, padded = (
        next(experiment.clients.train(Orders.of(devices, models, np.ones(1), padded=each))).block
        for each in (None, True)
    )
    assert small.first["inner.bert.encoder.layer.2.output.dense.second"].any()
    for name, values in small.first.items():
        assert np.allclose(values, padded.first[name], atol=1e-4)


def test_a_run_stores_no_base_model_but_resumes_exactly_and_notices_another(base, tmp_path):
    keys = {"model": save_tiny(tmp_path / "base"), "lora.layers": 2}
    straight = run(base, tmp_path / "straight", **keys, **{"num-server-rounds": 3})
    out = run(base, tmp_path / "resumed", **keys).folder
    dtfl.run(None, {"num-server-rounds": 3}, out=out, resume=True, quiet=True)
    for name in ("model.safetensors", "adapter/adapter_model.safetensors"):
        assert (out / name).read_bytes() == (straight.folder / name).read_bytes()
    assert not [*out.rglob("*.kept*")]
    assert not [n for file in out.rglob("*.safetensors") for n in load_file(file) if "embed" in n]
    assert not (out / "checkpoint/frozen.safetensors").exists()

    shutil.rmtree(tmp_path / "base")
    save_tiny(tmp_path / "base", seed=1)
    with pytest.raises(dtfl.InputError, match="not those that the run began with"):
        straight.model()
    with pytest.raises(dtfl.InputError, match="cannot resume"):
        dtfl.run(None, {"num-server-rounds": 4}, out=out, resume=True, quiet=True)


def test_nodes_with_their_own_texts_are_never_sent_the_base_model(base, tmp_path, monkeypatch):
    monkeypatch.setattr(supplying.Supply, "_copy", property(lambda _: pytest.fail("it was sent")))
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for seed, name in enumerate("ab"):
        table(60, seed).to_csv(tmp_path / f"{name}.csv", index=False)
        nodes.add(name, data=str(tmp_path / f"{name}.csv"))
    done = nodes.run(2, model=base["model"], **{"start-width": 0.3})
    assert done.summary["outcomes"] == {"completed": 4}
    assert (done.folder / "adapter/adapter_config.json").exists()
