"""Every Python file that a part runs is in its hash or is installed. Otherwise the part is refused."""

import importlib
import sys

import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.user_parts import project_files_of
from threatscope.user_code import installed
from threatscope.user_code.loading import load_part
from threatscope.user_code.sources import read_sources

from builders import own_part, write

START = "import importlib.util, pathlib, runpy, sys\nHERE = pathlib.Path(__file__).parent\n"
OUTSIDE = "sys.path.insert(0, str(HERE.parents[1] / 'outside'))"
UNSEEN = {"project/lib/unseen.py": "A = 1", "project/parts/unseen_sibling.py": "A = 1", "outside/unseen.py": "A = 1"}


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("unseen", "scoring", "weights_of"):
        sys.modules.pop(name, None)


def part_with(tmp_path, code, files=UNSEEN):
    write(tmp_path, files)
    return own_part(tmp_path / "project", "parts.m:f", {"parts/m.py": START + code})


@pytest.mark.parametrize(
    "code",
    [
        "sys.path.insert(0, str(HERE))\nimport scoring\ndef f(): return scoring.A",
        "sys.path.append(str(HERE))\ntry:\n from scoring import A\nexcept ImportError:\n A = 0\ndef f(): return A",
        "def f():\n sys.path.insert(0, str(HERE))\n import scoring\n return scoring.A",
    ],
)
def test_a_sibling_is_hashed_sent_and_reloaded(tmp_path, code):
    siblings = {"project/parts/scoring.py": "from weights_of import A", "project/parts/weights_of.py": "A = 1"}
    part = part_with(tmp_path, code, siblings)
    before = read_sources(part)
    assert project_files_of(part) == ["parts/m.py", "parts/scoring.py", "parts/weights_of.py"]
    assert set(before.libraries) <= sys.stdlib_module_names
    assert load_part(part)() == 1
    assert read_sources(part) == before
    write(tmp_path, {"project/parts/weights_of.py": "A = 2"})
    assert read_sources(part).sha256 != before.sha256
    assert load_part(part)() == 2


def test_two_siblings_of_one_name_are_refused(tmp_path):
    files = {"project/parts/scoring.py": "", "project/lib/scoring.py": "", "project/lib/other.py": "import scoring"}
    with pytest.raises(ThreatscopeError, match="`import scoring` may mean"):
        read_sources(part_with(tmp_path, "import scoring, lib.other\nf = 1", files))


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("importlib.import_module('parts.unseen_sibling')", "`import parts.unseen_sibling`"),
        ("sys.path.insert(0, str(HERE.parent / 'lib'))\nimport unseen", "`import lib.unseen`"),
        ("runpy.run_path(str(HERE / 'unseen_sibling.py'))", "`import parts.unseen_sibling`"),
        (
            "spec = importlib.util.spec_from_file_location('x', HERE / 'unseen_sibling.py')\n"
            "spec.loader.exec_module(importlib.util.module_from_spec(spec))",
            "`import parts.unseen_sibling`",
        ),
        (f"{OUTSIDE}\nimport unseen", "Move it into the project"),
        (f"{OUTSIDE}\ntry:\n import unseen\nexcept Exception:\n pass", "Move it into the project"),
        (f"{OUTSIDE}\ndef later():\n import unseen", "Move it into the project"),
    ],
)
def test_a_file_outside_the_hash_is_refused_on_every_load(tmp_path, code, advice):
    part = part_with(tmp_path, f"{code}\nf = 1")
    path_before = list(sys.path)
    for _ in range(2):
        with pytest.raises(ThreatscopeError, match=f"^some.key is parts.m:f. .*it loads .*unseen.*{advice}"):
            load_part(part)
    assert sys.path == path_before


def test_a_function_is_refused_when_it_reaches_for_such_a_file(tmp_path):
    function = load_part(part_with(tmp_path, f"def f():\n {OUTSIDE}\n import unseen"))
    with pytest.raises(ThreatscopeError, match=r"parts/m.py, line 5: it loads .*outside/unseen.py"):
        function()


@pytest.mark.parametrize("code", ["from unseen import A", "module = importlib.import_module('unseen')"])
def test_a_module_that_the_process_had_loaded_is_refused_unless_it_is_installed(tmp_path, monkeypatch, code):
    part = part_with(tmp_path, f"{code}\nf = 1")
    monkeypatch.syspath_prepend(tmp_path / "outside")
    importlib.import_module("unseen")
    with pytest.raises(ThreatscopeError, match="pip install FOLDER"):
        load_part(part)
    monkeypatch.setattr(installed, "_editable_folders", lambda: [tmp_path / "outside"])
    assert load_part(part) == 1


def test_libraries_and_a_missing_optional_one_are_allowed(tmp_path):
    code = "try:\n import absent\nexcept ImportError:\n f = importlib.import_module('polars.selectors').numeric"
    assert load_part(part_with(tmp_path, code)).__name__ == "numeric"
