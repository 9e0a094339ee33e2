"""Draws a scan's result on its image, for `scan --annotate`, the server's page and `Result.plot` alike."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from threatscope.core.arrays import Pixels
from threatscope.core.decision import Reason
from threatscope.core.results import Detection, Result
from threatscope.io.drawing import draw_boxes, rgb_copy

Colour = tuple[int, int, int]

# RGB colours.
ALARM = (220, 30, 30)
REVIEW = (235, 150, 0)
CONTEXT = (110, 120, 135)
REFERRED = (150, 50, 200)


def annotate_image(
    alarm_thresholds: Mapping[str, float],
    pixels: Pixels,
    detections: Sequence[Detection],
    reasons: Sequence[Reason] = (),
    opaque_boxes_xyxy: Sequence[Sequence[float]] = (),
) -> Pixels:
    """Return an RGB copy of `pixels` with the boxes drawn, and with the reasons named at its top left.

    The boxes must be in the coordinates of `pixels`. A class that has no alarm threshold is drawn as context.
    """
    picture = rgb_copy(pixels)
    for box_xyxy in opaque_boxes_xyxy:
        _draw_box(picture, box_xyxy, "opaque", REFERRED)
    for detection in reversed(detections):  # The best is drawn last, so that it lies on top.
        if detection.name not in alarm_thresholds:
            colour = CONTEXT
        else:
            colour = ALARM if detection.score >= alarm_thresholds[detection.name] else REVIEW
        for part in detection.polygons or []:
            points = np.reshape(part, (-1, 2)).round().astype(np.int32)
            cv2.polylines(picture, [points], True, colour, _line_width(picture))
        _draw_box(picture, detection.box_xyxy, f"{detection.name} {detection.score:.2f}", colour)
    if reasons:
        _draw_label(picture, ", ".join(reasons), 0, 0, REFERRED)
    return picture


def annotate_resized(alarm_thresholds: Mapping[str, float], pixels: Pixels, result: Result, longer_side: int) -> Pixels:
    """Return the decoded image that gave `result`, resized to `longer_side` pixels and then annotated, as RGB."""
    scale = longer_side / max(result.size_wh)
    detections = [detection.scaled(scale) for detection in result.detections]
    opaque_boxes_xyxy = [[value * scale for value in box] for box in result.opaque_boxes_xyxy]
    resized = draw_boxes(pixels, longer_side)
    return annotate_image(alarm_thresholds, resized, detections, result.reasons, opaque_boxes_xyxy)


def _line_width(picture: Pixels) -> int:
    return max(1, round(max(picture.shape[:2]) / 400))


def _draw_box(picture: Pixels, box_xyxy: Sequence[float], label: str, colour: Colour) -> None:
    x1, y1, x2, y2 = map(round, box_xyxy)
    cv2.rectangle(picture, (x1, y1), (x2, y2), colour, _line_width(picture))
    _draw_label(picture, label, x1, y1, colour)


def _draw_label(picture: Pixels, label: str, left: int, bottom: int, colour: Colour) -> None:
    """Write white text on `colour`, moved into the picture if it would stick out."""
    line = _line_width(picture)
    font = cv2.FONT_HERSHEY_SIMPLEX
    (width, height), below = cv2.getTextSize(label, font, 0.4 * line, line)
    x = max(0, min(left, picture.shape[1] - width))
    y = max(bottom, height + below)
    cv2.rectangle(picture, (x, y - height - below), (x + width, y), colour, cv2.FILLED)
    cv2.putText(picture, label, (x, y - below // 2 - 1), font, 0.4 * line, (255, 255, 255), line, cv2.LINE_AA)
