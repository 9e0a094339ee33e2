"""YOLO: a text file per image, with a row for each box or polygon, in shares of the image's sides."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from threatscope.config.names import fold
from threatscope.datasets.dataset import SPLITS
from threatscope.datasets.formats import label_studio, yolo_rows
from threatscope.datasets.formats.file_tree import FileTree, parse_split_name
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.text_files import label_files, row_format, rows
from threatscope.datasets.formats.values import parse_numbers
from threatscope.datasets.formats.yolo_classes import ClassList, class_lists, list_for
from threatscope.io.file_names import stem

_ADVICE = {
    yolo_rows.KEYPOINTS: "If that is right, say so with kpt_shape in data.yaml.",
    yolo_rows.TRACK_ID: "If it is an angle, give each rotated box by its 4 corners.",
    yolo_rows.SCORE: "Boxes with scores are a model's, so have them checked. "
    "If it is an angle, give each box's 4 corners.",
    yolo_rows.SCORED_KEYPOINTS: "If that is right, say so with kpt_shape in data.yaml, and have the boxes checked.",
}


class _Object(NamedTuple):
    """One row of a label file, with its class's name."""

    line: int
    name: str
    row: yolo_rows.Row
    is_scored_pose: bool


class _File(NamedTuple):
    """One label file, the image that it labels, and its rows."""

    name: str
    image: str
    objects: list[_Object]


def recognises(tree: FileTree) -> bool:
    """Return whether the folder's text files have YOLO's rows."""
    return row_format(tree) == "yolo" or (row_format(tree) is None and _is_from_label_studio(tree))


def read(tree: FileTree, default_classes: Sequence[str] = ()) -> Labels:
    """Read each image's text file, the class names and the splits. `default_classes` apply if no file names any."""
    labels = Labels(tree)
    lists = class_lists(tree) or [ClassList("the format", list(default_classes))]
    labels.used_files.update(listed.file for listed in lists)
    folders = sorted(set(map(posixpath.dirname, label_files(tree)))) or [""]
    by_folder = {folder: list_for(folder, lists, tree) for folder in folders}
    _declare_classes(labels, lists, list(by_folder.values()))
    from_label_studio = _is_from_label_studio(tree)

    def image_name(file: str) -> str | None:
        is_renamed = from_label_studio and not tree.has_image_for(file)
        return label_studio.name_on_disk(tree, stem(file)) if is_renamed else None

    files = []
    for file, image in labels.match_label_files(label_files(tree), image_name):
        classes = by_folder[posixpath.dirname(file)]
        files.append(_File(file, image, _parse_objects(labels, file, image, classes)))
        if from_label_studio and not tree.read_text(file).strip():
            labels.entries[image].labelled = False
            labels.entries[image].unlabelled_because = label_studio.EXPORTS_UNLABELLED_TASKS
    _add_boxes(labels, files)
    if not labels.classes:
        _declare_numbered_classes(labels)
    configs = {listed.file: listed.config for listed in by_folder.values() if listed.config}
    has_outlines = any(box.mask for entry in labels.entries.values() for box in entry.boxes)
    from_cvat = _is_from_cvat(tree, configs.values())
    if from_cvat and not has_outlines:
        labels.warn_of_lossy_export("YOLO")
    yaml_gave_splits = [_read_yaml_splits(labels, source, config) for source, config in configs.items()]
    if not any(yaml_gave_splits):
        labels.read_split_lists()
    if from_cvat:
        labels.unlabel_blank_splits()
    return labels


def _is_from_cvat(tree: FileTree, configs: Iterable[dict[str, Any]]) -> bool:
    """Return whether CVAT wrote the files.

    Its YOLO 1.1 has a folder such as `obj_train_data`. Its Ultralytics YOLO has `path: .` and lists of images.
    """
    if tree.files_named("obj.data") and any(re.search(r"/obj_.+_data(/|$)", folder) for folder in tree.folders):
        return True
    return any(config.get("path") == "." and config.get("train") in ("train.txt", "Train.txt") for config in configs)


def _is_from_label_studio(tree: FileTree) -> bool:
    """Return whether Label Studio wrote the files. Its export has the classes in a `notes.json` too."""
    has_notes = any('"categories"' in tree.read_text(file, 4096) for file in tree.files_named("notes.json"))
    return has_notes and bool(label_files(tree))


def _declare_classes(labels: Labels, lists: list[ClassList], chosen: list[ClassList]) -> None:
    """Declare the classes of the `chosen` lists, and warn of each other list that disagrees with them all."""
    for listed in chosen:
        labels.declare_classes(listed.names)
    for listed in lists:
        if not any(map(listed.agrees_with, chosen)):
            message = (
                f"its classes differ from those of {chosen[0].file}, which are used. "
                "Check which of the two the labels were made with."
            )
            labels.report("classes-disagree", "warning", listed.file, message)


