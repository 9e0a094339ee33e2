"""Looks at the files that no reader used, for any that may label images. Those images must not pass as clean.

An image that has no labels is doubted on any sign. One that its own labels call clean is doubted only where the
unread file seems to give it a shape or a threat.
"""

import posixpath
import re
from collections import defaultdict

import orjson

from threatscope.config.names import attribute_name
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.formats import label_heuristics
from threatscope.datasets.formats.cells import threat_cells
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.label_heuristics import ThreatNames
from threatscope.datasets.formats.labels import Labels
from threatscope.datasets.formats.masks import is_blank
from threatscope.datasets.formats.sheets import SUFFIXES as TABLE_SUFFIXES
from threatscope.datasets.formats.sheets import open_sheet
from threatscope.datasets.formats.signatures import BINARY, NOT_LABELS, format_of
from threatscope.io.file_names import stem, suffix
from threatscope.io.images import SUFFIXES

UNREAD = "unread-file"
MOST_BYTES_SEARCHED = 16 << 20

_NEVER_LABELS = re.compile(
    r"(readme|licen[cs]e|citation|changelog|requirements|class-descriptions|(md5|sha\d+)sums).*"
    r"|(labelmap|label_colors)\.txt|obj\.data|images\.meta"
    r"|.*\.(md|rst|html?|pdf|docx?|py|ipynb|sh|bat|cfg|log|cache|dvc|md5|sha\d+|xmp|pbtxt|names|mp4|avi|mov|mkv|raw)"
)
_SETTINGS = (".yaml", ".yml", ".toml")
_DOCUMENTS = (".json", ".geojson", ".xml", *_SETTINGS)  # In these, a line is not a record.
_AFFIX = re.compile(r"(?i)^(gt|labels?)[_-]|[ ._-]+(gt|labels?|anno?(tations?)?|b?box(es)?|objects|mask|seg)$")


def describe_format(tree: FileTree, file: str) -> str | None:
    """Return the name of a file's format, or None if it is not known."""
    return format_of(tree, file) if (tree.root / file).is_file() else "a broken link"


def doubt_masks(labels: Labels, masks: dict[str, list[str]]) -> None:
    """Add a doubt for each mask file. `masks` maps each to the images that it may belong to.

    A blank mask casts no doubt on images whose labels say that they are clean.
    """
    message = "it is a mask, and masks in picture files are not read. Export the labels as COCO, which keeps masks."
    for mask, images in masks.items():
        entries = [labels.entries[image] for image in images]
        called_clean = entries and all(entry.labelled and not entry.boxes for entry in entries)
        agrees = called_clean and is_blank(labels.tree, mask)
        labels.add_doubt(UNREAD, mask, message, [] if agrees else images, any_unlabelled=not images)


def doubt_unused_files(labels: Labels, threats: ThreatNames) -> None:
    """Add a doubt for each file that no reader used and that may label images."""
    tree = labels.tree
    unused = [
        name
        for name in tree.files
        if name not in labels.used_files
        and suffix(name) not in SUFFIXES
        and not _NEVER_LABELS.fullmatch(posixpath.basename(name).lower())
    ]
    for file in unused:
        namesakes = tree.images_with_stem(stem(file), file) or tree.images_with_stem(_AFFIX.sub("", stem(file)), file)
        format_name = describe_format(tree, file)
        if format_name in NOT_LABELS:
            continue
        if suffix(file) in BINARY or not (tree.root / file).is_file():
            images = namesakes
            any_unlabelled = not namesakes
        elif namesakes:
            images = _images_in_sidecar(labels, file, namesakes, threats)
            any_unlabelled = False
        else:
            images, any_unlabelled = _images_in_listing(labels, file, threats)
        if images or any_unlabelled:
            what = f"it is not read ({format_name})" if format_name else "it is not read"
            message = f"{what}, and may hold labels. Convert them to COCO or a table; or, if it has none, move it out."
            labels.add_doubt(UNREAD, file, message, images, any_unlabelled)


def doubt_threat_folders(labels: Labels, threats: ThreatNames) -> None:
    """Add a doubt for each unlabelled image in a folder with a name such as `threat` or `with_knife`.

    A folder that holds the whole dataset does not count.
    """
    unlabelled = [image for image, entry in labels.entries.items() if not entry.labelled]
    if not unlabelled:
        return
    folders = set(map(posixpath.dirname, labels.entries))
    shared = posixpath.commonpath(list(folders))
    named = {folder for folder in folders if threats.in_text(_split_words(folder.removeprefix(shared)))}
    for image in unlabelled:
        if (folder := posixpath.dirname(image)) in named:
            labels.doubt_mark_without_box(folder, "the folder's name speaks of a threat", image)


