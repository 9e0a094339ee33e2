"""Which edits change a code hash, on a small package that holds one case of each rule."""

import re

import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.pipeline.fingerprints.definitions import Definitions
from threatscope.pipeline.fingerprints.hashing import hash_code
from threatscope.pipeline.fingerprints.reachability import ReachedCode
from threatscope.pipeline.fingerprints.sources import SourceTree, Symbol

PACKAGE = '''
## toy/__init__.py
def __getattr__(name):
    return 28
## toy/stage.py
"""A stage."""
import logging
from functools import partial
from importlib import import_module
import numpy as np
import toy.tuning
from toy import geometry
from toy.geometry import Box, area
from toy.layers import Block, Reader, Settings
from toy.pages import render

logger = logging.getLogger(__name__)
LOW, HIGH = 1, 9

def run(values: list[int], settings):
    """Runs."""
    from toy.lazy import late
    total: int = 0
    for value in values:  # Each one.
        total += area(width=value, height=LOW)
    logger.info(f"total {total}")
    if total < 0:
        raise ValueError(f"{total} is below zero")
    if total > 99:
        raise KeyError("too-large")
    box = Box(total).grow(margin=2)
    squares = [item * item for item in values if item]
    first = min(values, key=lambda entry: -entry)
    scaled = partial(geometry.scale, factor=3)
    backend = import_module("toy.backend").build()
    shifted = geometry.shift(**settings)
    getattr(box, "by_name")()
    return np.mean(squares), box, first, scaled, backend, shifted, late(), Block(), Reader(), Settings(), render(box)
## toy/geometry.py
from dataclasses import dataclass
UNIT = 4
TABLE = {}
TABLE["key"] = 11

def area(width, height):
    return width * UNIT - height
def unused():
    return 12
def scale(factor, offset=1):
    return factor - offset
def shift(left, right):
    return left / right

@dataclass
class Box:
    side: int
    def grow(self, margin, least=0):
        self._grown = self.side + margin - least
        return self._grown
    def never_called(self):
        return 13
    def by_name(self):
        return 14
    def in_page(self):
        return 15
    def __len__(self):
        return 16
## toy/layers.py
from pydantic import BaseModel, Field, field_validator
from torch import nn
class Mixin:
    def extra_repr(self):
        return 17
class Block(Mixin, nn.Module):
    def __init__(self):
        self.conv = nn.Conv2d(3, 3, 1)
    def train(self, mode):
        return 18
class Reader:
    def read(self, size):
        return 19
class Inner(BaseModel):
    depth: int = 20
class Settings(BaseModel):
    rate: float = Field(gt=0)
    inner: "Inner"
    @field_validator("rate")
    def _check(cls, rate):
        return 21
## toy/lazy.py
def late():
    return 22
## toy/backend.py
def build():
    return 23
def not_looked_up():
    return 24
## toy/tuning.py
import cv2
import pillow_plugin
cv2.setNumThreads(25)
HANDLERS = []
def register(function):
    HANDLERS.append(function)
@register
def handler():
    return 26
## toy/unimported.py
import cv2
cv2.setNumThreads(27)
## toy/pages.py
def render(box):
    return open(__file__), box
## toy/pages.html
{% extends "base.html" %}
{# A remark. #}
<p>{{ box.in_page() }}</p>
## toy/base.html
<h1>Title</h1>
'''
AREA = "def area(width, height):\n    return width * UNIT - height\n"
GROW = PACKAGE[PACKAGE.index("    def grow") : PACKAGE.index("    def never_called")]


def hash_of(folder, text):
    for name, content in re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return hash_code(ReachedCode(Definitions(SourceTree({"toy": folder / "toy"})), [Symbol("toy.stage", "run")]))


def changes_hash(folder, replacements, package=PACKAGE):
    edited = package
    for old, new in replacements.items():
        assert old in edited
        edited = edited.replace(old, new)
    return hash_of(folder / "before", package) != hash_of(folder / "after", edited)


