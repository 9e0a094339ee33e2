"""What the formats with a text file an image share: finding those files, and cutting their rows."""

import posixpath
import re
from collections.abc import Iterator

from threatscope.data.formats.labels import is_split_list
from threatscope.data.formats.tree import Tree, stem


def label_files(tree: Tree) -> list[str]:
    """Text files named like an image, or lying among such files."""
    texts = [name for name in tree.ending(".txt") if not is_split_list(tree, name)]
    folders = {posixpath.dirname(name) for name in texts if tree.has_image_for(name)}
    folders |= {
        folder
        for folder in set(map(posixpath.dirname, texts))
        if re.search(r"(?i)(^|/)labels(/|$)|_annotation$", folder)
    }
    other = re.compile(r"classes|labels|readme.*|licen[cs]e.*|notes?|trainval", re.IGNORECASE)
    return [
        name
        for name in texts
        if posixpath.dirname(name) in folders and (tree.has_image_for(name) or not other.fullmatch(stem(name)))
    ]


def rows(tree: Tree, file: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and fields. Commas part fields only where nothing else does."""
    for line, text in enumerate(tree.text(file).splitlines(), 1):
        fields = text.partition("#")[0].replace(";", " ").replace(", ", " ").split()
        if fields:
            yield line, fields if len(fields) > 1 else fields[0].split(",")


def first_row(tree: Tree) -> list[str] | None:
    """None without label files, and empty when all of them are."""
    files = [name for name in label_files(tree) if tree.has_image_for(name)]
    return next((fields for file in files for _, fields in rows(tree, file)), []) if files else None


def has_named_classes(fields: list[str]) -> bool:
    """Whether a row is OPIXray's and not YOLO's, which is all numbers."""
    return len(fields) >= 6 and fields[1][:1].isalpha() and fields[-1][:1].isdigit()
