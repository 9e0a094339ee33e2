"""What every format's reader produces: each image's labels as the files give them, before any pixel is read."""

import posixpath
import re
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
MAX_RELATIVE_COORDINATE = 1.5  # A box with a larger coordinate is in pixels, and not in shares of its image.
SAYS_CLEAN = re.compile(
    r"\b(clean|clear|negative|background|empty|normal|benign|safe|none|nothing|(no|non|without)[\W_]?(threat|weapon|object)s?)\b",
    re.IGNORECASE,
)


class Box(NamedTuple):
    """One labelled object. `name` is its class, and `file` and `line` say where it was read."""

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
    """A sign that some images may hold a threat. Each of them that has no threat's box is set aside."""

    rule: str
    file: str
    message: str
    images: Collection[str]
    any_unlabelled: bool = False  # The file does not say which images it labels, so it may be any that have no labels.


class MissingImage(NamedTuple):
    """Labels for an image that is not in their delivery."""

    image_stem: str
    file: str  # The label file, as messages name it.


@dataclass(slots=True)
class ImageLabels:
    """All that the label files say about one image."""

    split: str | None  # The split that came with the data.
    labelled: bool = False  # Someone looked. With no boxes, the image is then clean.
    assumed: bool = False  # It has no labels, and the user said that such images are clean.
    unlabelled_because: str | None = None  # Why what a file says of it does not show that it is clean.
    boxes: list[Box] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    declared_wh: tuple[float, float] | None = None  # The image's size in pixels, as its labels state it.
    set_aside: str | None = None  # The rule that takes the image out of use.

    def add_attributes(self, values: Iterable[tuple[str, str]]) -> None:
        """Record (name, value) pairs. An attribute that gets two different values becomes CONFLICT."""
        for name, value in values:
            if value and fold(self.attributes.setdefault(name, value)) != fold(value):
                self.attributes[name] = CONFLICT


