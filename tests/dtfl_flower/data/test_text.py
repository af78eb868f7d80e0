import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.data.datasets import load_dataset
from dtfl_flower.data.schema import Schema, TextFormat
from dtfl_flower.data.text import Encoder
from twins.base.errors import InputError

FORMAT = TextFormat(column="text", characters=" abé", vocabulary=6, usual_length=3)
ENCODER = Encoder(Schema(input_shape=(3,), text=FORMAT), "gru")
REVIEWS = pd.DataFrame(
    {
        "Review ID": [f"a-long-and-winding-number-{n}" for n in range(10)],
        "shop": ["north", "south"] * 5,
        "Review": [f"It was as good as the other {n} were." for n in range(10)],
        "label": ["good", "bad"] * 5,
    }
)


def test_by_hand():
    x, y, rows = ENCODER.windows(["ab é?", "", "b"])
    assert x.tolist() == [[0, 3, 4], [2, 5, 0], [0, 0, 0]]
    assert y.tolist() == [[3, 4, 2], [5, 1, -100], [4, -100, -100]]
    assert rows.tolist() == [0, 0, 2]
    assert ENCODER.beginnings(["ab é", "b"]).tolist() == [[3, 4, 2], [4, 0, 0]]
    ends, places = ENCODER.endings(["ab é", ""])
    assert (ends.tolist(), places.tolist()) == ([[4, 2, 5], [0, 0, 0]], [2, 0])


@given(st.lists(st.text(" abé", max_size=9), max_size=5))
def test_every_character_is_a_target_once(texts):
    _, y, rows = ENCODER.windows(texts)
    own = (y[rows == row] for row in range(len(texts)))
    assert ["".join(ENCODER.spelt(ids[ids >= 0])) for ids in own] == texts


def loaded(tmp_path, table, **keys):
    table.to_csv(path := tmp_path / "table.csv", index=False)
    return load_dataset(DataSettings(dataset=str(path), **keys), "gru")


def test_the_column_of_sentences_is_found(tmp_path):
    data = loaded(tmp_path, REVIEWS, text_length=6)
    assert (data.schema.text.column, data.classes) == ("review", ["bad", "good"])
    assert "".join(Encoder(data.schema, "gru").spelt(data.x_train[0])) == "It was"
    assert "first 6 characters (text-length): 8." in " ".join(data.notes)
    assert loaded(tmp_path, REVIEWS, text_column="Shop").schema.text.column == "shop"


def test_a_text_is_held_out_whole_and_its_windows_keep_their_client(tmp_path):
    table = pd.DataFrame({"role": list("abcde") * 2, "line": [c * 7 for c in "abcde" * 2]})
    data = loaded(tmp_path, table, task="next-token", client_column="role", text_length=4)
    assert (len(data.y_train), len(data.y_test)) == (16, 4)
    spelt = Encoder(data.schema, "gru").spelt(data.y_train[:, 0])
    assert spelt == np.array(data.owners.names)[data.owners.codes].tolist()


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (REVIEWS.assign(reply=REVIEWS.Review), {}, "which of review, reply is the text"),
        (REVIEWS[["label"]].assign(text=""), {}, "none of text holds text"),
        (REVIEWS, {"text_column": "reveiw"}, "did you mean 'review'"),
        (REVIEWS, {"input_columns": "shop"}, "set text-column instead"),
        (REVIEWS, {"task": "next-token", "label_column": "label"}, "label-column: next-token"),
        (REVIEWS.assign(Review=""), {"text_column": "review"}, "review is empty"),
    ],
)
def test_faults_are_named(tmp_path, table, keys, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, table, **keys)


def test_a_clients_name_may_be_wrapped_but_may_not_swallow_rows(tmp_path):
    keys = {"task": "next-token", "client_column": "shop"}
    wrapped = loaded(tmp_path, REVIEWS.replace("north", "far\n north"), **keys)
    assert wrapped.owners.names == ["far north", "south"]
    with pytest.raises(InputError, match=r"row 2, column shop.*line break"):
        loaded(tmp_path, REVIEWS.replace("north", "north,fine,good\n3,north"), **keys)


def test_an_accent_is_one_character_however_it_is_stored(tmp_path):
    table = REVIEWS.assign(Review=["caf\u00e9", "cafe\u0301"] * 5)
    assert loaded(tmp_path, table, text_column="review").schema.text.characters == "acf\u00e9"
