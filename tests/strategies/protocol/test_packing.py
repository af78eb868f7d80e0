import numpy as np
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from strategies.protocol.packing import is_packed, pack, unpack
from strategies.protocol.wire import from_record, to_record


def test_empty_values_and_arrays_of_several_pieces_come_back_as_they_were():
    weights, said = np.arange(200_000, dtype="f4"), {"stamp": "", "mask": b"", "classes": []}
    content = {"config": ConfigRecord(said), "metrics": MetricRecord({"losses": []})}
    packed = pack(RecordDict({**content, "arrays": to_record({"w": weights})}))
    assert is_packed(packed) and len(packed) == 4
    back = unpack(packed)
    assert (dict(back["config"]), dict(back["metrics"])) == (said, {"losses": []})
    np.testing.assert_array_equal(from_record(back["arrays"])["w"], weights)
