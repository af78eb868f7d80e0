"""A warm node and its real workers, behind a scripted SuperLink and on a scripted clock."""

import base64
import hashlib
import json
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from bundles import wait_until_dead, write_app
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.cli.build import build_fab_from_disk
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supercore.primitives.asymmetric_ed25519 import create_message_to_sign
from flwr.supercore.run import Run

from dtfl_flower.node.warm import node as warm
from dtfl_flower.node.warm import worker
from dtfl_flower.node.warm.timing import Polling, ServerClock
from strategies.protocol import flower_supernode as flower
from strategies.protocol.flower_internals import allow_messages_outside_a_run


class SuperLink:
    def __init__(self, bundles):
        self.bundles, self.verifications, self.ended = bundles, {}, set()
        self.time_s, self.pull_s, self.push_s = 0.0, 0.0, 0.0
        self.inbox, self.reply, self.lose_an_answer = [], None, False
        self.options = SimpleNamespace(trusted_entities=None, node_config={})
        calls = self.receive, self.send, self.get_run, self.get_fab, self.pull, self.push
        self.node = warm.WarmNode(flower.Link(5, *calls, lambda *_: None), self.options)

    def ask(self, do="answer", run=1, arrays=(), **more):
        order = ConfigRecord({"do": do, **more})
        content = RecordDict({"order": order, "arrays": ArrayRecord(list(arrays))})
        message = Message(content, 5, "train", ttl=100)
        # The server's clock is years from the node's.
        vars(message.metadata).update(_run_id=run, _created_at=4e9 + self.time_s)
        self.sent, self.reply = flower.Parcel.of(message), None
        self.inbox.append((self.sent.head, self.sent.tree))
        self.node.step()
        if self.reply and self.reply.tree.object_id in self.reply.contents:
            reply = self.reply.open()
            assert reply.metadata.reply_to_message_id == message.metadata.message_id
            return reply
        return None

    def said(self, run=1):
        return self.ask(run=run).content["said"]

    def receive(self):
        return self.inbox.pop() if self.inbox else None

    def send(self, head, tree, working_s):
        self.reply = flower.Parcel(head, tree, {})
        return set(flower.object_ids(tree)), "session"

    def get_run(self, run_id):
        if run_id in self.ended:
            raise flower.RunEndedError
        run = Run.create_empty(run_id)
        run.override_config = {"colour": "blue"} if run_id == 2 else {}
        return run

    def get_fab(self, fab_hash, run_id):
        return Fab(fab_hash, self.bundles[run_id - 1], self.verifications)

    def pull(self, run_id, key):
        self.time_s += self.pull_s
        return self.sent.contents[key]

    def push(self, run_id, session, key, content):
        self.time_s += self.push_s
        self.reply.contents[key] = content
        if self.lose_an_answer:
            self.lose_an_answer = False
            raise ObjectPushError(key, run_id, session)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apps")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLWR_HOME", str(folder / "home"))
        patch.setenv("PYTHONSAFEPATH", "1")
        # As on a node whose torch is broken, which also saves importing it.
        (folder / "torch.py").write_text("raise OSError('libtorch.so')")
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        worker.warm_up()
    return [build_fab_from_disk(write_app(folder / name, name)) for name in ("one", "two")]


@pytest.fixture
def link(bundles, monkeypatch):
    allow_messages_outside_a_run()
    link = SuperLink(bundles)
    monkeypatch.setattr(warm, "time", SimpleNamespace(monotonic=lambda: link.time_s))
    yield link
    link.node.close()


def test_each_run_has_its_own_code_state_and_worker_until_it_ends(link):
    said = [link.said(run) for run in (1, 1, 2, 1)]
    assert [each["seen"] for each in said] == [each["count"] for each in said] == [1, 2, 1, 3]
    assert [each["twins"] for each in said] == ["one", "one", "two", "one"]
    assert [each["colour"] for each in said] == ["red", "red", "blue", "red"]
    assert said[0]["draw"] != said[2]["draw"]
    assert link.node.step() < 0.1

    link.ended, link.time_s = {1}, 10.0
    link.node.step()
    assert [psutil.pid_exists(each["pid"]) for each in said[1:3]] == [False, True]
    link.ended, link.time_s = {1, 2}, 20.0
    assert link.node.step() == 3
    assert not psutil.pid_exists(said[2]["pid"])


