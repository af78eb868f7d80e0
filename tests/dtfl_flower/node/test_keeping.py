from collections import Counter

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from torch import nn

from dtfl_flower.client_app import app
from dtfl_flower.data.schema import Schema
from dtfl_flower.node import keeping
from dtfl_flower.node.holding import DATA
from dtfl_flower.tasks.models.state import arrays_of
from strategies.protocol.flower_internals import allow_messages_outside_a_run
from strategies.protocol.wire import from_record, to_record

TASK = {"input-shape": "4", "classes": "a,b", "model": "torch.nn:kept", "momentum": 0.9}


class Forgetful(nn.Module):
    """Its answers depend on how often it has been trained, which its state does not show."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
        self.out, self.passes = nn.Linear(6, 2), 1

    def forward(self, x):
        self.passes += self.training
        return self.out(self.layers(x)) / self.passes


def examples(count):
    rng = np.random.default_rng(count)
    return {"x": rng.random((count, 4), np.float32), "y": np.array(["a", "b"] * (count // 2))}


@pytest.fixture
def calls(monkeypatch):
    counted, load = Counter(), keeping.load_own_data
    monkeypatch.setattr(nn, "kept", lambda: counted.update(["model"]) or Forgetful(), raising=False)
    monkeypatch.setattr(keeping, "load_own_data", lambda *a: counted.update(["data"]) or load(*a))
    keeping._built.cache_clear()
    allow_messages_outside_a_run()
    return counted


def answer(kind, source, classes="ab", **told):
    schema = Schema(input_shape=(4,), classes=list(classes), is_agreed=False).model_dump_json()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        arrays = to_record(arrays_of(Forgetful()))
    content = RecordDict({"arrays": arrays, "config": ConfigRecord(told)})
    content[DATA] = ConfigRecord({"schema": schema})
    context = Context(1, 2, {"data": str(source)}, RecordDict(), TASK)
    return app(Message(content, 2, kind), context).content


def test_a_file_is_read_again_only_when_it_or_the_schema_changes(tmp_path, calls):
    np.savez(path := tmp_path / "own.npz", **examples(40))
    for kind in ("train", "evaluate", "train"):
        assert answer(kind, path)["metrics"]["num-examples"] == 36
    assert calls == {"model": 1, "data": 1}
    np.savez(path, **examples(60))
    assert answer("train", path)["metrics"]["num-examples"] == 54
    assert calls == {"model": 1, "data": 2}
    before, after = (answer("evaluate", path, classes)["metrics"] for classes in ("ab", "ba"))
    assert after["accuracy"] == pytest.approx(1 - before["accuracy"])


def test_a_callable_is_asked_for_every_message(monkeypatch, calls):
    sizes = iter((40, 60))
    monkeypatch.setattr(np, "own_rows", lambda: examples(next(sizes)), raising=False)
    counts = [answer("train", "numpy:own_rows")["metrics"]["num-examples"] for _ in range(2)]
    assert (counts, calls["model"]) == ([36, 54], 1)


def test_a_reply_does_not_depend_on_the_messages_before_it(tmp_path, calls):
    np.savez(path := tmp_path / "own.npz", **examples(40))
    first, scores = answer("train", path), answer("evaluate", path)["metrics"]
    answer("train", path, **{"server-round": 2, "lr": 0.5, "batch-size": 3, "proximal-mu": 1.0})
    assert answer("evaluate", path)["metrics"] == scores
    np.testing.assert_equal(*(from_record(r["arrays"]) for r in (answer("train", path), first)))