class Labels:
    """The labels of one delivery, which a reader fills in.

    It starts with an unlabelled entry for each image in `tree`. In the methods, `file` is the label file that is being
    read and `image` is a key of `entries`. Both are names inside the tree.
    """

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self.entries = {name: ImageLabels(split_of_folder(posixpath.dirname(name))) for name in tree.images}
        self.classes: list[str] = []  # As declared, in order.
        self.slices: list[str] = []  # Attributes that the format itself makes slices of.
        self.findings: list[Finding] = []
        self.doubts: list[Doubt] = []
        self.missing_images: list[MissingImage] = []
        self.used_files: set[str] = set()  # The files that were read. Any other may hold labels that are missing here.
        # For each file, the images of which it says something beside their shapes, by the heading and the text.
        self.cells: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
        self._listed_splits: dict[str, str] = {}

    def declare_classes(self, classes: Iterable[str]) -> None:
        """Add the classes that a file lists, after those that are known, and without repeats."""
        self.classes = list(dict.fromkeys([*self.classes, *(str(name) for name in classes if name)]))

    def folded_classes(self) -> set[str]:
        """Return the folded names of the classes that are declared or used."""
        names = set(self.classes)
        for entry in self.entries.values():
            names.update(box.name for box in entry.boxes)
        return set(map(fold, names))

    def add(self, image: str, box: Box) -> None:
        """Add a box to an image. Raises ValueError for a box without a class."""
        if box.name is None or not str(box.name).strip():
            raise ValueError("a shape has no class")
        self.entries[image].boxes.append(box._replace(name=str(box.name)))

    def report(
        self, rule: str, severity: Severity, file: str, message: str, image: str | None = None, line: int | None = None
    ) -> None:
        """Add a finding about `file`."""
        self.findings.append(Finding(rule, severity, self.tree.show(file), message, image, line))

    def report_bad_label(self, file: str, message: str, image: str | None, line: int | None = None) -> None:
        """Add a `bad-label` error about `file`."""
        self.report("bad-label", "error", file, message, image, line)

    @contextmanager
    def catch_malformed(self, file: str, image: str, subject: str, line: int | None = None) -> Iterator[None]:
        """Turn a MALFORMED exception into a `bad-label` error on the image, and go on."""
        try:
            yield
        except MALFORMED as error:
            self.report_bad_label(file, f"{subject}: {describe_malformed(error)}. Correct it.", image, line)

    def add_doubt(
        self, rule: str, file: str, message: str, images: Collection[str], any_unlabelled: bool = False
    ) -> None:
        """Record that `file` suggests a threat in `images`, or with `any_unlabelled` in any image without labels."""
        self.doubts.append(Doubt(rule, self.tree.show(file), message, images, any_unlabelled))

    def doubt_mark_without_box(self, file: str, what: str, image: str, always: bool = False) -> None:
        """Record that something is marked on the image without a box, which `what` describes.

        The user is warned `always`, or else only if the image turns out to have no threat's box.
        """
        message = f"on {image}, {what}, which gives no box. Draw one; or, if it is no threat, remove the mark."
        self.add_doubt("no-box", file, message, [image])
        if always:
            self.report("no-box", "warning", file, message, image)

    def add_image_tag(self, file: str, name: str, image: str) -> None:
        """Record a label of the whole image. Unless it says that the image is clean, it is a mark without a box."""
        if not SAYS_CLEAN.fullmatch(name.strip()):
            self.doubt_mark_without_box(file, f"there is the tag {name!r}", image)

    def add_remark(self, file: str, heading: str, text: str, image: str) -> None:
        """Record a table's cell or a remark, which is searched for threats once all classes are known."""
        if text:
            self.cells[file][heading, text].append(image)

    def mark_listed(self, tasks: Mapping[str, Hashable], annotated: Iterable[str]) -> None:
        """Mark the images that a file lists as labelled, if an image of the same task and split is `annotated`.

        `tasks` maps each listed image to its labelling task. Tools list every image, so a part with no annotation at
        all was withheld, or nobody has begun it.
        """
        started_parts = {(tasks[image], self.entries[image].split) for image in annotated if image in tasks}
        for image, task in tasks.items():
            self.entries[image].labelled |= (task, self.entries[image].split) in started_parts

    def unlabel_blank_splits(self) -> None:
        """Mark as unlabelled each split whose label files are all empty, as CVAT writes them before work begins."""
        marked = {image for image, entry in self.entries.items() if entry.boxes or entry.set_aside}
        marked.update(image for doubt in self.doubts for image in doubt.images)
        marked.update(finding.image for finding in self.findings if finding.image)
        listed = [image for image, entry in self.entries.items() if entry.labelled]
        for image in listed:
            self.entries[image].labelled = False
        self.mark_listed(dict.fromkeys(listed), marked)

    def mark_predictions(self) -> None:
        """Mark each image with a predicted box as model-labelled.

        Where that is most of a split's images with boxes, the split's clean images are marked too.
        """
        predicted = {image for image, entry in self.entries.items() if any(box.predicted for box in entry.boxes)}
        predicted_minus_manual: dict[str | None, int] = defaultdict(int)
        for image, entry in self.entries.items():
            if entry.boxes:
                predicted_minus_manual[entry.split] += 1 if image in predicted else -1
        self.mark_model_labelled(
            image
            for image, entry in self.entries.items()
            if image in predicted or (entry.labelled and not entry.boxes and predicted_minus_manual[entry.split] > 0)
        )

    def mark_model_labelled(self, images: Iterable[str]) -> None:
        """Record that a model labelled the images.

        An image with a review set's tag is passed over, because the tag tells whether its labels are still the model's.
        """
        for image in images:
            if not has_tag(image):
                self.entries[image].attributes.setdefault(LABELLED_BY, "model")

    def warn_of_lossy_export(self, format_name: str) -> None:
        """Warn that CVAT drops some shapes when it exports to this format."""
        message = (
            f"CVAT's {format_name} export holds upright rectangles only: other shapes are left out, and rotated "
            "rectangles are left out or lose their rotation. If any were drawn, export as COCO or as CVAT for images."
        )
        self.report("lossy-export", "warning", "", message)

    def find_image(self, file: str, reference: str | None = None, line: int | None = None) -> str | None:
        """Return the image that `file` names as `reference`, or else the image that has the file's own name.

        If there is no such image, or several, this adds a finding and returns None.
        """
        subject = repr(reference) if reference else "this file's name"
        try:
            image = self.tree.image_named(reference, file) if reference else self.tree.image_for(file)
        except AmbiguousImageError as error:
            self.report("ambiguous-image", "error", file, f"{subject} is ambiguous: {error}", line=line)
            self.add_doubt("ambiguous-image", file, str(error), error.images)
            return None
        if image is None:
            self.report(
                "missing-image",
                "warning",
                file,
                f"no image has {subject}; its labels are unused. Add the image, or correct the name.",
                line=line,
            )
            image_stem = stem((reference or file).replace("\\", "/"))
            self.missing_images.append(MissingImage(image_stem, self.tree.show(file)))
            # A label such as `a (1).xml` or `a_v2.txt` was probably meant for `a.jpg`.
            similar = (self.tree.images_with_stem(start, file) for start in name_prefixes(stem(reference or file)))
            self.add_doubt("missing-image", file, "it names no image.", next(filter(None, similar), []))
        return image

    def match_label_files(
        self, files: Iterable[str], image_name: Callable[[str], str | None] = lambda file: None
    ) -> Iterator[tuple[str, str]]:
        """Yield (file, image) for a format with one label file per image, and mark each such image as labelled.

        A file labels the image of its own name, unless `image_name` returns another name for it.
        """
        taken: dict[str, str] = {}
        for file in files:
            self.used_files.add(file)
            image = self.find_image(file, image_name(file))
            if image is None:
                continue
            if taken.setdefault(image, file) != file:
                self.report_bad_label(
                    file, f"{image} is also labelled by {taken[image]}. Put all its labels in one file.", image
                )
                continue
            self.entries[image].labelled = True
            yield file, image

    def read_image_list(self, file: str) -> Iterator[str]:
        """Yield the images that a text file names, one a line."""
        self.used_files.add(file)
        for line, text in enumerate(self.tree.read_text(file).splitlines(), 1):
            if not text.strip() or text.startswith("#"):
                continue
            if image := self.find_image(file, text.strip(), line):
                yield image

    def put_in_split(self, image: str, split: str | None, file: str) -> None:
        """Record the split that `file` gives an image, which overrules the name of the image's folder.

        An image that is listed for two splits goes to the one further from training.
        """
        if split is None:
            return
        earlier = self._listed_splits.get(image, split)
        self.entries[image].split = self._listed_splits[image] = max(earlier, split, key=SPLITS.index)
        if earlier != split:
            message = f"{image} is listed for {earlier} and {split}; it is kept for {self._listed_splits[image]} only."
            self.report("leak", "warning", file, message)

    def read_split_lists(self) -> None:
        """Read the splits from train.txt, val.txt and test.txt, as VOC and Darknet keep them."""
        lists = [name for name in self.tree.files_with_suffix(".txt") if is_split_list(self.tree, name)]
        # VOC's Layout and Segmentation folders list other tasks' splits.
        for file in [name for name in lists if "/main/" in f"/{name.lower()}"] or lists:
            for image in self.read_image_list(file):
                self.put_in_split(image, parse_split_name(stem(file)), file)
        for file in self.tree.files_named("trainval.txt")[:1]:
            for image in self.read_image_list(file):
                self.entries[image].split = self._listed_splits.get(image, "train")

    def add_columns(self, image: str, values: Mapping[str, str], file: str, line: int | None = None) -> None:
        """Record a table's other columns as the image's attributes. A `split` column supplies its split."""
        self.entries[image].add_attributes(values.items())
        for heading, text in values.items():
            self.add_remark(file, heading, text, image)
        if split_name := values.get("split"):
            if parse_split_name(split_name) is None:
                self.report_bad_label(
                    file, f"split is {split_name!r}. Use train, val or test, or leave it empty.", image, line
                )
            self.put_in_split(image, parse_split_name(split_name), file)


def is_split_list(tree: FileTree, name: str) -> bool:
    """Return whether a text file is a list of a split's images, such as train.txt."""
    return parse_split_name(stem(name)) is not None and not tree.has_image_for(name)
