"""Signs that a text in a format that we do not know holds labels. All texts here are in lower case."""

import re
from collections.abc import Collection

from threatscope.data.formats.labels import SAYS_CLEAN
from threatscope.data.formats.tree import words

_NUMBER = r"\d{1,6}(?:\.\d{1,20})?"
_FOUR_NUMBERS = rf"(?<![\w.:/-]){_NUMBER}(?:[\s,;|\[\]()\"]{{1,80}}-?{_NUMBER}){{3}}(?![\w:/])"
_SHAPE_WORD = (
    r"(?<![a-z])(b?box(es)?|box2d|bndbox|bounding_?box|polygons?|points|vertices|coordinates|segmentation|rle"
    r"|encodedpixels|[xy]_?(min|max|center|centre)|[xy]1)(?![a-z])(?!\"?\s?:\s?(\[\s*\]|null))"
)
_COORDINATE_KEY = r"[\"'<]\s?(x|cx|left)[\"'>]|\b(x|cx|left)[:=]"
_SHAPES = re.compile(f"{_FOUR_NUMBERS}|{_SHAPE_WORD}|{_COORDINATE_KEY}")

_THREATS = {
    "threat", "threats", "weapon", "weapons", "contraband", "prohibited", "positive", "gun", "guns", "pistol",
    "firearm", "knife", "knives", "blade", "scissors", "explosive",
}  # fmt: skip
_LABEL_HEADINGS = {
    "label", "labels", "class", "classes", "category", "categories", "annotation", "annotations", "object", "objects",
    "tag", "tags", "target",
}  # fmt: skip
# Datasets have these as context classes, and side tables have them as columns.
_SUBJECTS = {"person", "human", "body", "bag"}
_FILE_NAME = re.compile(r"(?<![\w/\\-])[\w/\\-]+\.[a-z]{3,4}\b")
_FIELD = re.compile(r"[^\"',;:<>|=/\\\t\r\n?\[\]{}]+")


def has_shapes(text: str) -> bool:
    """Whether there are four numbers in a row, or a word for a coordinate or an outline."""
    return bool(_SHAPES.search(text))


def has_label_heading(text: str) -> bool:
    return not _LABEL_HEADINGS.isdisjoint(words(_FILE_NAME.sub("", text)))


def names_a_threat(text: str, classes: Collection[str]) -> bool:
    """Whether it names one of the dataset's `classes` or a common threat, other than in a file's name."""
    text = SAYS_CLEAN.sub("", _FILE_NAME.sub("", text))
    return any(is_a_threat(token, classes) for token in {*tokens(text), *words(text)})


def is_a_threat(name: str, classes: Collection[str]) -> bool:
    """Whether the whole of `name` is one of the dataset's `classes` or a common threat."""
    return name in _THREATS or (name in classes and name not in _SUBJECTS and not name.isdecimal())


def says_clean(row: str) -> bool:
    """Pascal VOC's lists of a class name every image, with -1 for those that lack the class."""
    return bool(SAYS_CLEAN.search(row)) or row.rstrip().endswith(" -1")


def tokens(text: str) -> list[str]:
    """Each cell or string, and also each of its words, because a name may or may not hold spaces."""
    fields = [field.strip() for field in _FIELD.findall(text)]
    return [token for field in fields if field for token in dict.fromkeys([*field.split(), field])]
