"""The tag in the name of a review set's image, such as `bag_review-5d41402abc4b2a76.png`.

Labelling tools keep an image's name, and little else that we could write. The tag says that a model chose the image.
It is also a hash of the model's boxes, so whoever reads the labels later can tell whether anyone changed them.
A resize or a flip changes the boxes too, so the tag ends in a hash of the image that they were drawn on.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Sequence

Labels = Iterable[tuple[str, Sequence[float]]]  # Each box's class, and its corners (x1, y1, x2, y2) in pixels.

TAG = r"(?i)_review-([0-9a-f]{16})"
_CORNER_DIGITS, _CLASS_DIGITS, _SIZE_DIGITS, _FILE_DIGITS = 6, 3, 3, 4
_LABEL_DIGITS = _CORNER_DIGITS + _CLASS_DIGITS
_BY_A_PERSON = "0" * (_LABEL_DIGITS + _SIZE_DIGITS + _FILE_DIGITS)


def add_tag(name: str, labels: Labels | None, size_wh: tuple[int, int], sha256: str) -> str:
    """The file name with the tag for the model's `labels` on this image, in place of any earlier tag.

    `labels` is None if a person has corrected or confirmed them.
    """
    stem, suffix = posixpath.splitext(remove_tag(name))
    tag = _BY_A_PERSON if labels is None else labels_hash(labels) + _size_hash(size_wh) + sha256[:_FILE_DIGITS]
    return f"{stem}_review-{tag}{suffix}"


def remove_tag(name: str) -> str:
    return re.sub(TAG, "", name)


def has_tag(name: str) -> bool:
    return _tag_of(name) is not None


def matches_tag(name: str, labels: Labels, compare_classes: bool = True) -> bool:
    """Whether these are the labels that the image was tagged with, to the nearest pixel."""
    tag = _tag_of(name)
    digits = _CORNER_DIGITS + (_CLASS_DIGITS if compare_classes else 0)
    return tag is not None and tag[:digits] == labels_hash(labels)[:digits]


def is_altered(name: str, size_wh: tuple[int, int], sha256: str | None) -> bool:
    """Whether this is not the file that was tagged, so that other boxes are no sign of a correction.

    Without the file's `sha256`, only its size in pixels can tell.
    """
    tag = _tag_of(name)
    if tag is None or tag == _BY_A_PERSON:
        return False
    return not tag[_LABEL_DIGITS:].startswith(_size_hash(size_wh) + (sha256 or "")[:_FILE_DIGITS])


def _tag_of(name: str) -> str | None:
    found = re.search(TAG, posixpath.basename(name))
    return found[1].lower() if found else None


def labels_hash(labels: Labels) -> str:
    """The corners and the classes are hashed apart, so that a class can be renamed without anything seeming changed."""
    boxes = {(tuple(round(corner) for corner in xyxy), name.casefold()) for name, xyxy in labels}
    corners = sorted({xyxy for xyxy, _ in boxes})
    return _hashed(corners)[:_CORNER_DIGITS] + _hashed(sorted(boxes))[:_CLASS_DIGITS]


def _size_hash(size_wh: tuple[int, int]) -> str:
    return _hashed([int(side) for side in size_wh])[:_SIZE_DIGITS]


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
