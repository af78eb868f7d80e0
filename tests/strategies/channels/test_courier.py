"""Flower's own HttpGrid and object store, with the SuperLink's handlers scripted."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.app.message import array
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.superlink.grid.http_grid import HttpGrid

from strategies.channels.courier import Courier
from strategies.channels.puller import Puller
from strategies.protocol import flower_internals as flower
from strategies.protocol.flower_supernode import Parcel
from strategies.protocol.packing import pack, packing_mod, unpack


class SuperLink:
    """Node 2 can pack and node 3 cannot. Each sends back what it gets, less any offer."""

    def __init__(self):
        self.objects, self.waiting, self.pushed, self.pulled = {}, {}, 0, 0
        self.uploading, self.lost = set(), set()

    def PushMessages(self, request):
        ids = [each.metadata.message_id for each in request.messages_list]
        pairs = zip(request.messages_list, request.message_object_trees, strict=True)
        self.waiting |= dict(zip(ids, pairs, strict=True))
        wanted = [key for tree in request.message_object_trees for key in flower.object_ids(tree)]
        return SimpleNamespace(message_ids=ids, objects_to_push=wanted, session_id="")

    def PushObject(self, request):
        self.objects[request.object_id], self.pushed = request.object_content, self.pushed + 1
        return SimpleNamespace(stored=True)

    def PullMessages(self, request):
        replies = []
        for head, tree in (self.waiting.pop(key) for key in request.message_ids):
            message = Parcel(message_from_proto(head), tree, dict(self.objects)).open()
            app = ClientApp(mods=[packing_mod] if head.metadata.dst_node_id == 2 else [])
            for kind in (app.query, app.train):
                kind()(lambda message, _: Message(message.content, reply_to=message))
            replies.append(Parcel.of(app(message, Context(1, 2, {}, RecordDict(), {}))))
            self.objects |= replies[-1].contents
            if head.metadata.group_id == "slow":
                self.uploading.add(replies[-1].tree.object_id)
        heads = [message_to_proto(each.head) for each in replies]
        return SimpleNamespace(messages_list=heads, message_object_trees=[r.tree for r in replies])

    def PullObject(self, request):
        key, self.pulled = request.object_id, self.pulled + 1
        return SimpleNamespace(
            object_found=key not in self.lost,
            object_available=key not in self.uploading,
            object_content=self.objects[key],
        )

    def ConfirmMessageReceived(self, request):
        pass


@pytest.fixture
def courier(monkeypatch):
    flower.allow_messages_outside_a_run()
    monkeypatch.setattr(array, "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", 5 * 2**20)
    grid = HttpGrid(token="token")
    grid.set_run(flower.blank_run())
    grid._client = SuperLink()
    return Courier(grid)


def model(size):
    arrays = ArrayRecord([np.full(size, number, np.float32) for number in range(6)])
    return RecordDict({"z": arrays, "a": ConfigRecord({"b": b"\0"}), "m": MetricRecord({"n": 1})})


def exchange(courier, content, node, kind):
    message = Message(content, node, kind)
    (key,) = courier.push([message])
    assert (message.metadata.message_id, message.content) == (key, content)
    return courier.begun_replies([key])[key]().content


@pytest.mark.parametrize(
    ("node", "size", "objects"),
    [(2, 10, 3), (3, 10, 17), (2, 2**18, 29)],
    ids=["packed", "a node that cannot pack", "too large to pack"],
)
def test_content_arrives_whole_and_in_three_objects_if_the_node_can_pack(
    courier, node, size, objects
):
    exchange(courier, RecordDict(), node, "query")
    link = courier.grid._client
    link.pushed = link.pulled = 0
    back = exchange(courier, model(size), node, "train")
    assert (link.pushed, link.pulled) == (objects, objects)
    assert max(map(len, link.objects.values())) < 2**18 + 200
    assert list(back) == ["z", "a", "m"]
    assert [each[-1] for each in back["z"].to_numpy_ndarrays()] == list(range(6))
    assert (dict(back["a"]), dict(back["m"])) == ({"b": b"\0"}, {"n": 1})


def test_pieces_that_are_alike_all_arrive(courier):
    exchange(courier, RecordDict(), 2, "query")
    back = exchange(courier, RecordDict({"zeros": ArrayRecord([np.zeros(2**17)])}), 2, "train")
    assert back["zeros"].to_numpy_ndarrays()[0].shape == (2**17,)


@pytest.mark.parametrize("piece", [b"\xff\xff", "text"])
def test_garbled_pieces_raise_what_counts_as_a_lost_reply(piece):
    packed = pack(model(1))
    packed["dtfl-piece-0"][""] = piece
    with pytest.raises((ValueError, TypeError)):
        unpack(packed)


@pytest.mark.parametrize("end", ["completed", "lost", "expired"])
def test_an_upload_holds_up_none_of_many_replies_and_is_an_error_if_abandoned(
    courier, monkeypatch, end
):
    messages = [Message(model(1), 3, "train", group_id=g) for g in ["slow", *"abcdefghijk"]]
    puller, link = Puller(courier), courier.grid._client
    puller.ask(courier.push(messages))
    groups = []
    while len(groups) < 11:
        groups += [reply.metadata.group_id for reply in puller.collect(30)]
    assert "".join(sorted(groups)) == "abcdefghijk"
    if end == "expired":
        monkeypatch.setattr(
            flower,
            "time",
            SimpleNamespace(time=lambda: 1e12, monotonic=time.monotonic, sleep=time.sleep),
        )
    elif end == "lost":
        link.lost.update(link.uploading)
    else:
        link.uploading.clear()
    while not (last := puller.collect(30)):
        assert last is not None
    assert last[0].metadata.reply_to_message_id == messages[0].metadata.message_id
    assert last[0].has_content() == (end == "completed")
