"""What the dataset report tells its reader."""

import ast
import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from threatscope import datasets
from threatscope.datasets.validation.advice import ADVICE
from threatscope.datasets.validation.rules import CLASS_RATIO_RULE, DERIVED_RULES, FILE_RULES, RAW_RULES

from builders import voc, write

GUN, PERSON = ("gun", 10, 10, 40, 40), ("person", 5, 5, 90, 70)


@pytest.fixture
def report(tmp_path, cli):
    """The page for images that are given as name: (picture's seed, boxes...). A seed alone has no labels."""

    def run(images, *options):
        files = {}
        for name, spec in images.items():
            files[f"{name}.png"] = spec if isinstance(spec, int) else spec[0]
            if not isinstance(spec, int):
                files[f"{name}.xml"] = voc(*spec[1:])
        cli("check", write(tmp_path / "scans", files), "--report", tmp_path / "report.html", *options)
        return BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")

    return run


def rules_in_the_code():
    """Return the names of the declared rules, and the first argument of each call that makes a finding."""
    names = {rule.name for rule in (*RAW_RULES, *DERIVED_RULES, CLASS_RATIO_RULE)} | FILE_RULES
    for path in Path(datasets.__file__).parent.rglob("*.py"):
        source = path.read_text()
        for call in ast.walk(ast.parse(source)):
            if isinstance(call, ast.Call) and re.search(r"(Finding|report|doubt|_finding)$", ast.unparse(call.func)):
                texts = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
                names |= {text for text in texts[:1] if re.fullmatch("[a-z-]+", str(text))}
        names |= set(re.findall(r'\brule ==? (?:.* or )?"([a-z-]+)"', source))
    return names - {"error", "warning", "info"}


def test_every_rule_has_its_advice_and_its_row_in_the_manual():
    assert rules_in_the_code() == set(ADVICE)
    manual = (Path(__file__).parents[2] / "docs" / "data.md").read_text()
    assert [rule for rule in ADVICE if f"`{rule}`" not in manual] == []


@pytest.mark.parametrize(
    ("images", "style", "headline"),
    [
        ({"a": (1, GUN), "b": (2,)}, "pass", "Fit to train on: no errors and no warnings"),
        ({"a": (1, GUN), "b": (2,), "c": 3, "d": 4}, "caution", "No errors, but 2 warnings to look at"),
        ({"a": (1, GUN), "b": (2,), "c": 3, "d": 4, "e": 5}, "fail", "Most images are unlabelled (3 of 5): 3 warnings"),
        ({"a": (1, GUN), "b": (2,), "c": (3, ("gun", 40, 40, 10, 50))}, "fail", "1 error to mend, and 0 warnings"),
    ],
)
def test_the_banner_counts_warnings_and_is_green_only_without_any(report, images, style, headline):
    banner = report(images).select_one(".verdict")
    assert (banner["class"][1], banner.strong.text) == (style, headline)


def test_it_warns_that_pfa_needs_clean_images_and_says_what_to_do(report):
    page = report({"a": (1, GUN, PERSON), "b": (2, GUN)}, "--context", "person")
    assert page.select_one("#warning-no-clean-images + p").text == f"What to do: {ADVICE['no-clean-images']}"
    assert "1 warning to" in page.select_one(".verdict").text


def red_pixels(image):
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))), int)
    return (pixels[30, 35:115, 0] - pixels[30, 35:115, 1] > 90).mean()  # Along the top of GUN's box.


def test_copies_that_disagree_are_shown_in_pairs_with_the_gravest_first(report):
    images = {
        "a1": (1, GUN, PERSON),
        "a2": (1, GUN, ("person", 5, 5, 93, 70)),
        "b1": (2, GUN, PERSON),
        "b2": (2, GUN),
        "c1": (3, GUN),
        "c2": (3, ("gun", 10, 10, 50, 40)),
        "d1": (4, GUN),
        "d2": (4, ("knife", *GUN[1:])),
        "e1": (5, PERSON),
        "e2 <b>": (5, GUN, PERSON),
    }
    pairs = report(images, "--context", "person").select(".pair")
    assert [([name.text for name in pair.select("figcaption > b")], pair.p.text) for pair in pairs] == [
        (["e2 <b>.png", "e1.png"], "Clean against threat: one is clean, and the other has 1 gun."),
        (["d2.png", "d1.png"], "Other threats: 1 knife against 1 gun."),
        (["c2.png", "c1.png"], "A gun box differs by 10% of the image's side."),
        (["b2.png", "b1.png"], "Only the context differs: 1 gun against 1 gun, 1 person."),
        (["a2.png", "a1.png"], "The threats agree. A person box differs by 3% of the image's side."),
    ]
    assert red_pixels(pairs[0].img) > 0.9 > 0.1 > red_pixels(pairs[-1].img)
