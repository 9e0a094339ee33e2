"""SIXray: VOC for the bags with threats (P*), and no file at all for the clean ones (N*)."""

import re

from threatscope.datasets.formats import voc
from threatscope.datasets.formats.file_tree import FileTree, parse_split_name
from threatscope.datasets.formats.labels import Labels
from threatscope.datasets.formats.sheets import open_sheet
from threatscope.io.file_names import stem


def recognises(tree: FileTree) -> bool:
    # Calling a bag clean on its name alone needs more evidence than the names: the authors' own folders.
    own_folders = any(re.search(r"(^|/)(jpegimage|imageset)/", name, re.IGNORECASE) for name in tree.files)
    return own_folders and all(re.fullmatch(r"[PN]\d{5,7}", stem(name), re.IGNORECASE) for name in tree.images)


def read(tree: FileTree) -> Labels:
    labels = voc.read(tree)
    for name, entry in labels.entries.items():
        entry.labelled |= stem(name).upper().startswith("N")
        if not entry.labelled:
            entry.set_aside = "unlabelled"  # Whatever is assumed of other unlabelled images.
            entry.unlabelled_because = "In SIXray, its name says that it holds a threat."
    # The subsets 10, 100 and 1000 overlap. The smallest that names an image decides.
    placed: set[str] = set()
    for file in sorted(tree.called("train.csv", "test.csv"), key=lambda name: (len(name.rpartition("/")[0]), name)):
        labels.used.add(file)
        sheet = open_sheet(tree, file, ["image"])
        for _, row in sheet.rows() if sheet else ():
            # Most users hold only some of the million clean bags that these lists name.
            if (
                tree.has_image_for(row["image"] + ".csv")
                and (image := labels.locate(file, row["image"]))
                and image not in placed
            ):
                placed.add(image)
                labels.put_in_split(image, parse_split_name(stem(file)), file)
    return labels
