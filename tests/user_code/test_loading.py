"""One loader finds, hashes and imports users' parts, and its errors name the key, the file and the line."""

import re
import sys

import pytest
from hypothesis import given, strategies

from threatscope.config.params import ModelSettings
from threatscope.config.parts import Part
from threatscope.core.errors import ThreatscopeError
from threatscope.user_code.augmentations import load_augmentation
from threatscope.user_code.loading import load_part
from threatscope.user_code.metrics import load_metric
from threatscope.user_code.sources import read_sources

from builders import own_part, write

FILES = {
    "parts/thing.py": "from . import helper\n\ndef thing():\n import deep.inner\n return helper.A + deep.inner.B\n",
    "parts/helper.py": "A = 1\n",
    "deep/__init__.py": "",
    "deep/inner.py": "import numpy\nB = 10\nif __name__ == '__main__':\n    import script\n",
    "script.py": "raise SystemExit\n",
}


@pytest.mark.parametrize("path", ["parts.thing:thing", "parts.thing.thing"])
def test_a_part_is_its_module_and_the_projects_modules_that_it_imports(tmp_path, path):
    part = own_part(tmp_path, path, FILES)
    sources = read_sources(part)
    assert list(sources.files) == ["deep", "deep.inner", "parts.helper", "parts.thing"]
    assert sources.libraries == ["numpy"]
    assert load_part(part)() == 11
    assert str(tmp_path) not in sys.path
    assert not list(tmp_path.rglob("__pycache__"))


def test_an_edit_changes_the_hash_and_what_runs_but_a_comment_does_not(tmp_path):
    part = own_part(tmp_path, "parts.thing:thing", FILES)
    before = read_sources(part).sha256
    assert load_part(part)() == 11
    write(tmp_path, {"parts/helper.py": '"""Words."""\n\n# More words.\nA   = (1)\n', "script.py": "x = 1"})
    assert read_sources(part).sha256 == before
    write(tmp_path, {"parts/helper.py": "A = 2\n"})
    assert read_sources(part).sha256 != before
    assert load_part(part)() == 12


def test_two_parts_that_share_a_module_both_see_its_edit(tmp_path):
    files = {"first.py": "from shared import A", "second.py": "from shared import A", "shared.py": "A = 1"}
    parts = [own_part(tmp_path, f"{name}:A", files) for name in ("first", "second")]
    assert [load_part(part) for part in parts] == [1, 1]
    write(tmp_path, {"shared.py": "A = 2"})
    assert [load_part(part) for part in parts] == [2, 2]


def test_two_projects_in_one_process_keep_their_own_code(tmp_path):
    first = own_part(tmp_path / "a", "parts.x:A", {"parts/__init__.py": "", "parts/x.py": "A = 1"})
    second = own_part(tmp_path / "b", "parts.x:A", {"parts/x.py": "A = 2"})
    assert [load_part(part) for part in (first, second, first)] == [1, 2, 1]


def test_an_installed_package_counts_by_name_unless_it_is_editable(tmp_path, monkeypatch):
    installed = read_sources(own_part(tmp_path, "polars.selectors:numeric"))
    assert (installed.files, installed.libraries) == ({}, ["polars"])
    monkeypatch.syspath_prepend(write(tmp_path / "elsewhere", {"ours/__init__.py": "", "ours/x.py": "A = 3"}))
    part = own_part(tmp_path / "project", "ours.x:A")
    assert list(read_sources(part).files) == ["ours", "ours.x"]
    assert load_part(part) == 3


@pytest.mark.parametrize(
    ("load", "code", "message"),
    [
        (load_part, None, "There is no parts/x.py in"),
        (load_part, "g = 1", "parts/x.py: it defines no f. It has g."),
        (load_part, "\ndef f(:", "parts/x.py, line 2: this is not valid Python"),
        (load_part, "\nimport absent\nf = 1", "parts/x.py, line 2: ModuleNotFoundError: No module named 'absent'"),
        (load_metric, "\nf = 1", "parts/x.py, line 2: a metric must be a function"),
        (load_metric, "def f(a): ...", "line 1: it is called with (images, truth, predictions)"),
        (load_augmentation, "f = [1]", "line 1: this gives a list"),
        (load_augmentation, "def f(image): ...", "line 1: it is called with (image, boxes, classes, rng)"),
    ],
)
def test_an_error_names_the_key_the_file_and_the_line(tmp_path, load, code, message):
    part = own_part(tmp_path, "parts.x:f", {"parts/x.py": code} if code else {})
    with pytest.raises(ThreatscopeError, match=f"^some.key is parts.x:f. .*{re.escape(message)}"):
        load(part)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("[-1, 1, Conv]", "Write it as"),
        ("[-1, 1, Conv, 64, 3]", "Write it as"),
        ("{from: -1}", "Write it as"),
        ("[-1, 1, C2f, [64, no]]", "Write True or False in place of no"),
    ],
)
def test_a_wrong_layer_of_a_model_yaml_is_named(tmp_path, layer, message):
    layout = f"backbone: [[-1, 1, Conv, [8]], {layer}]\nhead: [[[0], 1, Detect, [nc]]]"
    with pytest.raises(ThreatscopeError, match=f"mine.yaml: entry 2 of `backbone` is .*{message}"):
        read_sources(own_part(tmp_path, "mine.yaml", {"mine.yaml": layout}))


def test_a_part_that_was_only_parsed_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, {"marking.py": "raise SystemExit\nf = 1"}))
    with pytest.raises(ThreatscopeError, match="is not loaded"):
        load_part(Part.parse("marking:f", "bundle.json"))
    with pytest.raises(ThreatscopeError, match="_folder is not a setting"):
        Part.parse({"path": "marking:f", "_folder": str(tmp_path)}, "bundle.json")


@given(strategies.text("ab1._:/ ", max_size=8))
def test_a_path_is_refused_or_is_made_of_names(path):
    try:
        module, name = Part.parse(path, "params.yaml").module_and_name
    except ThreatscopeError as error:
        assert "no import path" in str(error)
    else:
        assert all(word.isidentifier() for word in [*module.split("."), name])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"network": "parts/tiny.py:Net"}}, "train.network.path: .* write parts.tiny:TinyNet"),
        ({"train": {"network": "../mine.yaml"}}, "must lie in the project"),
        ({"train": {"switches": {"attention": True}}}, "switches edit the built-in networks"),
        ({"train": {"network": "yolo11", "switches": {"p2": True}}}, "p2 can be switched on yolov8, yolo26 only"),
        ({"package": {"runtime": "torch"}}, "served from its graph"),
        ({"package": {"runtime": "cuda"}}, "served from its graph"),
        ({"gate": {"floors": {"metrics": {"mine": 0.5}}}}, "has mine, but evaluate.metrics has none"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    train = {"dataset": "d", "data": "split", "pixels": "original", "network": "a:B"} | changes.get("train", {})
    with pytest.raises(ThreatscopeError, match=message):
        ModelSettings.parse({"package": {}, "evaluate": {}, "gate": {}} | changes | {"train": train}, "params.yaml")
