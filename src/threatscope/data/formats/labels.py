"""What every reader produces: each image's labels as the files give them, before any pixel is read."""

import math
import posixpath
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from threatscope.data.dataset import SPLITS, Finding, Severity
from threatscope.data.formats.tree import Ambiguous, Tree, fold, split_named, split_of_folder, stem, words

CONFLICT = "\0"  # The value of an attribute on which an image's rows disagree.
LABELLED_BY = "labelled_by"  # An image's attribute, which is "model" if a model made its labels.


class Box(NamedTuple):
    name: str
    xyxy: Sequence[float]
    file: str
    line: int | None = None
    relative: bool = False  # Shares of the image's sides, not pixels.
    mask: Any = None  # As COCO's `segmentation`, in the box's units.
    crowd: bool = False


@dataclass(slots=True)
class Entry:
    split: str | None
    labelled: bool = False  # Someone looked. With no boxes, the image is then clean.
    assumed: bool = False  # It has no labels, and the user said that such images are clean.
    boxes: list[Box] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    declared_wh: tuple[float, float] | None = None
    set_aside: str | None = None

    def describe(self, values: Iterable[tuple[str, str]]) -> None:
        for name, value in values:
            if value and fold(self.attributes.setdefault(name, value)) != fold(value):
                self.attributes[name] = CONFLICT


class Labels:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.entries = {name: Entry(split_of_folder(posixpath.dirname(name))) for name in tree.images}
        self.classes: list[str] = []  # As declared, in order.
        self.slices: list[str] = []  # Attributes that the format itself makes slices of.
        self.findings: list[Finding] = []
        self._listed: dict[str, str] = {}

    def report(
        self, rule: str, severity: Severity, file: str, message: str, image: str | None = None, line: int | None = None
    ) -> None:
        self.findings.append(Finding(rule, severity, self.tree.show(file), message, image, line))

    def bad(self, file: str, message: str, image: str | None, line: int | None = None) -> None:
        self.report("bad-label", "error", file, message, image, line)

    def locate(self, file: str, reference: str | None = None, line: int | None = None) -> str | None:
        """The image that `file` labels, or that it names as `reference`. Says so when there is none."""
        subject = repr(reference) if reference else "this file's name"
        try:
            image = self.tree.image_named(reference, file) if reference else self.tree.image_for(file)
        except Ambiguous as error:
            self.report("ambiguous-image", "error", file, f"{subject} is ambiguous: {error}", line=line)
            return None
        if image is None:
            self.report("missing-image", "warning", file, f"no image has {subject}; its labels are unused.", line=line)
        return image

    def one_file_each(self, files: Iterable[str]) -> Iterator[tuple[str, str]]:
        """(file, image) for formats with a label file an image. The image then counts as labelled."""
        taken: dict[str, str] = {}
        for file in files:
            if (image := self.locate(file)) is None:
                continue
            if taken.setdefault(image, file) != file:
                self.bad(file, f"{image} is also labelled by {taken[image]}. Remove one of the two.", image)
                continue
            self.entries[image].labelled = True
            yield file, image

    def listed_in(self, file: str) -> Iterator[str]:
        """The images that a list names, one a line."""
        for line, text in enumerate(self.tree.text(file).splitlines(), 1):
            if text.strip() and not text.startswith("#") and (image := self.locate(file, text.strip(), line)):
                yield image

    def put_in_split(self, image: str, split: str | None, file: str) -> None:
        """A list's word beats a folder's name. Named for two splits, an image stays out of training."""
        if split is None:
            return
        earlier = self._listed.get(image, split)
        self.entries[image].split = self._listed[image] = max(earlier, split, key=SPLITS.index)
        if earlier != split:
            message = f"{image} is listed for {earlier} and {split}; it is kept for {self._listed[image]} only."
            self.report("leak", "warning", file, message)

    def take_split_lists(self) -> None:
        """train.txt, val.txt and test.txt, as VOC and Darknet keep them."""
        lists = [name for name in self.tree.ending(".txt") if is_split_list(self.tree, name)]
        # VOC's Layout and Segmentation folders list other tasks' splits.
        for file in [name for name in lists if "/main/" in f"/{name.lower()}"] or lists:
            for image in self.listed_in(file):
                self.put_in_split(image, split_named(stem(file)), file)
        for file in self.tree.called("trainval.txt")[:1]:
            for image in self.listed_in(file):
                self.entries[image].split = self._listed.get(image, "train")

    def describe(self, image: str, values: Mapping[str, str], file: str, line: int | None = None) -> None:
        """Attach a table's other columns to an image. A `split` column supplies its split."""
        self.entries[image].describe(values.items())
        if given := values.get("split"):
            if split_named(given) is None:
                self.bad(file, f"split is {given!r}. Use train, val or test, or leave it empty.", image, line)
            self.put_in_split(image, split_named(given), file)


def is_split_list(tree: Tree, name: str) -> bool:
    return split_named(stem(name)) is not None and not tree.has_image_for(name)


def attribute_name(heading: str) -> str:
    return "_".join(words(heading))


def numbers(values: Iterable[Any]) -> list[float]:
    """Finite numbers, with a point or a comma before their decimals. Raises ValueError for anything else."""
    result = []
    for value in values:
        try:
            number = float(unicodedata.normalize("NFKC", value).replace(",", ".") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{value!r} is not a number")
        result.append(number)
    return result


def declared_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Tools write 0, or nothing, when they do not know."""
    try:
        size = numbers([width, height])
    except ValueError:
        return None
    return (size[0], size[1]) if min(size) > 0 else None


def extent(points: Sequence[float]) -> list[float]:
    """The box around x, y, x, y, ..."""
    return [min(points[0::2]), min(points[1::2]), max(points[0::2]), max(points[1::2])]
