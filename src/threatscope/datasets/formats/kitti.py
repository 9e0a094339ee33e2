"""KITTI: a text file an image, with rows of a class, three numbers, a box's corners in pixels, and 3D values."""

from threatscope.datasets.formats import text_files
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import Box, Labels, is_model_score, parse_numbers

_IGNORED_REGION = "dontcare"


def recognises(tree: FileTree) -> bool:
    return text_files.row_format(tree) == "kitti"


def read(tree: FileTree) -> Labels:
    labels = Labels(tree)
    for file, image in labels.one_file_each(text_files.label_files(tree)):
        for line, fields in text_files.rows(tree, file):
            with labels.reporting_faults(file, image, "the row", line):
                shape = text_files.row_shape(fields)
                words = len(shape.rstrip("n"))
                if not text_files.ROWS["kitti"].fullmatch(shape):
                    raise ValueError("it should be a class and 14 numbers, or 15 with a score")
                name, corners = " ".join(fields[:words]), parse_numbers(fields[words + 3 : words + 7])
                if name.lower() == _IGNORED_REGION:
                    labels.no_box(file, f"a region is marked {name}", image, always=True)
                else:
                    predicted = any(map(is_model_score, fields[words + 14 :]))
                    labels.add(image, Box(name, corners, file, line, predicted=predicted))
    labels.take_split_lists()
    if any(name.endswith("/label_2") for name in tree.folders):
        labels.warn_of_lossy_export("KITTI")
        labels.unlabel_blank_splits()
    return labels
