"""SIXray: VOC for the bags with threats (P*), and no file at all for the clean ones (N*)."""

import re

from threatscope.datasets.formats import voc
from threatscope.datasets.formats.file_tree import FileTree, parse_split_name
from threatscope.datasets.formats.labels import Labels
from threatscope.datasets.formats.sheets import open_sheet
from threatscope.io.file_names import stem


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has SIXray's folders, and only images that are named as SIXray's are."""
    # Calling a bag clean on its name alone needs more evidence than the names: the authors' own folders.
    has_sixray_folders = any(re.search(r"(^|/)(jpegimage|imageset)/", name, re.IGNORECASE) for name in tree.files)
    return has_sixray_folders and all(re.fullmatch(r"[PN]\d{5,7}", stem(name), re.IGNORECASE) for name in tree.images)


def read(tree: FileTree) -> Labels:
    """Read the VOC files, mark the N* images as clean, and take the splits from SIXray's lists."""
    labels = voc.read(tree)
    for name, entry in labels.entries.items():
        entry.labelled |= stem(name).upper().startswith("N")
        if not entry.labelled:
            entry.set_aside = "unlabelled"  # Whatever is assumed of other unlabelled images.
            entry.unlabelled_because = "In SIXray, its name says that it holds a threat."
    _read_split_lists(labels)
    return labels


def _read_split_lists(labels: Labels) -> None:
    """Give each image its split in the smallest of the overlapping subsets 10, 100 and 1000 that lists it."""
    tree = labels.tree
    placed: set[str] = set()
    lists = tree.files_named("train.csv", "test.csv")
    for file in sorted(lists, key=lambda name: (len(name.rpartition("/")[0]), name)):
        labels.used_files.add(file)
        sheet = open_sheet(tree, file, ["image"])
        for _, row in sheet.rows() if sheet else ():
            # Most users hold only some of the million clean bags that these lists name.
            if not tree.has_image_for(row["image"] + ".csv"):
                continue
            image = labels.find_image(file, row["image"])
            if image and image not in placed:
                placed.add(image)
                labels.put_in_split(image, parse_split_name(stem(file)), file)