def _split_words(name: str) -> str:
    """Return the name of a file or a folder with its words apart: `WithGun2` becomes `With Gun 2`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z\d])|\.", " ", name)


def _images_in_sidecar(labels: Labels, file: str, namesakes: list[str], threats: ThreatNames) -> list[str]:
    """Return those of `namesakes`, the images that have the file's name, that the file may label."""
    text = _searchable_text(labels.tree, file)
    if text is not None:
        if label_heuristics.has_shapes(text) or threats.in_text(text):
            return namesakes
        is_sound_document = suffix(file) in _DOCUMENTS and not _is_damaged(labels.tree, file)
        if is_sound_document and not label_heuristics.has_label_heading(text):
            return []  # Such as the scanner's settings.
        if suffix(file) not in _DOCUMENTS and not text.strip():
            return []
    return [image for image in namesakes if not labels.entries[image].labelled]


def _images_in_listing(labels: Labels, file: str, threats: ThreatNames) -> tuple[list[str], bool]:
    """Return the images that a file about many may label, and whether it may label others that it does not name."""
    tree = labels.tree
    text = _searchable_text(tree, file)
    if text is None:
        return [], False  # Weights, or a program.
    has_shapes = label_heuristics.has_shapes(text)
    is_list_of_a_class = threats.in_text(_split_words(stem(file)))
    is_partly_searched = (tree.root / file).stat().st_size > MOST_BYTES_SEARCHED
    if not (has_shapes or is_list_of_a_class or is_partly_searched):
        cells = _table_cells(tree, file, threats)
        if cells:
            return sorted({image for _, _, image in threat_cells(labels, cells, threats)}), False
    has_classes = threats.in_text(text) or label_heuristics.has_label_heading(text)
    is_document = suffix(file) in _DOCUMENTS
    records = [text] if is_document else text.splitlines()
    images: set[str] = set()
    names_files = False
    for record in records if has_shapes or has_classes or is_list_of_a_class else ():
        mentioned, by_file_name = _images_mentioned(tree, record)
        names_files |= by_file_name
        if label_heuristics.has_shapes(record) or (not is_document and threats.in_text(record)):
            images |= mentioned
        elif is_document or not label_heuristics.says_clean(record):
            images |= {image for image in mentioned if not labels.entries[image].labelled}
    # Shapes beside no file's name go by ids or by order, so they may be on any image.
    goes_by_ids = has_shapes and not names_files and suffix(file) not in _SETTINGS
    return sorted(images), goes_by_ids or is_partly_searched or _is_damaged(tree, file)


def _table_cells(tree: FileTree, file: str, threats: ThreatNames) -> dict[tuple[str, str], list[str]]:
    """Return the images that have each (heading, text). It is empty unless the file is a sound table of images."""
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    sheet = open_sheet(tree, file, ["image"]) if suffix(file) in TABLE_SUFFIXES else None
    if sheet is None:
        return cells
    # Nobody has said that it is a side table, so its `category` or its `tags` may be labels.
    headings = {
        column: "label"
        if label_heuristics.has_label_heading(heading) and not threats.in_text(heading)
        else attribute_name(heading)
        for heading, column in zip(sheet.header, sheet.columns, strict=True)
        if column != "image"
    }
    try:
        for _, row in sheet.rows():
            if images := tree.images_with_stem(posixpath.basename(row["image"].replace("\\", "/"))):
                for column, heading in headings.items():
                    cells[heading, row[column]] += images
    except ThreatscopeError:
        return {}
    return cells


def _searchable_text(tree: FileTree, file: str) -> str | None:
    """Return the start of a text file in lower case, or None for a binary file."""
    if b"\0\0\0" in tree.read_bytes(file, 1024):
        return None
    text = tree.read_text(file, MOST_BYTES_SEARCHED).casefold()
    sheet = open_sheet(tree, file, ["image"]) if suffix(file) in TABLE_SUFFIXES else None
    if sheet and "x" not in sheet.columns and not label_heuristics.has_shapes(" ".join(sheet.columns)):
        # Its header shows that neighbouring numbers, such as a size and a voltage, are no box.
        return text.replace(sheet.separator, " ? ")
    return text


def _is_damaged(tree: FileTree, file: str) -> bool:
    """Return whether the file is JSON that was cut short, or whose content was never fetched."""
    if suffix(file) != ".json":
        return False
    try:
        orjson.loads(tree.read_text(file, MOST_BYTES_SEARCHED))
    except orjson.JSONDecodeError:
        return True
    return False


def _images_mentioned(tree: FileTree, record: str) -> tuple[set[str], bool]:
    """Return the images that a text names, and whether it names any with its suffix.

    A number is taken for an image's stem only at the start of the text.
    """
    tokens = label_heuristics.tokens(record)
    images: set[str] = set()
    has_file_name = False
    for name in {token for token in tokens if not token.isdecimal()}.union(tokens[:1]):
        if named := tree.images_with_stem(name):
            images.update(named)
            has_file_name |= suffix(name) in SUFFIXES
    return images, has_file_name
