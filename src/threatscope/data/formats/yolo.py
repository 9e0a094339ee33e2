"""YOLO: a text file an image, with a row for each box or polygon, in shares of the image's sides."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from threatscope.data.dataset import SPLITS
from threatscope.data.formats.labels import Box, Labels, extent, numbers
from threatscope.data.formats.text_files import first_row, has_named_classes, label_files, rows
from threatscope.data.formats.tree import Tree, fold, split_named
from threatscope.errors import ThreatscopeError

_NAME_LISTS = ("classes.txt", "labels.txt", "classes.names", "obj.names", "_darknet.labels")


def recognises(tree: Tree) -> bool:
    row = first_row(tree)
    return row is not None and not has_named_classes(row)


def read(tree: Tree, unless_named: Sequence[str] = ()) -> Labels:
    """`unless_named` are the classes to assume where no file names them."""
    labels = Labels(tree)
    source, config = _config(tree)
    labels.classes = _names(tree, source, config) or list(unless_named)
    named_by = posixpath.basename(source or next(iter(tree.called(*_NAME_LISTS)), "the format"))
    if config and (listed := _names(tree, "", {})) and list(map(fold, listed)) != list(map(fold, labels.classes)):
        labels.report(
            "classes-disagree",
            "warning",
            source,
            "a list of classes beside the labels differs from this file's, which is used.",
        )
    for file, image in labels.one_file_each(label_files(tree)):
        for line, fields in rows(tree, file):
            try:
                # A pose's keypoints follow its box.
                class_id, *values = numbers(fields[:5] if "kpt_shape" in config else fields)
                xyxy, mask = _shape(values)
                if class_id < 0 or not class_id.is_integer():
                    raise ValueError(f"the class is {fields[0]}, but should be a whole number from 0")
            except ValueError as error:
                labels.bad(file, f"{error}. Correct the line.", image, line)
                continue
            if labels.classes and class_id >= (count := len(labels.classes)):
                message = (
                    f"class {class_id:.0f}, but {named_by} names only {count} classes (0-{count - 1}). "
                    "Add the class there, or correct the line."
                )
                labels.report("unknown-class", "error", file, message, image, line)
                continue
            name = labels.classes[int(class_id)] if labels.classes else f"{class_id:.0f}"
            labels.entries[image].boxes.append(Box(name, xyxy, file, line, relative=True, mask=mask))
    if not labels.classes:
        used = {box.name for entry in labels.entries.values() for box in entry.boxes}
        labels.classes = sorted(used, key=int)
        if used:
            message = "no data.yaml or classes.txt names the classes, so they go by their numbers."
            labels.report("unnamed-classes", "warning", "", message)
    if not _take_splits(labels, source, config):
        labels.take_split_lists()
    return labels


def _shape(values: list[float]) -> tuple[list[float], list[list[float]] | None]:
    if max(values, default=0) > 2:
        raise ValueError(
            f"{max(values):g} looks like pixels, but YOLO's coordinates are shares of the image, from 0 to 1"
        )
    if len(values) == 4:
        x, y, width, height = values
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2], None
    if len(values) >= 6 and len(values) % 2 == 0:
        return extent(values), [values]
    raise ValueError(f"{len(values)} numbers follow the class, but a box has 4 and a polygon has 3 or more pairs")


def _config(tree: Tree) -> tuple[str, dict[str, Any]]:
    """The YAML file that names the classes. All values stay text, so that a class called `no` or `007` survives."""
    configs = {}
    for file in tree.ending(".yaml", ".yml"):
        text = tree.text(file)
        if not re.search(r"\bnames\b", text, re.IGNORECASE):
            continue
        try:
            content = YAML(typ="base").load(text.expandtabs(2).replace("\N{NO-BREAK SPACE}", " "))
        except YAMLError as error:
            raise ThreatscopeError(f"{tree.show(file)} is not valid YAML: {' '.join(str(error).split())}") from None
        if isinstance(content, dict) and "names" in (
            config := {fold(str(key)): value for key, value in content.items()}
        ):
            configs[file] = config
    _all_agree(tree, {file: _names(tree, file, config) for file, config in configs.items()})
    return next(iter(configs.items()), ("", {}))


def _names(tree: Tree, source: str, config: dict[str, Any]) -> list[str]:
    if not config:
        lists = {
            file: [name.strip() for name in tree.text(file).strip().splitlines()] for file in tree.called(*_NAME_LISTS)
        }
        _all_agree(tree, lists)
        source, names = next(iter(lists.items()), ("", []))
    elif isinstance(names := config["names"], dict) and all(str(key).isdecimal() and len(key) < 6 for key in names):
        by_id = {int(key): name for key, name in names.items()}
        names = [by_id.get(class_id, str(class_id)) for class_id in range(max(by_id, default=-1) + 1)]
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise ThreatscopeError(
            f"{tree.show(source)}: the classes should be a list of names with no gaps, or a map from ids to names."
        )
    return names


def _all_agree(tree: Tree, names: dict[str, list[str]]) -> None:
    files = list(names)
    for other in files[1:]:
        if list(map(fold, names[other])) != list(map(fold, names[files[0]])):
            raise ThreatscopeError(f"{tree.show(files[0])} and {tree.show(other)} name different classes. Remove one.")


def _take_splits(labels: Labels, source: str, config: dict[str, Any]) -> bool:
    """Follow the YAML file's paths. Images given whole for two splits belong to the first, and the other is drawn."""
    given = {split_named(key): value for key, value in config.items()}
    members: dict[str, set[str]] = {}
    for split in SPLITS:
        paths = given.get(split) or []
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
    """The path may start on another machine or with Roboflow's `../`, so its longest tail that exists counts."""
    parts = [part for part in fold(path).replace("\\", "/").split("/") if part.strip(".")]
    for start in range(len(parts)):
        tail = posixpath.join(fold(beside), *parts[start:])
        if lists := [name for name in labels.tree.ending(".txt") if tail.endswith(".txt") and fold(name) == tail]:
            return labels.listed_in(lists[0])
        if images := [name for name in labels.tree.images if fold(name).startswith(tail + "/")]:
            # A tail such as `images`, left of a missing `test/images`, must not claim every split's images.
            return [] if start and any(map(split_named, parts[:start][-1:])) else images
    return []
