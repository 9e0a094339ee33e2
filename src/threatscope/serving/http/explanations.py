"""The pictures that /explain adds to a result."""

from typing import Any

from threatscope.core.arrays import Pixels
from threatscope.core.results import Result
from threatscope.io.drawing import data_uri, draw_boxes
from threatscope.runtime.detector import Detector
from threatscope.serving.scanning.pictures import HeatMaps, annotated

MOST_HEAT_MAPS = 6
PICTURE_SIDE = 900


class Illustrator:
    """For one thread. It keeps the latest model's PyTorch network, which is loaded for the first heat map."""

    def __init__(self) -> None:
        self._heat_maps: tuple[Detector, HeatMaps] | None = None

    def pictures(self, detector: Detector, pixels: Pixels, result: Result) -> dict[str, Any]:
        """The keys `picture` and `heat_maps`. `pixels` is the decoded image that `result` is of."""
        scale = PICTURE_SIDE / max(result.size_wh)
        detections = [detection.scaled(scale) for detection in result.detections]
        opaque_boxes_xyxy = [[value * scale for value in box] for box in result.opaque_boxes_xyxy]
        picture = annotated(detector, draw_boxes(pixels, PICTURE_SIDE), detections, result.reasons, opaque_boxes_xyxy)
        return {"picture": data_uri(picture), "heat_maps": self._heat_maps_of(detector, pixels, result)}

    def _heat_maps_of(self, detector: Detector, pixels: Pixels, result: Result) -> list[dict[str, Any]]:
        has_threat = any(detection.name not in detector.manifest.context for detection in result.detections)
        if not has_threat or not detector.manifest.interface.has_heat_maps:
            return []
        if self._heat_maps is None or self._heat_maps[0] is not detector:
            self._heat_maps = detector, HeatMaps(detector)
        heat_maps = self._heat_maps[1].of(pixels, result, MOST_HEAT_MAPS)
        return [detection.as_json() | {"picture": data_uri(picture)} for detection, picture in heat_maps]
