import tarfile
from pathlib import Path

import pytest

MADE_IN = "/tmp/released-runs"


@pytest.fixture
def released(tmp_path):
    """Folders as commit e5d392f wrote them; `make.sh` among them says how. Never make them anew."""
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for config in tmp_path.glob("*/config.toml"):  # A run's files may move.
        config.write_text(config.read_text().replace(MADE_IN, str(tmp_path)))
    return tmp_path
