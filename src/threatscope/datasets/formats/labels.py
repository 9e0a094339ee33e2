"""What every reader produces: each image's labels as the files give them, before any pixel is read."""

import math
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from threatscope.config.names import fold
from threatscope.datasets.dataset import SPLITS, Finding, Severity
from threatscope.datasets.formats.documents import MALFORMED, describe_malformed
from threatscope.datasets.formats.file_tree import (
    AmbiguousImageError,
    FileTree,
    name_prefixes,
    parse_split_name,
    split_of_folder,
)
from threatscope.io.file_names import stem
from threatscope.io.review_tags import has_tag

CONFLICT = "\0"  # The value of an attribute on which an image's rows disagree.
LABELLED_BY = "labelled_by"  # An image's attribute, which is "model" if a model made its labels.
DIFFICULT = "difficult"  # The slice of the images that have an object marked as difficult.
SAYS_CLEAN = re.compile(
    r"\b(clean|clear|negative|background|empty|normal|benign|safe|none|nothing|(no|non|without)[\W_]?(threat|weapon|object)s?)\b",
    re.IGNORECASE,
)


class Box(NamedTuple):
    name: str
    xyxy: Sequence[float]
    file: str
    line: int | None = None
    relative: bool = False  # Shares of the image's sides, not pixels.
    mask: Any = None  # As COCO's `segmentation`, in the box's units.
    crowd: bool = False
    area: float | None = None  # In pixels, where the file states it.
    difficult: bool = False
    predicted: bool = False  # The file says that a model drew it.


class Doubt(NamedTuple):
    """A sign that images may hold a threat. Those of them that have no threat's box are not taken as clean."""

    rule: str
    file: str
    message: str
    images: Collection[str]
    any_unlabelled: bool = False  # The file does not say which images it labels, so it may be any that have no labels.


@dataclass(slots=True)
class ImageLabels:
    split: str | None
    labelled: bool = False  # Someone looked. With no boxes, the image is then clean.
    assumed: bool = False  # It has no labels, and the user said that such images are clean.
    unlabelled_because: str | None = None  # Why what a file says of it does not show that it is clean.
    boxes: list[Box] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    declared_wh: tuple[float, float] | None = None
    set_aside: str | None = None

    def describe(self, values: Iterable[tuple[str, str]]) -> None:
        for name, value in values:
            if value and fold(self.attributes.setdefault(name, value)) != fold(value):
                self.attributes[name] = CONFLICT


