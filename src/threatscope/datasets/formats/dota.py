"""DOTA: a text file an image, with rows of four corners in pixels, a class and perhaps a flag for difficult objects."""

from threatscope.datasets.formats import text_files
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.labels import Box, Labels, extent, is_model_score, parse_numbers

_HEADERS = ("imagesource:", "gsd:", "acquisition")


def recognises(tree: FileTree) -> bool:
    return text_files.row_format(tree) == "dota"


def read(tree: FileTree) -> Labels:
    labels = Labels(tree)
    for file, image in labels.one_file_each(text_files.label_files(tree)):
        for line, fields in text_files.rows(tree, file):
            if fields[0].lower().startswith(_HEADERS):
                continue
            with labels.reporting_faults(file, image, "the row", line):
                if len(fields) < 9:
                    raise ValueError(
                        f"it has {len(fields)} fields, but should be `x1 y1 ... x4 y4 <class> <difficult>`"
                    )
                name = fields[8:]
                predicted = len(name) > 1 and is_model_score(name[-1])
                if predicted:
                    name.pop()
                difficult = len(name) > 1 and name[-1].isdecimal() and int(name.pop()) > 0
                box = Box(" ".join(name), extent(parse_numbers(fields[:8])), file, line)
                labels.add(image, box._replace(difficult=difficult, predicted=predicted))
    labels.take_split_lists()
    return labels
