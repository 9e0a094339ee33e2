"""Label Studio's JSON and JSON-MIN exports: a list of tasks, whose regions are in percent of the image's sides."""

import posixpath
import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from threatscope.config.names import attribute_name
from threatscope.datasets.formats import label_heuristics, shapes
from threatscope.datasets.formats.documents import load_json, refuse_malformed
from threatscope.datasets.formats.file_tree import FileTree, split_of_file
from threatscope.datasets.formats.labels import Box, Labels
from threatscope.datasets.formats.signatures import json_files
from threatscope.datasets.formats.values import declared_size, parse_numbers
from threatscope.io.file_names import suffix
from threatscope.io.images import SUFFIXES

Json = dict[str, Any]
# Why its YOLO and COCO exports cannot say that an image is clean.
EXPORTS_UNLABELLED_TASKS = "Label Studio exports a task that nobody has labelled just as it does a clean one."
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
_SHAPE_KEYS = {"x", "points", "rle", "vertices", "sequence", "imageDataURL"}
_TASK_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time"}


def recognises(tree: FileTree) -> bool:
    """Return whether the folder has a Label Studio JSON export."""
    return bool(json_files(tree, "label-studio"))


def read(tree: FileTree) -> Labels:
    """Read the tasks of the folder's Label Studio exports."""
    labels = Labels(tree)
    for file in json_files(tree, "label-studio"):
        labels.used_files.add(file)
        document = load_json(tree, file)
        with refuse_malformed(tree, file, "Label Studio's JSON"):
            for task in _tasks(document if isinstance(document, list) else [document]):
                _read_task(labels, task, file)
    return labels


def name_on_disk(tree: FileTree, path: str) -> str:
    """Return `path` with the file name that its image has in `tree`, or unchanged if there is no such image.

    Label Studio puts a hash before a file's name when it is uploaded or downloaded. The user's own file has none.
    """
    folder, name = posixpath.split(path)
    without_prefix = _UPLOAD_PREFIX.sub("", unquote(name))
    for candidate in (name, unquote(name), without_prefix, _UPLOAD_PREFIX.sub("", without_prefix)):
        if tree.images_with_stem(candidate):
            return posixpath.join(folder, candidate)
    return path


def _tasks(records: list[Json]) -> list[Json]:
    """Return the tasks in the full export's form. JSON-MIN has a record for each annotation of a task."""
    tasks: dict[Any, Json] = {}
    for index, record in enumerate(records):
        if isinstance(record.get("data"), dict):
            tasks[index] = record
            continue
        task = _task_from_json_min(record)
        earlier = tasks.setdefault(index if task["id"] is None else str(task["id"]), task)
        if earlier is not task:
            earlier["annotations"] += task["annotations"]
    return list(tasks.values())


def _task_from_json_min(task: Json) -> Json:
    """Convert a JSON-MIN record to a task of the full export.

    JSON-MIN has a task's data and its regions side by side, and an `annotation_id` if someone has labelled it.
    """
    regions = [value for values in task.values() if isinstance(values, list) for value in values]
    result = [{"value": region} | region for region in regions if isinstance(region, dict)]
    data = {key: value for key, value in task.items() if key not in _TASK_KEYS}
    for key, value in data.items():
        if isinstance(value, dict) and "choices" in value:
            result.append({"value": value})
        # One choice or one text cannot be told from the task's data, except by its name.
        elif isinstance(value, str) and value and label_heuristics.is_verdict_heading(key):
            result.append({"value": {"choices": [value]}})
    is_labelled = result or task.get("annotation_id") not in (None, "")
    return {"id": task.get("id"), "data": data, "annotations": [{"result": result}] if is_labelled else []}


def _read_task(labels: Labels, task: Json, file: str) -> None:
    """Add a task's image to `labels`, with the regions of one submitted annotation. Without one, it is unlabelled."""
    paths = [_path_in_address(value) for value in task["data"].values() if isinstance(value, str)]
    paths = [path for path in paths if suffix(path) in SUFFIXES]
    if len(set(map(posixpath.basename, paths))) != 1:
        raise ValueError(f"task {task.get('id')} names {len(paths)} images, but should name one")
    image = labels.find_image(file, name_on_disk(labels.tree, paths[0]))
    if image is None:
        return
    entry = labels.entries[image]
    labels.put_in_split(image, split_of_file(file), file)
    columns = {attribute_name(key): str(value) for key, value in task["data"].items() if isinstance(value, str | int)}
    labels.add_columns(image, columns, file)
    for key, values in task["data"].items():
        for text in values if isinstance(values, list) else ():  # JSON-MIN has several texts as a list.
            if isinstance(text, str):
                labels.add_remark(file, attribute_name(key), text, image)

    annotations = task.get("annotations") or task.get("completions") or []
    submitted = [item for item in annotations if not (item.get("was_cancelled") or item.get("skipped"))]
    if not submitted:
        if annotations or task.get("drafts") or task.get("predictions"):
            labels.add_doubt("unlabelled", file, "its task was skipped, or has only a draft or a prediction.", [image])
        return
    chosen = max(reversed(submitted), key=_precedence)
    if len(submitted) > 1:
        message = (
            f"{image} has {len(submitted)} annotations. The ground truth is used, or else the latest that has regions. "
            "Mark the right one as ground truth."
        )
        labels.report("several-annotations", "warning", file, message, image)
    entry.labelled = True
    with labels.catch_malformed(file, image, f"the task of {image}"):
        _read_result(labels, chosen["result"], file, image)