def test_a_crash_is_an_error_reply_and_the_context_survives_it(link):
    link.said()
    assert "exit code 7" in link.ask("exit").error.reason
    assert "signal 11" in link.ask("segfault").error.reason
    assert link.ask("raise").error.reason == "<class 'ValueError'>:<'no such luck'>"
    said = link.said()
    assert (said["seen"], said["count"]) == (1, 3)
    psutil.Process(said["pid"]).kill()  # As when memory runs short between two messages.
    wait_until_dead([said["pid"]])
    link.ask()
    assert link.said()["count"] >= 4


def test_a_bundle_that_cannot_be_loaded_is_an_error_reply(link, tmp_path):
    (write_app(tmp_path) / "client.py").write_text("import absent_library\napp = None")
    link.bundles = [build_fab_from_disk(tmp_path)]
    assert "absent_library" in link.ask().error.reason


def test_a_large_array_goes_up_in_small_objects_even_if_an_answer_is_lost(link):
    values, link.lose_an_answer = np.arange(500_000.0), True
    sizes, push = [], link.push
    link.node._link = link.node._link._replace(
        push_object=lambda *sent: (sizes.append(len(sent[-1])), push(*sent))
    )
    (doubled,) = link.ask(arrays=[values]).content["arrays"].to_numpy_ndarrays()
    np.testing.assert_array_equal(doubled, 2 * values)
    # The SuperLink waits 180 s for an object.
    assert max(sizes) * 8 / 0.02e6 < 180


def test_a_message_that_expires_is_neither_trained_nor_uploaded(link):
    link.said()
    link.pull_s = 101
    assert link.ask() is None
    link.pull_s, link.push_s = 0, 60
    assert link.ask() is None
    assert len(link.reply.contents) == 2
    link.push_s = 0
    assert link.said()["seen"] == 3


@pytest.mark.parametrize("ended", [set(), {1}])
def test_work_that_nobody_waits_for_is_killed_with_its_children(link, tmp_path, monkeypatch, ended):
    link.said()
    file = tmp_path / "pids"

    def now_s():
        if file.exists() and file.read_text():
            link.time_s, link.ended = 10.0 if ended else 200.0, ended
        return link.time_s

    monkeypatch.setattr(warm.time, "monotonic", now_s)
    assert link.ask("hang", file=str(file)) is None
    wait_until_dead(map(int, file.read_text().split()))


def test_with_trusted_entities_only_a_bundle_that_they_signed_runs(link):
    key = Ed25519PrivateKey.generate()
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    link.options.trusted_entities = {"us": public.decode()}
    assert "could not be verified" in link.ask().error.reason
    signed = key.sign(create_message_to_sign(hashlib.sha256(link.bundles[0]).digest(), 17))
    signature = {"signed_at": 17, "signature": base64.urlsafe_b64encode(signed).decode()}
    link.verifications = {"valid_license": "Valid", "us": json.dumps(signature)}
    assert link.said(run=1)["twins"] == "one"
    assert "could not be verified" in link.ask(run=2).error.reason


def test_polling_slows_with_silence_and_with_a_crowded_superlink():
    polling = Polling()
    for _ in range(9):
        polling.note_empty_poll(0.2)  # Far away, but not busy.
    assert [polling.pause_s(s) for s in (0, 1, 4, 20, 600)] == [0.02, 0.2, 0.25, 1, 3]
    for _ in range(5):
        polling.note_empty_poll(0.24)
    assert [polling.pause_s(s) for s in (0, 20)] == pytest.approx([0.02, 2])


def test_a_message_that_waited_expires_sooner_whatever_the_clocks_say():
    clock = ServerClock()
    assert clock.expiry_s(created_at=5000, ttl_s=30, now_s=10) == 40
    assert clock.expiry_s(created_at=5100, ttl_s=30, now_s=125) == 140