class Labels:
    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self.entries = {name: ImageLabels(split_of_folder(posixpath.dirname(name))) for name in tree.images}
        self.classes: list[str] = []  # As declared, in order.
        self.slices: list[str] = []  # Attributes that the format itself makes slices of.
        self.findings: list[Finding] = []
        self.doubts: list[Doubt] = []
        self.used: set[str] = set()  # The files that were read. Any other may hold labels that are missing here.
        # For each file, the images of which it says something beside their shapes, by the heading and the text.
        self.cells: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
        self._listed: dict[str, str] = {}

    def declare(self, classes: Iterable[str]) -> None:
        self.classes = list(dict.fromkeys([*self.classes, *(str(name) for name in classes if name)]))

    def folded_classes(self) -> set[str]:
        """The classes that are declared or used, as names are compared."""
        return set(map(fold, {*self.classes, *(box.name for entry in self.entries.values() for box in entry.boxes)}))

    def add(self, image: str, box: Box) -> None:
        """Raises ValueError for a box without a class."""
        if box.name is None or not str(box.name).strip():
            raise ValueError("a shape has no class")
        self.entries[image].boxes.append(box._replace(name=str(box.name)))

    def report(
        self, rule: str, severity: Severity, file: str, message: str, image: str | None = None, line: int | None = None
    ) -> None:
        self.findings.append(Finding(rule, severity, self.tree.show(file), message, image, line))

    def bad(self, file: str, message: str, image: str | None, line: int | None = None) -> None:
        self.report("bad-label", "error", file, message, image, line)

    @contextmanager
    def reporting_faults(self, file: str, image: str, subject: str, line: int | None = None) -> Iterator[None]:
        """Turns a malformed value into an error on its image, and goes on."""
        try:
            yield
        except MALFORMED as error:
            self.bad(file, f"{subject}: {describe_malformed(error)}. Correct it.", image, line)

    def doubt(self, rule: str, file: str, message: str, images: Collection[str], any_unlabelled: bool = False) -> None:
        self.doubts.append(Doubt(rule, self.tree.show(file), message, images, any_unlabelled))

    def no_box(self, file: str, what: str, image: str, always: bool = False) -> None:
        """Something is marked on the image without a box. That is reported `always`, or only if no threat has one."""
        message = f"on {image}, {what}, which gives no box. Draw one; or, if it is no threat, remove the mark."
        self.doubt("no-box", file, message, [image])
        if always:
            self.report("no-box", "warning", file, message, image)

    def tag(self, file: str, name: str, image: str) -> None:
        """A label of the whole image."""
        if not SAYS_CLEAN.fullmatch(name.strip()):
            self.no_box(file, f"there is the tag {name!r}", image)

    def note(self, file: str, heading: str, text: str, image: str) -> None:
        """A table's cell or a remark, which may tell of a threat. It is judged once all classes are known."""
        if text:
            self.cells[file][heading, text].append(image)

    def mark_listed(self, tasks: Mapping[str, Hashable], annotated: Iterable[str]) -> None:
        """Counts the images that a file lists as labelled, where an image of the same task and split is `annotated`.

        Tools list every image, so a part with no annotation at all was withheld, or nobody has begun it.
        """
        begun = {(tasks[image], self.entries[image].split) for image in annotated if image in tasks}
        for image, task in tasks.items():
            self.entries[image].labelled |= (task, self.entries[image].split) in begun

    def unlabel_blank_splits(self) -> None:
        """CVAT writes an empty label file for each image of a subset that nobody has begun."""
        marked = {image for image, entry in self.entries.items() if entry.boxes or entry.set_aside}
        marked.update(image for doubt in self.doubts for image in doubt.images)
        marked.update(finding.image for finding in self.findings if finding.image)
        listed = [image for image, entry in self.entries.items() if entry.labelled]
        for image in listed:
            self.entries[image].labelled = False
        self.mark_listed(dict.fromkeys(listed), marked)

    def mark_predictions(self) -> None:
        """Marks the images with a predicted box. Where most of a split's are so, its clean images are a model's too."""
        predicted = {image for image, entry in self.entries.items() if any(box.predicted for box in entry.boxes)}
        majority: dict[str | None, int] = defaultdict(int)
        for image, entry in self.entries.items():
            if entry.boxes:
                majority[entry.split] += 1 if image in predicted else -1
        self.mark_model_labelled(
            image
            for image, entry in self.entries.items()
            if image in predicted or (entry.labelled and not entry.boxes and majority[entry.split] > 0)
        )

    def mark_model_labelled(self, images: Iterable[str]) -> None:
        """An image with a review set's tag is passed over: the tag tells whether its labels are still the model's."""
        for image in images:
            if not has_tag(image):
                self.entries[image].attributes.setdefault(LABELLED_BY, "model")

    def warn_of_lossy_export(self, format_name: str) -> None:
        message = (
            f"CVAT's {format_name} export holds upright rectangles only: other shapes are left out, and rotated "
            "rectangles are left out or lose their rotation. If any were drawn, export as COCO or as CVAT for images."
        )
        self.report("lossy-export", "warning", "", message)

    def locate(self, file: str, reference: str | None = None, line: int | None = None) -> str | None:
        """The image that `file` labels, or that it names as `reference`. Says so when there is none."""
        subject = repr(reference) if reference else "this file's name"
        try:
            image = self.tree.image_named(reference, file) if reference else self.tree.image_for(file)
        except AmbiguousImageError as error:
            self.report("ambiguous-image", "error", file, f"{subject} is ambiguous: {error}", line=line)
            self.doubt("ambiguous-image", file, str(error), error.images)
            return None
        if image is None:
            self.report(
                "missing-image",
                "warning",
                file,
                f"no image has {subject}; its labels are unused. Add the image, or correct the name.",
                line=line,
            )
            # A label such as `a (1).xml` or `a_v2.txt` was probably meant for `a.jpg`.
            similar = (self.tree.images_called(start, file) for start in name_prefixes(stem(reference or file)))
            self.doubt("missing-image", file, "it names no image.", next(filter(None, similar), []))
        return image

    def one_file_each(
        self, files: Iterable[str], image_name: Callable[[str], str | None] = lambda file: None
    ) -> Iterator[tuple[str, str]]:
        """(file, image) for formats with a label file an image. The image then counts as labelled.

        A file labels the image of its own name, unless `image_name` gives another for it.
        """
        taken: dict[str, str] = {}
        for file in files:
            self.used.add(file)
            if (image := self.locate(file, image_name(file))) is None:
                continue
            if taken.setdefault(image, file) != file:
                self.bad(file, f"{image} is also labelled by {taken[image]}. Put all its labels in one file.", image)
                continue
            self.entries[image].labelled = True
            yield file, image

    def listed_in(self, file: str) -> Iterator[str]:
        """The images that a list names, one a line."""
        self.used.add(file)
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
                self.put_in_split(image, parse_split_name(stem(file)), file)
        for file in self.tree.called("trainval.txt")[:1]:
            for image in self.listed_in(file):
                self.entries[image].split = self._listed.get(image, "train")

    def describe(self, image: str, values: Mapping[str, str], file: str, line: int | None = None) -> None:
        """Attach a table's other columns to an image. A `split` column supplies its split."""
        self.entries[image].describe(values.items())
        for heading, text in values.items():
            self.note(file, heading, text, image)
        if given := values.get("split"):
            if parse_split_name(given) is None:
                self.bad(file, f"split is {given!r}. Use train, val or test, or leave it empty.", image, line)
            self.put_in_split(image, parse_split_name(given), file)


def is_split_list(tree: FileTree, name: str) -> bool:
    return parse_split_name(stem(name)) is not None and not tree.has_image_for(name)


def is_true(value: Any) -> bool:
    """Tools write a flag as 1, 1.0, "1" or true."""
    return str(value).strip().lower() in ("1", "1.0", "true")


def is_model_score(value: Any) -> bool:
    """Whether it lies between 0 and 1. For people's labels, tools write no score, or a constant 1, 0 or -1."""
    try:
        return bool(value) and 0 < parse_numbers([value])[0] < 1
    except ValueError:
        return False


def parse_numbers(values: Iterable[Any]) -> list[float]:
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
        size = parse_numbers([width, height])
    except ValueError:
        return None
    return (size[0], size[1]) if min(size) > 0 else None


def extent(points: Sequence[float]) -> list[float]:
    """The box around x, y, x, y, ..."""
    return [min(points[0::2]), min(points[1::2]), max(points[0::2]), max(points[1::2])]