def _precedence(annotation: Json) -> tuple[bool, bool, bool, str]:
    """Return the key by which the best of a task's annotations is the greatest: ground truth, has regions, latest."""
    changed = annotation.get("updated_at") or annotation.get("created_at") or ""
    result = annotation.get("result") or []
    has_regions = any(_SHAPE_KEYS.intersection(item.get("value") or ()) for item in result)
    return bool(annotation.get("ground_truth")), has_regions, bool(result), str(changed)


def _path_in_address(address: str) -> str:
    """Return the path in an address such as `/data/upload/1/a.jpg`, `/data/local-files/?d=a.jpg` or a signed URL."""
    if not re.match(r"https?://|/data/", address):
        return address.replace("\\", "/")
    parts = urlsplit(address)
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/")


def _merge_regions(result: list[Json]) -> list[Json]:
    """Return an annotation's regions. A region's shape, its class and its choices may be separate items with one id."""
    regions: dict[Any, Json] = {}
    for index, item in enumerate(result):
        if "value" in item:  # A relation has none.
            sizes = {key: item[key] for key in ("original_width", "original_height") if key in item}
            key = item.get("id") or index
            # Regions that were imported may share an id, but then they differ in their position.
            if any(regions.get(key, {}).get(name, value) != value for name, value in item["value"].items()):
                key = index
            regions.setdefault(key, {}).update(item["value"] | sizes)
    return list(regions.values())


def _read_result(labels: Labels, result: list[Json], file: str, image: str) -> None:
    """Add an annotation's regions to `image`: shapes as boxes, choices as tags, and texts as remarks."""
    for region in _merge_regions(result):
        names = [name for key, value in region.items() if key.endswith("labels") for name in value]
        if not region.keys() & _SHAPE_KEYS:
            for name in names + region.get("choices", []) + [path[-1] for path in region.get("taxonomy", [])]:
                labels.add_image_tag(file, name, image)
            texts = region.get("text") or []
            for text in texts if isinstance(texts, list) else [texts]:
                labels.add_remark(file, "text", str(text), image)
        elif box := _box(region, file):
            if not box.relative:
                labels.entries[image].declared_wh = _original_size(region)
            for name in dict.fromkeys(names or region.get("choices") or [""]):
                labels.add(image, box._replace(name=name))
        else:
            drawn = f"a {' or '.join(names) or 'region'} is neither a rectangle, an ellipse, a polygon nor a brush mask"
            labels.doubt_mark_without_box(file, drawn, image, always=True)


def _box(region: Json, file: str) -> Box | None:
    """Return the region's box, as yet without a class, or None if the shape does not show its object's size."""
    if "rle" in region:
        width, height = map(int, _original_size(region))
        return shapes.mask_box("", _brush_mask(region["rle"], width, height), (0, 0), (width, height), file)
    if "points" in region:
        shares = [value / 100 for value in shapes.flat_points(region["points"])]
        return shapes.polygon_box("", shares, file)._replace(relative=True)
    is_ellipse = "radiusX" in region
    if not is_ellipse and "height" not in region:
        return None
    (rotation,) = parse_numbers([region.get("rotation") or 0])
    # An angle holds in pixels: percentages stretch the two axes differently.
    size_wh = _original_size(region) if rotation else (1.0, 1.0)
    sides = (*size_wh, *size_wh)
    keys = ("x", "y", "radiusX", "radiusY") if is_ellipse else ("x", "y", "width", "height")
    values = [value / 100 * side for value, side in zip(parse_numbers(region[key] for key in keys), sides, strict=True)]
    if is_ellipse:
        x, y, radius_x, radius_y = values
        xyxy = shapes.around_ellipse(x, y, radius_x, radius_y, rotation)
    else:
        xyxy = shapes.around_rotated(shapes.from_xywh(values), rotation, pivot_xy=values[:2])
    return Box("", [value / side for value, side in zip(xyxy, sides, strict=True)], file, relative=True)


def _original_size(region: Json) -> tuple[float, float]:
    if size_wh := declared_size(region.get("original_width"), region.get("original_height")):
        return size_wh
    raise ValueError("a rotated or painted region has no original_width and original_height")


def _brush_mask(encoded: list[int], width: int, height: int) -> NDArray[np.bool_]:
    """An (H, W) mask, from the bit-packed runs of a brush's RGBA pixels.

    The header gives the count of values, the bits of a value, and four widths for a run's length. A run is a flag
    for one repeated value, the choice of a width, the length, and then its value or values.
    """
    shapes.check_mask_size(width, height)
    bits = (np.unpackbits(np.array(encoded, np.uint8)) + ord("0")).tobytes()
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("a brush mask is cut short")
        return int(bits[position - count : position], 2)

    if (total := take(32)) != 4 * width * height:
        raise ValueError(f"a brush mask is not of {width}x{height} pixels")
    value_bits = take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    painted = np.zeros(total, bool)
    start = 0
    while start < total:
        is_repeated = take(1)
        length = take(length_bits[take(2)]) + 1
        painted[start : start + length] = take(value_bits) if is_repeated else [take(value_bits) for _ in range(length)]
        start += length
    return painted.reshape(height, width, 4)[..., 3]
