"""OPIXray and HiXray: a text file per image, with rows of `<image> <class> x1 y1 x2 y2` in pixels."""

import re

from threatscope.datasets.formats import text_files
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.values import parse_numbers
from threatscope.io.file_names import stem


def recognises(tree: FileTree) -> bool:
    """Return whether the folder's text files have OPIXray's rows."""
    return text_files.row_format(tree) == "opixray"


def read(tree: FileTree) -> Labels:
    """Read the boxes, and OPIXray's lists of occlusion levels as the slice `occlusion`."""
    labels = Labels(tree)
    for file, image in labels.match_label_files(text_files.label_files(tree)):
        for line, fields in text_files.rows(tree, file):
            try:
                if len(fields) < 6:
                    raise ValueError(f"{len(fields)} fields, but a row is `<image> <class> x1 y1 x2 y2`")
                # The first field is often another image's name.
                labels.entries[image].boxes.append(Box(" ".join(fields[1:-4]), parse_numbers(fields[-4:]), file, line))
            except ValueError as error:
                labels.report_bad_label(file, f"{error}. Correct the line.", image, line)
    for file in tree.files_with_suffix(".txt"):
        if re.fullmatch(r"(train|test)_(knife|name)", stem(file), re.IGNORECASE):
            labels.used_files.add(file)  # A list of the split's images, which their folder tells too.
        if level := re.fullmatch(r"test_knife-(\d)", stem(file), re.IGNORECASE):
            labels.slices = ["occlusion"]
            for image in labels.read_image_list(file):
                labels.entries[image].add_attributes([("occlusion", level[1])])
    return labels
