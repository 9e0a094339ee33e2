"""CVAT's own XML, for images and for video: boxes, ellipses, polygons, lines, cuboids and masks."""

import posixpath
import re
from bisect import bisect_right
from collections.abc import Hashable
from contextlib import suppress
from itertools import accumulate
from xml.etree.ElementTree import Element

import numpy as np

from threatscope.datasets.formats import shapes
from threatscope.datasets.formats.documents import load_xml, refuse_malformed
from threatscope.datasets.formats.file_tree import AmbiguousImageError, FileTree, parse_split_name, split_of_file
from threatscope.datasets.formats.labels import (
    Box,
    Labels,
    declared_size,
    extent,
    is_model_score,
    is_true,
    parse_numbers,
)
from threatscope.datasets.formats.signatures import format_of
from threatscope.io.file_names import stem

MAX_XML_BYTES = 256 << 20
_CUBOID_KEYS = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


def files(tree: FileTree) -> list[str]:
    return [name for name in tree.ending(".xml") if not tree.has_image_for(name) and format_of(tree, name) == "cvat"]


def recognises(tree: FileTree) -> bool:
    return bool(files(tree))


def read(tree: FileTree) -> Labels:
    labels = Labels(tree)
    for file in files(tree):
        labels.used.add(file)
        with refuse_malformed(tree, file, "CVAT's XML"):
            _read_file(labels, load_xml(tree, file, MAX_XML_BYTES), file)
    return labels


def _read_file(labels: Labels, root: Element, file: str) -> None:
    declared = [label for label in root.iterfind("meta/*/labels/label") if label.find("parent") is None]
    labels.declare(label.findtext("name", "") for label in declared if label.findtext("type") != "tag")
    subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or ""
    frames: dict[int, str | None] = {}
    tasks: dict[str, Hashable] = {}
    annotated = set()
    for element in root.iterfind("image"):
        image = labels.locate(file, posixpath.join(element.get("subset", ""), element.attrib["name"]))
        if element.get("id", "").isdecimal():
            frames[int(element.attrib["id"])] = image
        if image is None:
            continue
        entry = labels.entries[image]
        tasks[image] = (element.get("task_id"), element.get("subset"))
        entry.declared_wh = declared_size(element.get("width"), element.get("height"))
        labels.put_in_split(image, parse_split_name(element.get("subset", subset)) or split_of_file(file), file)
        for shape in element:
            annotated.add(image)
            if not is_true(shape.get("outside")):
                _read_shape(labels, shape, shape, file, image)
    if root.find("track") is not None:
        if not frames:
            frames = _video_frames(labels, root, file)
            tasks |= _video_tasks(root, frames)
        annotated |= _read_tracks(labels, root, frames, file)
    labels.mark_listed(tasks, annotated)


def _video_tasks(root: Element, frames: dict[int, str | None]) -> dict[str, Hashable]:
    """Each frame's task and subset. A project numbers its frames through its tasks, and has a folder a subset."""
    stops = root.iterfind("meta/project/tasks/task/stop_frame")
    ends = list(accumulate(int(stop.text or 0) + 1 for stop in stops))
    return {image: (bisect_right(ends, frame), posixpath.dirname(image)) for frame, image in frames.items() if image}


def _video_frames(labels: Labels, root: Element, file: str) -> dict[int, str | None]:
    """The images of an export for video, which names none: CVAT saves them as frame_000000 and so on."""
    size = root.find("meta//original_size")
    last = max((int(stop.text or 0) for stop in root.iterfind("meta//stop_frame")), default=None)
    if root.find("meta/project") is not None:
        last = None  # Each task counts its own frames, while the tracks count through the project.
    frames: dict[int, str | None] = {}
    for name in sorted({stem(image) for image in labels.entries}):
        if (found := re.fullmatch(r"frame_(\d+)", name, re.IGNORECASE)) and (last is None or int(found[1]) <= last):
            with suppress(AmbiguousImageError):  # It is reported if a track reaches the frame.
                if image := labels.tree.image_named(name, file):
                    frames[int(found[1])] = image
                    if size is not None and last is not None:
                        labels.entries[image].declared_wh = declared_size(*map(size.findtext, ("width", "height")))
    return frames


