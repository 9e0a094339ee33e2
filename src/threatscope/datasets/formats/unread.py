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
from threatscope.datasets.formats import label_signs
from threatscope.datasets.formats.cells import speaking_of_threats
from threatscope.datasets.formats.file_tree import FileTree
from threatscope.datasets.formats.label_signs import ThreatNames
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


def describe(tree: FileTree, file: str) -> str | None:
    """The name of a file's format, if we know it."""
    return format_of(tree, file) if (tree.root / file).is_file() else "a broken link"


def doubt_masks(labels: Labels, masks: dict[str, list[str]]) -> None:
    """`masks` are each mask's possible images. A blank one agrees with a label that says that its image is clean."""
    message = "it is a mask, and masks in picture files are not read. Export the labels as COCO, which keeps masks."
    for mask, images in masks.items():
        entries = [labels.entries[image] for image in images]
        called_clean = entries and all(entry.labelled and not entry.boxes for entry in entries)
        agrees = called_clean and is_blank(labels.tree, mask)
        labels.doubt(UNREAD, mask, message, [] if agrees else images, any_unlabelled=not images)


def doubt_unused_files(labels: Labels, threats: ThreatNames) -> None:
    tree = labels.tree
    unused = [
        name
        for name in tree.files
        if name not in labels.used
        and suffix(name) not in SUFFIXES
        and not _NEVER_LABELS.fullmatch(posixpath.basename(name).lower())
    ]
    for file in unused:
        namesakes = tree.images_called(stem(file), file) or tree.images_called(_AFFIX.sub("", stem(file)), file)
        format_name = describe(tree, file)
        if format_name in NOT_LABELS:
            continue
        if suffix(file) in BINARY or not (tree.root / file).is_file():
            images, any_unlabelled = namesakes, not namesakes
        elif namesakes:
            images, any_unlabelled = _labelled_by_sidecar(labels, file, namesakes, threats), False
        else:
            images, any_unlabelled = _labelled_by_listing(labels, file, threats)
        if images or any_unlabelled:
            what = f"it is not read ({format_name})" if format_name else "it is not read"
            message = f"{what}, and may hold labels. Convert them to COCO or a table; or, if it has none, move it out."
            labels.doubt(UNREAD, file, message, images, any_unlabelled)


def doubt_threat_folders(labels: Labels, threats: ThreatNames) -> None:
    """A folder called `threat` or `with_knife` labels its images, unless it holds the whole dataset."""
    unlabelled = [image for image, entry in labels.entries.items() if not entry.labelled]
    if not unlabelled:
        return
    folders = set(map(posixpath.dirname, labels.entries))
    shared = posixpath.commonpath(list(folders))
    named = {folder for folder in folders if threats.in_text(_spaced(folder.removeprefix(shared)))}
    for image in unlabelled:
        if (folder := posixpath.dirname(image)) in named:
            labels.no_box(folder, "the folder's name speaks of a threat", image)


def _spaced(name: str) -> str:
    """The name of a file or a folder, with its words apart: `WithGun2` is `With Gun 2`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z\d])|\.", " ", name)


def _labelled_by_sidecar(labels: Labels, file: str, namesakes: list[str], threats: ThreatNames) -> list[str]:
    """The images that a file of their own name may label."""
    text = _text(labels.tree, file)
    if text is not None:
        if label_signs.has_shapes(text) or threats.in_text(text):
            return namesakes
        is_sound_document = suffix(file) in _DOCUMENTS and not _is_damaged(labels.tree, file)
        if is_sound_document and not label_signs.has_label_heading(text):
            return []  # Such as the scanner's settings.
        if suffix(file) not in _DOCUMENTS and not text.strip():
            return []
    return [image for image in namesakes if not labels.entries[image].labelled]


def _labelled_by_listing(labels: Labels, file: str, threats: ThreatNames) -> tuple[list[str], bool]:
    """The images that a file about many may label, and whether it may also label those that it does not name."""
    tree = labels.tree
    if (text := _text(tree, file)) is None:
        return [], False  # Weights, or a program.
    has_shapes = label_signs.has_shapes(text)
    is_list_of_a_class = threats.in_text(_spaced(stem(file)))
    is_partly_searched = (tree.root / file).stat().st_size > MOST_BYTES_SEARCHED
    if not (has_shapes or is_list_of_a_class or is_partly_searched) and (cells := _cells(tree, file, threats)):
        return sorted({image for _, _, image in speaking_of_threats(labels, cells, threats)}), False
    has_classes = threats.in_text(text) or label_signs.has_label_heading(text)
    is_document = suffix(file) in _DOCUMENTS
    records = [text] if is_document else text.splitlines()
    images: set[str] = set()
    names_files = False
    for record in records if has_shapes or has_classes or is_list_of_a_class else ():
        mentioned, by_file_name = _mentioned(tree, record)
        names_files |= by_file_name
        if label_signs.has_shapes(record) or (not is_document and threats.in_text(record)):
            images |= mentioned
        elif is_document or not label_signs.says_clean(record):
            images |= {image for image in mentioned if not labels.entries[image].labelled}
    # Shapes beside no file's name go by ids or by order, so they may be on any image.
    goes_by_ids = has_shapes and not names_files and suffix(file) not in _SETTINGS
    return sorted(images), goes_by_ids or is_partly_searched or _is_damaged(tree, file)


def _cells(tree: FileTree, file: str, threats: ThreatNames) -> dict[tuple[str, str], list[str]]:
    """The images that have each text under each heading. Empty unless it is a sound table with a column of images."""
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    if suffix(file) not in TABLE_SUFFIXES or (sheet := open_sheet(tree, file, ["image"])) is None:
        return cells
    # Nobody has said that it is a side table, so its `category` or its `tags` may be labels.
    headings = {
        column: "label"
        if label_signs.has_label_heading(heading) and not threats.in_text(heading)
        else attribute_name(heading)
        for heading, column in zip(sheet.header, sheet.columns, strict=True)
        if column != "image"
    }
    try:
        for _, row in sheet.rows():
            if images := tree.images_called(posixpath.basename(row["image"].replace("\\", "/"))):
                for column, heading in headings.items():
                    cells[heading, row[column]] += images
    except ThreatscopeError:
        return {}
    return cells


def _text(tree: FileTree, file: str) -> str | None:
    """The start of a text file, in lower case. None for a binary file."""
    if b"\0\0\0" in tree.head(file, 1024):
        return None
    text = tree.text(file, MOST_BYTES_SEARCHED).casefold()
    sheet = open_sheet(tree, file, ["image"]) if suffix(file) in TABLE_SUFFIXES else None
    if sheet and "x" not in sheet.columns and not label_signs.has_shapes(" ".join(sheet.columns)):
        # Its header shows that neighbouring numbers, such as a size and a voltage, are no box.
        return text.replace(sheet.separator, " ? ")
    return text


def _is_damaged(tree: FileTree, file: str) -> bool:
    """Whether it is JSON that was cut short, or whose content was never fetched."""
    if suffix(file) != ".json":
        return False
    try:
        orjson.loads(tree.text(file, MOST_BYTES_SEARCHED))
    except orjson.JSONDecodeError:
        return True
    return False


def _mentioned(tree: FileTree, record: str) -> tuple[set[str], bool]:
    """The images that a text names, and whether it names any with its suffix.

    A number is taken for an image's stem only at the start.
    """
    tokens = label_signs.tokens(record)
    names = {token for token in tokens if not token.isdecimal()}.union(tokens[:1])
    found = {name: images for name in names if (images := tree.images_called(name))}
    return {image for images in found.values() for image in images}, any(suffix(name) in SUFFIXES for name in found)
