"""Guesses whether a text in an unknown format holds labels. All texts here are in lower case."""

import re
from collections.abc import Iterable

from threatscope.config.names import words
from threatscope.datasets.formats.labels import SAYS_CLEAN

_NUMBER = r"\d{1,6}(?:\.\d{1,20})?"
_FOUR_NUMBERS = rf"(?<![\w.:/-]){_NUMBER}(?:[\s,;|\[\]()\"]{{1,80}}-?{_NUMBER}){{3}}(?![\w:/])"
_SHAPE_WORD = (
    r"(?<![a-z])(b?box(es)?|box2d|bndbox|bounding_?box|polygons?|points|vertices|coordinates|segmentation|rle"
    r"|encodedpixels|[xy]_?(min|max|center|centre)|[xy]1)(?![a-z])(?!\"?\s?:\s?(\[\s*\]|null))"
)
_COORDINATE_KEY = r"[\"'<]\s?(x|cx|left)[\"'>]|\b(x|cx|left)[:=]"
_SHAPES = re.compile(f"{_FOUR_NUMBERS}|{_SHAPE_WORD}|{_COORDINATE_KEY}")

_THREATS = {
    "threat", "weapon", "contraband", "prohibited", "positive", "gun", "pistol",
    "firearm", "knife", "knives", "blade", "scissors", "explosive", "handgun", "shotgun", "rifle", "revolver",
    "ammunition", "bullet", "grenade", "bomb", "dagger", "machete", "danger", "dangerous", "unsafe", "armed",
}  # fmt: skip
_LABEL_HEADINGS = {
    "label", "labels", "class", "classes", "category", "categories", "annotation", "annotations", "object", "objects",
    "tag", "tags", "target", "verdict",
}  # fmt: skip
# Datasets have these as context classes, and side tables have them as columns.
_SUBJECTS = {"person", "human", "body", "bag"}
_FILE_NAME = re.compile(r"(?<![\w/\\-])[\w/\\-]+\.[a-z]{3,4}\b")
_FIELD = re.compile(r"[^\"',;:<>|=/\\\t\r\n?\[\]{}]+")


class ThreatNames:
    """Finds the dataset's classes and common threats in a text, word by word. `no_gun` and `gun-free` name none."""

    def __init__(self, classes: Iterable[str], context: Iterable[str] = ()) -> None:
        names = {" ".join(words(name)) for name in [*_THREATS, *classes]}
        names -= {"", *_SUBJECTS, *(" ".join(words(name)) for name in context)}
        kept = sorted(name for name in names if not name.isdecimal() and not SAYS_CLEAN.fullmatch(name))
        name = rf"\b(?:{'|'.join(map(re.escape, kept))})(?:e?s)?\b"
        self._name = re.compile(name)
        self._denial = re.compile(
            rf"\b(?:no|non|not|without|false) (?:an? |any )?{name}(?: (?:or |nor )?{name})*|{name} (?:free|absent)\b"
        )

    def in_text(self, text: str) -> bool:
        """Return whether the text names a threat, other than in a file's name or in a denial."""
        phrases = (" ".join(words(field)) for field in set(_FIELD.findall(_FILE_NAME.sub("", text))))
        return any(self._name.search(self._denial.sub("", phrase)) for phrase in phrases)

    def is_threat(self, text: str) -> bool:
        """Return whether the whole text is the name of a threat."""
        return bool(self._name.fullmatch(" ".join(words(text))))

    def denies_threat(self, text: str) -> bool:
        """Return whether the whole text denies a threat, as `no gun` does."""
        return bool(self._denial.fullmatch(" ".join(words(text))))


def has_shapes(text: str) -> bool:
    """Return whether the text has four numbers in a row, or a word for a coordinate or an outline."""
    return bool(_SHAPES.search(text))


def has_label_heading(text: str) -> bool:
    """Return whether the text has a word such as `label` or `class`, other than in a file's name."""
    return not _LABEL_HEADINGS.isdisjoint(words(_FILE_NAME.sub("", text)))


def is_verdict_heading(heading: str) -> bool:
    """Return whether a value under this heading says what the whole image shows."""
    return bool(
        re.fullmatch(r"(image )?(choice|label|class|verdict|target)(e?s)?( name| id)?", " ".join(words(heading)))
    )


def says_clean(row: str) -> bool:
    """Return whether a whole cell of the row says that its image is clean.

    Pascal VOC's list for a class names every image, with -1 for those that lack it.
    """
    cells = [*_FIELD.findall(row), *row.split(maxsplit=1)[1:]]
    return any(SAYS_CLEAN.fullmatch(cell.strip()) for cell in cells) or row.rstrip().endswith(" -1")


def tokens(text: str) -> list[str]:
    """Return each cell or string of the text, and also each of its words, because a name may hold spaces or not."""
    result: list[str] = []
    for field in map(str.strip, _FIELD.findall(text)):
        if field:
            result += dict.fromkeys([*field.split(), field])
    return result
