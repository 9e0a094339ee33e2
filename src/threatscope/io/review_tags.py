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
# A tag's 16 hexadecimal digits are four hashes, in this order.
_CORNER_DIGITS = 6  # The corners of the model's boxes.
_CLASS_DIGITS = 3  # The boxes with their classes.
_SIZE_DIGITS = 3  # The image's width and height.
_FILE_DIGITS = 4  # The file's bytes.
_LABEL_DIGITS = _CORNER_DIGITS + _CLASS_DIGITS
_BY_A_PERSON = "0" * (_LABEL_DIGITS + _SIZE_DIGITS + _FILE_DIGITS)  # The tag of labels that a person checked.


def add_tag(name: str, labels: Labels | None, size_wh: tuple[int, int], sha256: str) -> str:
    """Return the file name with the tag for the model's `labels` on this image, in place of any earlier tag.

    `labels` is None if a person has corrected or confirmed them. `sha256` is the hash of the image's file.
    """
    stem, suffix = posixpath.splitext(remove_tag(name))
    tag = _BY_A_PERSON if labels is None else labels_hash(labels) + _size_hash(size_wh) + sha256[:_FILE_DIGITS]
    return f"{stem}_review-{tag}{suffix}"


def remove_tag(name: str) -> str:
    """Return the file name without its review tag."""
    return re.sub(TAG, "", name)


def has_tag(name: str) -> bool:
    """Return whether the file name has a review tag."""
    return _read_tag(name) is not None


def matches_tag(name: str, labels: Labels, compare_classes: bool = True) -> bool:
    """Return whether `labels` are the ones that the image was tagged with, to the nearest pixel."""
    tag = _read_tag(name)
    digits = _CORNER_DIGITS + (_CLASS_DIGITS if compare_classes else 0)
    return tag is not None and tag[:digits] == labels_hash(labels)[:digits]


def is_altered(name: str, size_wh: tuple[int, int], sha256: str | None) -> bool:
    """Return whether the image has changed since it was tagged, in which case other boxes are no sign of a correction.

    Without the file's `sha256`, only its size in pixels is compared.
    """
    tag = _read_tag(name)
    if tag is None or tag == _BY_A_PERSON:
        return False
    return not tag[_LABEL_DIGITS:].startswith(_size_hash(size_wh) + (sha256 or "")[:_FILE_DIGITS])


def _read_tag(name: str) -> str | None:
    match = re.search(TAG, posixpath.basename(name))
    return match[1].lower() if match else None


def labels_hash(labels: Labels) -> str:
    """Return the first 9 digits of a tag: a hash of the boxes' corners, then one of the boxes with their classes.

    The two are apart so that a class can be renamed without the boxes seeming changed.
    """
    boxes = {(tuple(round(corner) for corner in xyxy), name.casefold()) for name, xyxy in labels}
    corners = sorted({xyxy for xyxy, _ in boxes})
    return _hash(corners)[:_CORNER_DIGITS] + _hash(sorted(boxes))[:_CLASS_DIGITS]


def _size_hash(size_wh: tuple[int, int]) -> str:
    return _hash([int(side) for side in size_wh])[:_SIZE_DIGITS]


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
