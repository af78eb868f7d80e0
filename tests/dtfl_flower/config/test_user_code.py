"""What counts as a change of the code behind a `module:callable`."""

import sys
from pathlib import Path

import pytest

from dtfl_flower.config.user_code import code_digest, running_code_digest

FILES = {
    "lab/__init__.py": "",
    "lab/nets.py": """\
import importlib, json
import lab_sizes
from . import blocks

def make():
    from .deep.late import DEPTH
    import not_installed
    importlib.import_module("lab_plugin")
""",
    "lab/blocks.py": "from lab import nets\nfrom lab_shared.names import NAME",
    "lab/deep/late.py": "from ..far import DEPTH",
    "lab/far.py": "DEPTH = 1",
    "lab_shared/names.py": "NAME = 1",
    "lab_sizes.py": "WIDTH = 1",
    "lab_plugin.py": "",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {**FILES, "lab/unused.py": ""}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("lab")]:
        del sys.modules[name]


def add(name, line):
    Path(name).write_text(f"{Path(name).read_text()}\n{line}\n")


@pytest.mark.parametrize("name", FILES)
def test_every_imported_module_counts_but_not_its_comments(name):
    before = code_digest("model", "lab.nets:make")
    add(name, "# A comment.")
    add("lab/unused.py", "MORE = 2")
    assert code_digest("model", "lab.nets:make") == before
    add(name, "MORE = 2")
    assert code_digest("model", "lab.nets:make") != before


def test_the_callable_counts_and_the_modules_name_does_not():
    for name in ("lab_a.py", "lab_b.py"):
        Path(name).write_text("def wide(): ...\ndef thin(): ...")
    assert code_digest("model", "lab_a:wide") == code_digest("model", "lab_b:wide")
    assert code_digest("model", "lab_a:wide") != code_digest("model", "lab_a:thin")


def test_a_process_that_imported_code_before_an_edit_claims_neither_version():
    old = running_code_digest("model", "lab.nets:make")
    assert old == code_digest("model", "lab.nets:make")
    add("lab_sizes.py", "WIDTH = 2")
    new = code_digest("model", "lab.nets:make")
    assert running_code_digest("model", "lab.nets:make") not in (old, new)


def test_an_installed_package_counts_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("dtfl_flower.config.user_code._LIBRARY_FOLDERS", {tmp_path.name})
    before = code_digest("model", "lab.nets:make")
    add("lab/far.py", "MORE = 2")
    assert code_digest("model", "lab.nets:make") != before


def test_a_long_chain_of_imports_is_followed_to_its_end():
    add("lab/far.py", "import link_0")
    for link in range(last := sys.getrecursionlimit()):
        Path(f"link_{link}.py").write_text(f"import link_{link + 1}")
    before = code_digest("model", "lab.nets:make")
    add(f"link_{last - 1}.py", "MORE = 2")
    assert code_digest("model", "lab.nets:make") != before