HARMLESS = {
    "comment": {"# Each one.": "# All."},
    "docstrings": {'"""Runs."""': "", '"""A stage."""': '"""Another."""'},
    "formatting": {"area(width=value, height=LOW)": "(area(\n width = value,\n height=LOW,\n))", '"key"': "'key'"},
    "annotations": {"values: list[int]": "values", "total: int": "total", "side: int": "side: float"},
    "log call": {'logger.info(f"total {total}")': 'if total:\n        logger.warning("%d", geometry.unused())'},
    "error's wording": {'f"{total} is below zero"': '"It is negative."'},
    "local": {"total": "subtotal", "squares": "powers", "item": "number", "entry": "candidate"},
    "parameter": {"values": "numbers"},
    "parameter that is passed by keyword": {"width": "breadth", "margin": "border"},
    "function": {"area": "surface"},
    "class": {"Box": "Square", "Block": "Layer"},
    "constant": {"UNIT": "STEP", "LOW": "LEAST"},
    "method": {"grow(": "enlarge("},
    "attribute": {"_grown": "larger"},
    "module": {"geometry": "shapes", "toy.backend": "toy.engine", "toy/backend": "toy/engine"},
    "module with effects": {"tuning": "aaa"},
    "style of import": {"import numpy as np": "from numpy import mean", "np.mean": "mean"},
    "import of a module for a name": {"area(width=value": "geometry.area(width=value"},
    "order of definitions": {AREA: "", "def shift": AREA + "def shift"},
    "order of methods": {GROW: "", "    def __len__": GROW + "    def __len__"},
    "move to another module": {
        AREA: "",
        "def late": "from .geometry import UNIT\n" + AREA + "def late",
        "import Box, area": "import Box\nfrom toy.lazy import area",
    },
    "split assignment": {"LOW, HIGH = 1, 9": "LOW = 1"},
    "function that is not reached": {"return 12": "return 0"},
    "method that is not reached": {"return 13": "return 0"},
    "function that is not looked up in a module": {"return 24": "return 0"},
    "effect of a module that is not imported": {"(27)": "(0)"},
    "template's comment": {"{# A remark. #}\n": ""},
}  # fmt: skip
HARMFUL = {
    "constant": {"UNIT = 4": "UNIT = 5"},
    "type of a constant": {"UNIT = 4": "UNIT = 4.0"},
    "operator": {"width * UNIT": "width + UNIT"},
    "default": {"offset=1": "offset=2"},
    "other variable": {"self.side + margin - least": "self.side + least - margin"},
    "other constant": {"height=LOW": "height=HIGH"},
    "swapped keywords": {"width=value, height=LOW": "height=value, width=LOW"},
    "other keyword of a method": {"grow(margin=2)": "grow(least=2)"},
    "swapped parameters": {AREA: "def area(height, width):\n    return height * UNIT - width\n"},
    "swapped parameters behind partial": {"factor, offset=1": "offset, factor=1", "factor - offset": "offset - factor"},
    "swapped parameters behind **": {"left, right": "right, left", "left / right": "right / left"},
    "indentation": {"    box = Box": "        box = Box"},
    "library's function": {"np.mean": "np.median"},
    "library behind an alias": {"import numpy as np": "import cupy as np"},
    "shadowed builtin": {"LOW, HIGH =": "min = max\nLOW, HIGH ="},
    "type of an error": {"ValueError": "TypeError"},
    "code in an error": {"too-large": "too-small"},
    "assignment in a log call": {'logger.info(f"total {total}")': "logger.info(total := 0)"},
    "call that only looks like logging": {"logging.getLogger(__name__)": "np"},
    "effect on a table": {"= 11": "= 0"},
    "method that is named in a string": {"return 14": "return 0"},
    "name of a method that a string names": {"def by_name": "def renamed"},
    "method that a template calls": {"return 15": "return 0"},
    "special method": {"return 16": "return 0"},
    "mixin of a library's class": {"return 17": "return 0"},
    "override": {"return 18": "return 0"},
    "name of an override": {"def train": "def fit"},
    "name of a layer, which is in the weights": {"self.conv": "self.first"},
    "method of a file-like object": {"return 19": "return 0"},
    "model in a quoted annotation": {"= 20": "= 0"},
    "validator": {"return 21": "return 0"},
    "pydantic's annotation": {"rate: float": "rate: int"},
    "name of a field": {"side": "edge"},
    "lazy import": {"return 22": "return 0"},
    "module that is imported by name": {"return 23": "return 0"},
    "effect of an imported module": {"(25)": "(0)"},
    "import for its effect": {"import pillow_plugin\n": ""},
    "registered function": {"return 26": "return 0"},
    "template": {"<p>": "<p>Total: "},
    "template that is extended": {"Title": "Heading"},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_edit_keeps_the_hash(tmp_path, name):
    assert not changes_hash(tmp_path, HARMLESS[name])


@pytest.mark.parametrize("name", HARMFUL)
def test_an_edit_that_could_change_a_result_changes_the_hash(tmp_path, name):
    assert changes_hash(tmp_path, HARMFUL[name])


@pytest.mark.parametrize(
    ("lookup", "edit"),
    [
        ('getattr(box, f"never_{first}")()', {"return 13": "return 0"}),
        ('import_module(f"toy.{first}")', {"(27)": "(0)"}),
        ("globals()[first]", {"LOW, HIGH = 1, 9": "LOW, HIGH = 1, 8"}),
        ("toy.exported", {"return 28": "return 0"}),
        ("vars(box)", {"_grown": "larger"}),
    ],
)
def test_a_computed_name_reaches_all_that_it_could_mean(tmp_path, lookup, edit):
    assert changes_hash(tmp_path, edit, PACKAGE.replace('getattr(box, "by_name")()', lookup))


EFFECTS_ON_IMPORT = {
    "unused assignment": "_PREVIOUS = cv2.setUseOptimized(False)",
    "annotated assignment": "_PREVIOUS: object = [cv2.setUseOptimized(False)]",
    "argument of a pure call": "_PREVIOUS = str(cv2.setUseOptimized(False))",
    "method of a table": "_REMOVED = HANDLERS.pop()",
    "our function": "def tune():\n    return cv2.setUseOptimized(False)\n_PREVIOUS = tune()",
    "our function that stores": "def tune():\n    cv2.LIMIT = 1\n_PREVIOUS = tune()",
    "our constructor": "class Tuner:\n    def __init__(self):\n        cv2.setUseOptimized(False)\n_TUNER = Tuner()",
    "default of a parameter": "def tune(previous=cv2.setUseOptimized(False)): ...",
    "body of a class": "class Tuner:\n    previous = cv2.setUseOptimized(False)",
    "library's decorator": "import atexit\n@atexit.register\ndef tidy(): ...",
    "metaclass": "class Tuner(metaclass=cv2.Registered): ...",
    "library's base class": "class Tuner(cv2.Codec): ...",
    "our base class": "class Base:\n    def __init_subclass__(cls): ...\nclass Tuner(Base): ...",
    "name from a plug-in": "from pillow_heif import HeifImagePlugin  # noqa",
    "plug-in that a comment names": "import pillow_avif  # pillow_avif replaces the codec",
    "plug-in under an alias": "import pillow_avif as _codec",
    "plug-in that other code uses": "import pillow_avif\ndef version():\n    return pillow_avif.__version__",
    "unused name of a listed library": "from PIL import AvifImagePlugin  # AvifImagePlugin registers itself",
    "unused module of a library in use": "import cv2.gapi",
}
NO_EFFECTS_ON_IMPORT = {
    "pattern": "import re\n_WORD = re.compile('a'.upper())",
    "our function": "def double(value):\n    return [value] * 2\n_PAIR = double(1)",
    "our class": "from toy.geometry import Box\n_BOX = Box(1)",
    "settings": "from pydantic import BaseModel, Field\nclass Low(BaseModel):\n    pd: int = Field(1)\n_LOW = Low()",
    "function for later": "_LATER = lambda: cv2.setUseOptimized(False)",
    "listed library that other code uses": "import torch\ndef version():\n    return torch.__version__",
}


@pytest.mark.parametrize("name", EFFECTS_ON_IMPORT)
def test_an_effect_on_import_counts_though_no_stage_uses_its_value(tmp_path, name):
    assert changes_hash(tmp_path, {"HANDLERS = []\n": f"HANDLERS = []\n{EFFECTS_ON_IMPORT[name]}\n"})


@pytest.mark.parametrize("name", NO_EFFECTS_ON_IMPORT)
def test_an_unused_value_that_is_made_without_an_effect_does_not_count(tmp_path, name):
    assert not changes_hash(tmp_path, {"HANDLERS = []\n": f"HANDLERS = []\n{NO_EFFECTS_ON_IMPORT[name]}\n"})


def test_a_plug_in_that_a_function_imports_counts(tmp_path):
    assert changes_hash(tmp_path, {"    return 22": "    import pillow_avif\n    return 22"})


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ('lines = [explain(key) for key in "ab"]; raise ValueError("\\n".join(lines))', False),
        ('advice = explain(1); message = f"Stopped. {advice}"; raise ValueError(message)', False),
        ('return ValueError(f"Stopped. {explain(1)}")', False),
        ("code = explain(1); raise ValueError(code)", True),
        ('advice = explain(1); raise ValueError(f"Stopped. {advice}", advice)', True),
        ('advice = open(explain(1), "w"); raise ValueError(f"Stopped. {advice}")', True),
        ('advice = explain(1); print(advice); raise ValueError(f"Stopped. {advice}")', True),
        ('try:\n        text = explain(1); raise ValueError(f"Bad {text}")\n    finally:\n        return text', True),
        ('return str(f"Stopped. {explain(1)}")', True),
    ],
)
def test_a_function_does_not_count_if_its_value_only_becomes_a_message(tmp_path, body, counts):
    package = PACKAGE.replace("    return 22", f'    {body}\ndef explain(key):\n    return f"{{key}} is missing."')
    assert changes_hash(tmp_path, {"is missing.": "is absent."}, package) == counts


def test_a_star_import_is_refused(tmp_path):
    with pytest.raises(ThreatscopeError, match=r"stage.py, line \d+: `import \*` hides"):
        hash_of(tmp_path, PACKAGE.replace("import Box, area", "import *"))


def test_the_hash_is_the_same_on_every_version_of_python(tmp_path):
    """The value was taken on Python 3.11. A change to it reruns every stage of every project."""
    package = PACKAGE.replace("LOW, HIGH = 1, 9", "LOW = f'{1:>{2}}{3!r}' 'é' f'{4=}{5:}', b'x', 1e-3, ..., {**{}}")
    assert hash_of(tmp_path, package) == "5c7fe14dfde69ee2561f108d9485bf805bf6d0d7241fd4627d0171451067ddf2"
