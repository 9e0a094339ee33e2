"""KITTI: a text file per image, with rows of a class, three numbers, a box's corners in pixels, and 3D values."""

from threatscope.datasets.formats import text_files
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.values import is_model_score, parse_numbers

_IGNORED_REGION = "dontcare"


def recognises(tree: FileTree) -> bool:
    """Return whether the folder's text files have KITTI's rows."""
    return text_files.row_format(tree) == "kitti"


def read(tree: FileTree) -> Labels:
    """Read the 2D box of each row. The 3D values are passed over."""
    labels = Labels(tree)
    for file, image in labels.match_label_files(text_files.label_files(tree)):
        for line, fields in text_files.rows(tree, file):
            with labels.catch_malformed(file, image, "the row", line):
                shape = text_files.row_shape(fields)
                class_words = len(shape.rstrip("n"))
                if not text_files.ROWS["kitti"].fullmatch(shape):
                    raise ValueError("it should be a class and 14 numbers, or 15 with a score")
                name = " ".join(fields[:class_words])
                values = fields[class_words:]  # Truncation, occlusion, angle, 4 corners, 7 3D values, and a score.
                corners = parse_numbers(values[3:7])
                if name.lower() == _IGNORED_REGION:
                    labels.doubt_mark_without_box(file, f"a region is marked {name}", image, always=True)
                else:
                    predicted = any(map(is_model_score, values[14:]))
                    labels.add(image, Box(name, corners, file, line, predicted=predicted))
    labels.read_split_lists()
    if any(name.endswith("/label_2") for name in tree.folders):
        labels.warn_of_lossy_export("KITTI")
        labels.unlabel_blank_splits()
    return labels