def _declare_numbered_classes(labels: Labels) -> None:
    """Use the ids in the label files as the classes' names, with a warning."""
    labels.classes = sorted({box.name for entry in labels.entries.values() for box in entry.boxes}, key=int)
    if labels.classes:
        message = "no data.yaml or classes.txt names the classes, so they go by their numbers. Add one, or rename."
        labels.report("unnamed-classes", "warning", "", message)


def _parse_objects(labels: Labels, file: str, image: str, classes: ClassList) -> list[_Object]:
    """Return the class and the numbers of each sound row of a label file, and report the other rows."""
    objects = []
    pose = _pose_shape(classes)
    for line, fields in rows(labels.tree, file):
        try:
            class_id, *values = parse_numbers(fields[:5] if "kpt_shape" in classes.config else fields)
            if class_id < 0 or not class_id.is_integer():
                raise ValueError(f"the class is {fields[0]}, but should be a whole number from 0")
        except ValueError as error:
            labels.report_bad_label(file, f"{error}. Correct the line.", image, line)
            continue
        count = len(classes.names)
        if classes.names and class_id >= count:
            message = (
                f"class {class_id:.0f}, but {classes.file} names only {count} classes (0-{count - 1}). "
                "Add the class at the end of that list, or correct the line."
            )
            labels.report("unknown-class", "error", file, message, image, line)
            continue
        name = classes.names[int(class_id)] if classes.names else f"{class_id:.0f}"
        is_scored_pose = pose is not None and yolo_rows.pose_has_scores(fields[1:], *pose)
        objects.append(_Object(line, name, yolo_rows.Row(values, fields[-1]), is_scored_pose))
    return objects


def _pose_shape(classes: ClassList) -> tuple[int, int] | None:
    """Return the count of keypoints, and of the numbers that each has, if the YAML file gives them."""
    sizes = re.findall(r"\d{1,6}", str(classes.config.get("kpt_shape")))
    return (int(sizes[0]), int(sizes[1])) if len(sizes) == 2 else None


def _add_boxes(labels: Labels, files: list[_File]) -> None:
    """Turn the rows of all files into boxes. It takes all rows together to tell polygons from keypoints."""
    layout = yolo_rows.layout_of([parsed.row for file in files for parsed in file.objects])
    passed_over = defaultdict(list)
    for file in files:
        scored = yolo_rows.all_end_in_scores([parsed.row for parsed in file.objects])
        for line, name, row, _ in file.objects:
            try:
                shape = yolo_rows.shape_of(row, layout, scored)
            except ValueError as error:
                labels.report_bad_label(file.name, f"{error}. Correct the line.", file.image, line)
                continue
            box = Box(name, shape.xyxy, file.name, line, relative=True, mask=shape.mask)
            labels.entries[file.image].boxes.append(box)
            if shape.passed_over:
                passed_over[shape.passed_over].append(box)
    has_scored_pose = any(parsed.is_scored_pose for file in files for parsed in file.objects)
    if has_scored_pose or passed_over.keys() & {yolo_rows.SCORE, yolo_rows.SCORED_KEYPOINTS}:
        labels.mark_model_labelled(file.image for file in files)
    for extra, boxes in passed_over.items():
        message = f"the end of this row is taken as {extra}, and passed over. Rows like it: {len(boxes):,}. "
        labels.report("extra-columns", "warning", boxes[0].file, message + _ADVICE[extra], line=boxes[0].line)


def _read_yaml_splits(labels: Labels, source: str, config: dict[str, Any]) -> bool:
    """Put images in the splits that the YAML file `source` gives paths for. Returns whether it gave any.

    Where two splits have exactly the same images, those belong to the first, and the other split is drawn later.
    """
    paths_by_split = {parse_split_name(key): value for key, value in config.items()}
    members: dict[str, set[str]] = {}
    for split in SPLITS:
        paths = paths_by_split.get(split) or []
        paths = [paths] if isinstance(paths, str) else paths
        images = {image for path in paths for image in _images_at(labels, str(path), posixpath.dirname(source))}
        if images and images not in members.values():
            members[split] = images
    for split, images in members.items():
        # With `train: images` and `val: images/val`, the inner folder is not for training.
        inner = [others for others in members.values() if others < images]
        for image in sorted(images.difference(*inner)):
            labels.put_in_split(image, split, source)
    return bool(members)


def _images_at(labels: Labels, path: str, beside: str) -> Iterable[str]:
    """Return the images in the folder or the list at `path`, which is relative to the folder `beside`.

    The path may start on another machine or with Roboflow's `../`, so its longest tail that exists counts.
    """
    parts = [part for part in fold(path).replace("\\", "/").split("/") if part.strip(".")]
    for start in range(len(parts)):
        tail = posixpath.join(fold(beside), *parts[start:])
        if lists := [
            name for name in labels.tree.files_with_suffix(".txt") if tail.endswith(".txt") and fold(name) == tail
        ]:
            return labels.read_image_list(lists[0])
        if images := [name for name in labels.tree.images if fold(name).startswith(tail + "/")]:
            # A tail such as `images`, left of a missing `test/images`, must not claim every split's images.
            return [] if start and any(map(parse_split_name, parts[:start][-1:])) else images
    return []
