"""DOTA: a text file per image, with rows of four corners in pixels, a class and perhaps a `difficult` flag."""

from threatscope.datasets.formats import text_files
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.values import extent, is_model_score, parse_numbers

_HEADERS = ("imagesource:", "gsd:", "acquisition")


def recognises(tree: FileTree) -> bool:
    """Return whether the folder's text files have DOTA's rows."""
    return text_files.row_format(tree) == "dota"


def read(tree: FileTree) -> Labels:
    """Read the upright box around each row's four corners."""
    labels = Labels(tree)
    for file, image in labels.match_label_files(text_files.label_files(tree)):
        for line, fields in text_files.rows(tree, file):
            if fields[0].lower().startswith(_HEADERS):
                continue
            with labels.catch_malformed(file, image, "the row", line):
                labels.add(image, _parse_row(fields, file, line))
    labels.read_split_lists()
    return labels


def _parse_row(fields: list[str], file: str, line: int) -> Box:
    """Return a row's box. The class may have several words, and a flag and then a score may follow it."""
    if len(fields) < 9:
        raise ValueError(f"it has {len(fields)} fields, but should be `x1 y1 ... x4 y4 <class> <difficult>`")
    class_words = fields[8:]
    predicted = len(class_words) > 1 and is_model_score(class_words[-1])
    if predicted:
        class_words.pop()
    difficult = False
    if len(class_words) > 1 and class_words[-1].isdecimal():
        difficult = int(class_words.pop()) > 0
    xyxy = extent(parse_numbers(fields[:8]))
    return Box(" ".join(class_words), xyxy, file, line, difficult=difficult, predicted=predicted)
