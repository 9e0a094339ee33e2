"""Finds and splits the label files of the formats that have one text file per image, such as YOLO and KITTI."""

import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import is_split_list
from threatscope.io.file_names import stem

# Each format's row, in the letters of `row_shape`.
ROWS = {
    "dota": re.compile("n{8}w[nw]*"),
    "kitti": re.compile("w+n{14,15}"),
    "opixray": re.compile("[nw]w[nw]{0,4}n{4}"),
    "yolo": re.compile("n{2,}"),
}
_ROWS_TRIED = 20
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)


@lru_cache(maxsize=1)
def label_files(tree: FileTree) -> list[str]:
    """Return the text files that are named like an image, or that lie among such files or in a folder of labels."""
    texts = [name for name in tree.files_with_suffix(".txt") if not is_split_list(tree, name)]
    folders = {posixpath.dirname(name) for name in texts if tree.has_image_for(name)}
    folders |= {
        folder
        for folder in set(map(posixpath.dirname, texts))
        if re.search(r"(?i)(^|/)labels(/|$)|_annotation$|labeltxt$", folder)
    }
    not_labels = re.compile(r"classes|labels|readme.*|licen[cs]e.*|notes?|trainval", re.IGNORECASE)
    return [
        name
        for name in texts
        if posixpath.dirname(name) in folders and (tree.has_image_for(name) or not not_labels.fullmatch(stem(name)))
    ]


def rows(tree: FileTree, file: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and fields. A bare comma separates fields only in a row with no other separator."""
    for line, text in enumerate(tree.read_text(file).splitlines(), 1):
        fields = text.partition("#")[0].replace(";", " ").replace(", ", " ").split()
        if fields:
            yield line, fields if len(fields) > 1 else fields[0].split(",")


def row_shape(fields: list[str]) -> str:
    """Return a letter for each field: `n` for a number and `w` for a word."""
    return "".join("n" if _NUMBER.fullmatch(field) else "w" for field in fields)


@lru_cache(maxsize=1)
def row_format(tree: FileTree) -> str | None:
    """Return the format of the first row that fits one in ROWS, or None. Label files that are all empty are YOLO's."""
    files = [name for name in label_files(tree) if tree.has_image_for(name)]
    first_rows = list(islice((fields for file in files for _, fields in rows(tree, file)), _ROWS_TRIED))
    for shape in map(row_shape, first_rows):
        for name, pattern in ROWS.items():
            if pattern.fullmatch(shape):
                return name
    return "yolo" if files and not first_rows else None
