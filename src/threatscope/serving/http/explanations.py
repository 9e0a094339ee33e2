"""Draws the pictures that /explain adds to a result."""

from typing import Any

from threatscope.core.arrays import Pixels
from threatscope.core.results import Result
from threatscope.io.drawing import data_uri, draw_boxes
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.pictures import HeatMaps, annotate_image

MOST_HEAT_MAPS = 6
PICTURE_SIDE = 900  # The longer side of the annotated picture, in pixels.


class Illustrator:
    """Draws a result's pictures, on one thread only. It loads a model's PyTorch network for its first heat map."""

    def __init__(self) -> None:
        self._detector: Detector | None = None  # The model that `_heat_maps` was loaded for.
        self._heat_maps: HeatMaps | None = None

    def draw(self, detector: Detector, pixels: Pixels, result: Result) -> dict[str, Any]:
        """Return the answer's keys `picture` and `heat_maps`. `pixels` is the decoded image that gave `result`."""
        scale = PICTURE_SIDE / max(result.size_wh)
        detections = [detection.scaled(scale) for detection in result.detections]
        opaque_boxes_xyxy = [[value * scale for value in box] for box in result.opaque_boxes_xyxy]
        picture = annotate_image(
            detector, draw_boxes(pixels, PICTURE_SIDE), detections, result.reasons, opaque_boxes_xyxy
        )
        return {"picture": data_uri(picture), "heat_maps": self._draw_heat_maps(detector, pixels, result)}

    def _draw_heat_maps(self, detector: Detector, pixels: Pixels, result: Result) -> list[dict[str, Any]]:
        has_threat = any(detection.name not in detector.manifest.context for detection in result.detections)
        if not has_threat or not detector.manifest.interface.has_heat_maps:
            return []
        if self._heat_maps is None or self._detector is not detector:
            self._heat_maps = HeatMaps(detector)
            self._detector = detector
        heat_maps = self._heat_maps.explain(pixels, result, MOST_HEAT_MAPS)
        return [detection.as_json() | {"picture": data_uri(picture)} for detection, picture in heat_maps]
