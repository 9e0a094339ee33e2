"""CVAT's own XML, for images and for video: boxes, ellipses, polygons, lines, cuboids and masks."""

import posixpath
import re
from bisect import bisect_right
from collections.abc import Hashable
from itertools import accumulate
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from threatscope.datasets.formats import shapes
from threatscope.datasets.formats.documents import load_xml, refuse_malformed
from threatscope.datasets.formats.file_tree import AmbiguousImageError, FileTree, parse_split_name, split_of_file
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.signatures import format_of
from threatscope.datasets.formats.values import declared_size, extent, is_model_score, is_true, parse_numbers
from threatscope.io.file_names import stem

MAX_XML_BYTES = 256 << 20
_CUBOID_KEYS = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


def _cvat_files(tree: FileTree) -> list[str]:
    candidates = (name for name in tree.files_with_suffix(".xml") if not tree.has_image_for(name))
    return [name for name in candidates if format_of(tree, name) == "cvat"]


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has an XML file in CVAT's own format."""
    return bool(_cvat_files(tree))


def read(tree: FileTree) -> Labels:
    """Read the folder's CVAT exports, for images or for video."""
    labels = Labels(tree)
    for file in _cvat_files(tree):
        labels.used_files.add(file)
        with refuse_malformed(tree, file, "CVAT's XML"):
            _read_file(labels, load_xml(tree, file, MAX_XML_BYTES), file)
    return labels


def _read_file(labels: Labels, root: Element, file: str) -> None:
    """Add the classes and shapes of one XML file to `labels`, from its images and from its video tracks."""
    declared = [label for label in root.iterfind("meta/*/labels/label") if label.find("parent") is None]
    labels.declare_classes(label.findtext("name", "") for label in declared if label.findtext("type") != "tag")
    subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or ""
    frames: dict[int, str | None] = {}
    tasks: dict[str, Hashable] = {}
    annotated = set()
    for element in root.iterfind("image"):
        image = labels.find_image(file, posixpath.join(element.get("subset", ""), element.attrib["name"]))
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
    """Return each frame's task and subset. A project numbers its frames through its tasks, with a folder a subset."""
    stops = root.iterfind("meta/project/tasks/task/stop_frame")
    ends = list(accumulate(int(stop.text or 0) + 1 for stop in stops))
    return {image: (bisect_right(ends, frame), posixpath.dirname(image)) for frame, image in frames.items() if image}


def _video_frames(labels: Labels, root: Element, file: str) -> dict[int, str | None]:
    """Return the image of each frame number. An export for video names none, but CVAT saves them as frame_000000."""
    size = root.find("meta//original_size")
    last_frame = max((int(stop.text or 0) for stop in root.iterfind("meta//stop_frame")), default=None)
    if root.find("meta/project") is not None:
        last_frame = None  # Each task counts its own frames, while the tracks count through the project.
    frames: dict[int, str | None] = {}
    for name in sorted({stem(image) for image in labels.entries}):
        match = re.fullmatch(r"frame_(\d+)", name, re.IGNORECASE)
        if not match or (last_frame is not None and int(match[1]) > last_frame):
            continue
        try:
            image = labels.tree.image_named(name, file)
        except AmbiguousImageError:
            continue  # It is reported if a track reaches the frame.
        if image:
            frames[int(match[1])] = image
            if size is not None and last_frame is not None:
                labels.entries[image].declared_wh = declared_size(size.findtext("width"), size.findtext("height"))
    return frames


def _read_tracks(labels: Labels, root: Element, frames: dict[int, str | None], file: str) -> set[str]:
    """Add the tracks' shapes to `labels`, and return the images on which a track has a shape."""
    annotated = set()
    frame_numbers = np.array(sorted(frames))
    for track in root.iterfind("track"):
        name = track.get("label", "")
        previous_key_frame = None
        for shape in sorted(track, key=lambda shape: int(shape.attrib["frame"])):
            frame = int(shape.attrib["frame"])
            if previous_key_frame is not None:
                skipped = frame_numbers[
                    frame_numbers.searchsorted(previous_key_frame + 1) : frame_numbers.searchsorted(frame)
                ]
                for crossed in filter(None, map(frames.get, skipped.tolist())):
                    labels.doubt_mark_without_box(
                        file, f"a {name} track passes through between two key frames", crossed
                    )
            previous_key_frame = None if is_true(shape.get("outside")) else frame
            if previous_key_frame is None:
                continue
            if frame not in frames:
                frames[frame] = labels.find_image(file, f"frame_{frame:06}")
            if image := frames[frame]:
                labels.entries[image].labelled = True
                annotated.add(image)
                _read_shape(labels, shape, track, file, image)
    return annotated


def _read_shape(labels: Labels, shape: Element, shape_or_track: Element, file: str, image: str) -> None:
    """Add one shape to its image. The class and the source are attributes of `shape_or_track`."""
    name = shape_or_track.get("label", "")
    if shape.tag == "tag":
        labels.add_image_tag(file, name, image)
        return
    with labels.catch_malformed(file, image, f"a <{shape.tag}> on {image}"):
        entry = labels.entries[image]
        if box := _box(shape, name, entry.declared_wh, file):
            difficult = is_true(shape.findtext("attribute[@name='difficult']"))
            # A model's shape becomes `semi-auto` when someone edits it, and keeps its score.
            score = (
                shape.findtext("attribute[@name='score']") if shape_or_track.get("source") in (None, "file") else None
            )
            predicted = shape_or_track.get("source") == "auto" or is_model_score(score)
            labels.add(image, box._replace(difficult=difficult, predicted=predicted))
        else:
            labels.doubt_mark_without_box(file, f"a {name} is drawn as <{shape.tag}>", image, always=True)


def _box(shape: Element, name: str, size_wh: tuple[float, float] | None, file: str) -> Box | None:
    """Return the box around a shape, or None if it does not show its object's size, as points or a skeleton do not."""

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
            patch = _decode_runs(shape.attrib["rle"], width, height)
            box = shapes.mask_box(name, patch, (left, top), size_wh or (left + width, top + height), file)
            return box if size_wh else box._replace(mask=None)
    return None


def _decode_runs(rle: str, width: int, height: int) -> NDArray[np.bool_]:
    """Return the (height, width) patch of a mask. CVAT's runs go along its rows, and begin with the background."""
    shapes.check_mask_size(width, height)
    runs = [int(run) for run in rle.split(",")]
    if sum(runs) > width * height:
        raise ValueError(f"its runs cover {sum(runs)} pixels, but its box has {width * height}")
    patch = np.zeros((height, width), bool)
    patch.flat[: sum(runs)] = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    return patch
