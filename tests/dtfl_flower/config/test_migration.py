import pytest

import dtfl_flower as dtfl


@pytest.mark.parametrize(
    ("stored", "width", "first"),
    [
        ('strategy = "twin"', 0.25, 0.25),
        ('strategy = "twin"', 0.5, 0.5),
        ('strategy = "twin"', 1.0, 1),
        ('strategy = "oracle"', 0.5, 0.5),
        ('strategy = "twin"\npruning.units = "rolling"', 0.5, 1),
        ('strategy = "twin"\npruning.min-width = 1.0', 0.25, 1),
        ('strategy = "twin-paper"', 0.25, 1),
        ('strategy = "fedavg"', 0.25, 1),
        ('strategy = "heterofl"', 0.5, 1),
    ],
)
def test_a_stored_start_width_holds_only_where_the_strategy_grew(tmp_path, stored, width, first):
    (path := tmp_path / "config.toml").write_text(f"{stored}\n[twin]\nstart-width = {width}\n")
    assert dtfl.Experiment(dtfl.load_config(path)).start_width == first


def test_the_old_key_is_answered_with_the_new():
    with pytest.raises(dtfl.InputError, match="did you mean 'start-width'"):
        dtfl.load_config({"twin.start-width": 0.5})