def _read_tracks(labels: Labels, root: Element, frames: dict[int, str | None], file: str) -> set[str]:
    """Returns the images on which a track has a shape."""
    annotated = set()
    numbered = np.array(sorted(frames))
    for track in root.iterfind("track"):
        name = track.get("label", "")
        shown_since = None
        for shape in sorted(track, key=lambda shape: int(shape.attrib["frame"])):
            frame = int(shape.attrib["frame"])
            if shown_since is not None:
                skipped = numbered[numbered.searchsorted(shown_since + 1) : numbered.searchsorted(frame)]
                for crossed in filter(None, map(frames.get, skipped.tolist())):
                    labels.no_box(file, f"a {name} track passes through between two key frames", crossed)
            shown_since = None if is_true(shape.get("outside")) else frame
            if shown_since is None:
                continue
            if frame not in frames:
                frames[frame] = labels.locate(file, f"frame_{frame:06}")
            if image := frames[frame]:
                labels.entries[image].labelled = True
                annotated.add(image)
                _read_shape(labels, shape, track, file, image)
    return annotated


def _read_shape(labels: Labels, shape: Element, owner: Element, file: str, image: str) -> None:
    """The `owner` has the class and the source. It is the shape's track, or else the shape itself."""
    name = owner.get("label", "")
    if shape.tag == "tag":
        labels.tag(file, name, image)
        return
    with labels.reporting_faults(file, image, f"a <{shape.tag}> on {image}"):
        entry = labels.entries[image]
        if box := _box(shape, name, entry.declared_wh, file):
            difficult = is_true(shape.findtext("attribute[@name='difficult']"))
            # A model's shape becomes `semi-auto` when someone edits it, and keeps its score.
            score = shape.findtext("attribute[@name='score']") if owner.get("source") in (None, "file") else None
            predicted = owner.get("source") == "auto" or is_model_score(score)
            labels.add(image, box._replace(difficult=difficult, predicted=predicted))
        else:
            labels.no_box(file, f"a {name} is drawn as <{shape.tag}>", image, always=True)


def _box(shape: Element, name: str, size_wh: tuple[float, float] | None, file: str) -> Box | None:
    """None for a shape that does not show how large its object is, such as points or a skeleton."""

    def values(*keys: str) -> list[float]:
        return parse_numbers(shape.attrib[key] for key in keys)

    # Datumaro writes the rotation as one of the shape's attributes.
    (rotation,) = parse_numbers([shape.get("rotation") or shape.findtext("attribute[@name='rotation']") or 0])
    match shape.tag:
        case "box":
            return Box(name, shapes.around_rotated(values("xtl", "ytl", "xbr", "ybr"), rotation), file)
        case "ellipse":
            x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
            return Box(name, shapes.around_ellipse(x, y, radius_x, radius_y, rotation), file)
        case "polygon" | "polyline":
            points = shapes.flat_points(pair.split(",") for pair in shape.attrib["points"].strip("; ").split(";"))
            return shapes.polygon_box(name, points, file) if shape.tag == "polygon" else Box(name, extent(points), file)
        case "cuboid":
            return Box(name, extent(values(*_CUBOID_KEYS)), file)
        case "mask":
            left, top, width, height = map(int, values("left", "top", "width", "height"))
            shapes.check_mask_size(width, height)
            # The runs go along the rows of the mask's own box, and begin with the background.
            runs = [int(run) for run in shape.attrib["rle"].split(",")]
            if sum(runs) > width * height:
                raise ValueError(f"its runs cover {sum(runs)} pixels, but its box has {width * height}")
            patch = np.zeros((height, width), bool)
            patch.flat[: sum(runs)] = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
            box = shapes.mask_box(name, patch, (left, top), size_wh or (left + width, top + height), file)
            return box if size_wh else box._replace(mask=None)
    return None
