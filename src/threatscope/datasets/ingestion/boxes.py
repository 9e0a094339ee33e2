"""Puts an image's labels into the pixels of the upright image, and mends what is harmless."""

from typing import Any

import numpy as np

from threatscope.core.boxes import apply_exif_orientation
from threatscope.datasets.coco_masks import mask_to_polygons
from threatscope.datasets.dataset import Finding, Severity
from threatscope.datasets.formats.coco import mask_json
from threatscope.datasets.formats.labels import Box, ImageLabels, extent
from threatscope.datasets.ingestion.raw_dataset import RawDataset
from threatscope.io.images import ImageInfo

# A box that loses more of its area to the image's edge is left as it is, for validation to refuse.
MOST_CLIPPED = 0.5
ROUNDING_PIXELS = 2


def place_boxes(name: str, entry: ImageLabels, facts: ImageInfo, context: list[str], reading: RawDataset) -> list[Box]:
    """Adds to the reading's findings, and sets the entry aside if it loses its only threat."""
    findings, shown = reading.findings, reading.show(name)
    size_wh = facts.width, facts.height
    turn = 1
    if entry.declared_wh and entry.declared_wh != size_wh and not all(box.relative for box in entry.boxes):
        if entry.declared_wh != size_wh[::-1]:
            message = (
                f"its labels were made for {entry.declared_wh[0]:g}x{entry.declared_wh[1]:g} pixels, but it has "
                f"{facts.width}x{facts.height}. Use the image that was labelled, or scale the labels to this one."
            )
            findings.append(Finding("wrong-size", "error", shown, message, name))
            return []
        if facts.orientation >= 5:
            turn = facts.orientation
            findings.append(
                Finding(
                    "turned-labels",
                    "info",
                    shown,
                    "its labels ignore its EXIF rotation, and were turned with it.",
                    name,
                )
            )

    placed: dict[Any, Box] = {}
    lost = False
    for given in entry.boxes:
        box = _in_pixels(given, size_wh, turn)
        note = None
        x1, y1, x2, y2 = box.xyxy
        clipped = max(x1, 0.0), max(y1, 0.0), min(x2, facts.width), min(y2, facts.height)
        kept_area = max(clipped[2] - clipped[0], 0) * max(clipped[3] - clipped[1], 0)
        if x1 == x2 or y1 == y2:
            lost |= box.name not in context
            findings.append(_about(box, name, "empty-box", "warning", "has no area, and is left out. Draw it again."))
            continue
        if not box.relative and min(size_wh) > 1.5 and _is_in_shares(box, reading):
            findings.append(
                _about(
                    box, name, "bad-label", "error", "is in shares of the image, where pixels are expected. Correct it."
                )
            )
        if clipped != (x1, y1, x2, y2) and x1 < x2 and y1 < y2:
            over = max(-x1, -y1, x2 - facts.width, y2 - facts.height)
            if kept_area >= (1 - MOST_CLIPPED) * (x2 - x1) * (y2 - y1) or (kept_area and over <= ROUNDING_PIXELS):
                box = box._replace(xyxy=clipped)
                severity: Severity = "info" if over <= ROUNDING_PIXELS else "warning"
                if over >= 0.1:  # Less is the rounding of YOLO's decimals.
                    note = _about(
                        box, name, "clipped-box", severity, f"passed the edge by {over:.3g} px, and was clipped."
                    )
        if placed.setdefault((box.name, *box.xyxy, box.crowd), box) is not box:
            note = _about(box, name, "repeated-box", "info", "is given twice, and counts once.")
        elif box.crowd:
            what = "is a crowd, so it is neither trained on nor scored. If it is one object, set its iscrowd to 0."
            findings.append(_about(box, name, "crowd", "warning", what))
        if note:
            findings.append(note)
    if lost and all(box.name in context for box in placed.values()):
        entry.set_aside = "empty-box"  # Somebody saw a threat in it, so it must not train as clean.
    return list(placed.values())


def box_row(image: str, box: Box, class_id: int | None) -> tuple[Any, ...]:
    """A row of BOXES, for a box whose mask is JSON already."""
    return image, box.name, class_id, *box.xyxy, box.crowd, box.mask, box.file, box.line, box.area, box.difficult


def _is_in_shares(box: Box, reading: RawDataset) -> bool:
    """Among boxes in pixels, one of a whole pixel in the top left corner is just that."""
    if not 0 <= min(box.xyxy) <= max(box.xyxy) <= 1.5:
        return False
    x1, y1, x2, y2 = box.xyxy
    return min(x2 - x1, y2 - y1) < 1 or not reading.has_pixel_boxes


def _about(box: Box, image: str, rule: str, severity: Severity, what: str) -> Finding:
    return Finding(
        rule, severity, box.file, f"the {box.name} box on {image.rpartition('/')[2]} {what}", image, box.line
    )


def _in_pixels(box: Box, size_wh: tuple[int, int], orientation: int) -> Box:
    xyxy, mask = box.xyxy, box.mask
    if box.relative:
        xyxy, mask = _scaled(xyxy, size_wh), mask and [_scaled(part, size_wh) for part in mask]
    if orientation != 1 and not box.relative:
        xyxy = extent(apply_exif_orientation(np.reshape(xyxy, (2, 2)), orientation, size_wh).ravel().tolist())
        parts = mask_to_polygons(stored, size_wh[::-1]) if (stored := mask_json(mask)) else []
        mask = [apply_exif_orientation(part, orientation, size_wh).ravel().tolist() for part in parts]
    return box._replace(xyxy=tuple(round(value, 3) for value in xyxy), mask=mask_json(mask))


def _scaled(points: Any, size_wh: tuple[int, int]) -> list[float]:
    return [round(value * size_wh[place % 2], 3) for place, value in enumerate(points)]
