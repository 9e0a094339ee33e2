"""Converts an image's boxes to pixels of the upright image, and mends harmless faults such as a box past the edge."""

from typing import Any

import numpy as np

from threatscope.core.boxes import apply_exif_orientation
from threatscope.datasets.coco_masks import mask_to_polygons
from threatscope.datasets.dataset import Finding, Severity
from threatscope.datasets.formats.coco import mask_json
from threatscope.datasets.formats.labels import MAX_RELATIVE_COORDINATE, Box, ImageLabels
from threatscope.datasets.formats.values import extent
from threatscope.datasets.ingestion.raw_dataset import RawDataset
from threatscope.io.images import ImageInfo

# A box with less of its area inside the image is not clipped, but left for validation to refuse.
MIN_SHARE_INSIDE = 0.5
ROUNDING_PIXELS = 2  # A box that passes the edge by no more than this is always clipped, and without a warning.
_UNREPORTED_PIXELS = 0.1  # YOLO's decimals alone can put a box this far past the edge.
_UPRIGHT = 1  # The EXIF orientation that changes nothing.
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.


def place_boxes(name: str, entry: ImageLabels, image: ImageInfo, context: list[str], raw: RawDataset) -> list[Box]:
    """Return the image's boxes in pixels, clipped to the image and without repeats. Their masks become JSON.

    What was mended or is wrong is added to `raw.findings`. If the image loses its only threat, it is set aside.
    """
    size_wh = image.width, image.height
    orientation = _label_orientation(name, entry, image, raw)
    if orientation is None:
        return []
    placed: dict[Any, Box] = {}
    has_lost_threat = False
    for labelled_box in entry.boxes:
        box = _to_pixels(labelled_box, size_wh, orientation)
        x1, y1, x2, y2 = box.xyxy
        if x1 == x2 or y1 == y2:
            has_lost_threat |= box.name not in context
            problem = "has no area, and is left out. Draw it again."
            raw.findings.append(_box_finding(box, name, "empty-box", "warning", problem))
            continue
        if not box.relative and min(size_wh) > MAX_RELATIVE_COORDINATE and _looks_relative(box, raw):
            problem = "is in shares of the image, where pixels are expected. Correct it."
            raw.findings.append(_box_finding(box, name, "bad-label", "error", problem))
        box, clipping = _clip(box, name, size_wh)
        key = (box.name, *box.xyxy, box.crowd)
        if key in placed:
            raw.findings.append(_box_finding(box, name, "repeated-box", "info", "is given twice, and counts once."))
            continue
        placed[key] = box
        if box.crowd:
            problem = "is a crowd, so it is neither trained on nor scored. If it is one object, set its iscrowd to 0."
            raw.findings.append(_box_finding(box, name, "crowd", "warning", problem))
        if clipping:
            raw.findings.append(clipping)
    if has_lost_threat and all(box.name in context for box in placed.values()):
        entry.set_aside = "empty-box"  # Somebody saw a threat in it, so it must not train as clean.
    return list(placed.values())


def box_row(image: str, box: Box, class_id: int | None) -> tuple[Any, ...]:
    """Return the box as a row of the schema BOXES. Its mask must be JSON already."""
    return image, box.name, class_id, *box.xyxy, box.crowd, box.mask, box.file, box.line, box.area, box.difficult


def _label_orientation(name: str, entry: ImageLabels, image: ImageInfo, raw: RawDataset) -> int | None:
    """Return the EXIF orientation to apply to the labels, or None if they were made for an image of another size."""
    size_wh = image.width, image.height
    declared_wh = entry.declared_wh
    if not declared_wh or declared_wh == size_wh or all(box.relative for box in entry.boxes):
        return _UPRIGHT
    if declared_wh != size_wh[::-1]:
        message = (
            f"its labels were made for {declared_wh[0]:g}x{declared_wh[1]:g} pixels, but it has "
            f"{image.width}x{image.height}. Use the image that was labelled, or scale the labels to this one."
        )
        raw.findings.append(Finding("wrong-size", "error", raw.show(name), message, name))
        return None
    if image.orientation not in _SIDEWAYS_ORIENTATIONS:
        return _UPRIGHT
    message = "its labels ignore its EXIF rotation, and were turned with it."
    raw.findings.append(Finding("turned-labels", "info", raw.show(name), message, name))
    return image.orientation


def _clip(box: Box, image: str, size_wh: tuple[int, int]) -> tuple[Box, Finding | None]:
    """Clip a box that lies mostly inside its image. Returns the box, and a finding if the user should know."""
    width, height = size_wh
    x1, y1, x2, y2 = box.xyxy
    overhang = max(-x1, -y1, x2 - width, y2 - height)
    if not (overhang > 0 and x1 < x2 and y1 < y2):
        return box, None
    clipped = max(x1, 0.0), max(y1, 0.0), min(x2, width), min(y2, height)
    area_inside = max(clipped[2] - clipped[0], 0) * max(clipped[3] - clipped[1], 0)
    is_mostly_inside = area_inside >= MIN_SHARE_INSIDE * (x2 - x1) * (y2 - y1)
    is_rounding = overhang <= ROUNDING_PIXELS
    if not is_mostly_inside and not (area_inside and is_rounding):
        return box, None
    box = box._replace(xyxy=clipped)
    if overhang < _UNREPORTED_PIXELS:
        return box, None
    problem = f"passed the edge by {overhang:.3g} px, and was clipped."
    return box, _box_finding(box, image, "clipped-box", "info" if is_rounding else "warning", problem)


def _looks_relative(box: Box, raw: RawDataset) -> bool:
    """Return whether a box that should be in pixels seems to be in shares of its image.

    Among other boxes in pixels, one that covers a whole pixel in the top left corner is taken as just that.
    """
    if not 0 <= min(box.xyxy) <= max(box.xyxy) <= MAX_RELATIVE_COORDINATE:
        return False
    x1, y1, x2, y2 = box.xyxy
    return min(x2 - x1, y2 - y1) < 1 or not raw.has_pixel_boxes


def _box_finding(box: Box, image: str, rule: str, severity: Severity, problem: str) -> Finding:
    message = f"the {box.name} box on {image.rpartition('/')[2]} {problem}"
    return Finding(rule, severity, box.file, message, image, box.line)


def _to_pixels(box: Box, size_wh: tuple[int, int], orientation: int) -> Box:
    """Return the box in pixels of the upright image, whose size is `size_wh`, with its mask as JSON."""
    xyxy = box.xyxy
    mask = box.mask
    if box.relative:
        xyxy = _scale(xyxy, size_wh)
        mask = [_scale(polygon, size_wh) for polygon in mask or []]
    elif orientation != _UPRIGHT:
        xyxy = extent(apply_exif_orientation(np.reshape(xyxy, (2, 2)), orientation, size_wh).ravel().tolist())
        stored_mask = mask_json(mask)
        polygons = mask_to_polygons(stored_mask, size_wh[::-1]) if stored_mask else []
        mask = [apply_exif_orientation(polygon, orientation, size_wh).ravel().tolist() for polygon in polygons]
    return box._replace(xyxy=tuple(round(value, 3) for value in xyxy), mask=mask_json(mask))


def _scale(points: Any, size_wh: tuple[int, int]) -> list[float]:
    """Convert x, y, x, y, ... from shares of the image's sides to pixels."""
    return [round(value * size_wh[index % 2], 3) for index, value in enumerate(points)]
