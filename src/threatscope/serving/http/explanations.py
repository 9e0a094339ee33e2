"""Draws the pictures that /explain adds to a result."""

from typing import Any

from threatscope.core.arrays import Pixels
from threatscope.core.results import Result
from threatscope.io.annotation import annotate_resized
from threatscope.io.drawing import data_uri
from threatscope.runtime.detector import Detector
from threatscope.runtime.explanations import HeatMapMethod
from threatscope.runtime.full_install import NotInstalledError
from threatscope.serving.scanning.pictures import HeatMaps

MOST_HEAT_MAPS = 6
PICTURE_SIDE = 900  # The longer side of the annotated picture, in pixels.


class Illustrator:
    """Draws a result's pictures, on one thread only. It loads a model's PyTorch network for its first heat map."""

    def __init__(self) -> None:
        self._detector: Detector | None = None  # The model that `_heat_maps` was loaded for.
        self._heat_maps: HeatMaps | None = None

    def draw(self, detector: Detector, pixels: Pixels, result: Result, method: HeatMapMethod) -> dict[str, Any]:
        """Return the answer's keys `picture` and `heat_maps`. `pixels` is the decoded image that gave `result`."""
        picture = annotate_resized(detector.bundle.rule.alarm, pixels, result, PICTURE_SIDE)
        try:
            return {"picture": data_uri(picture), "heat_maps": self._draw_heat_maps(detector, pixels, result, method)}
        except NotInstalledError as error:
            return {"picture": data_uri(picture), "heat_maps": [], "heat_maps_error": str(error)}

    def _draw_heat_maps(
        self, detector: Detector, pixels: Pixels, result: Result, method: HeatMapMethod
    ) -> list[dict[str, Any]]:
        has_threat = any(detection.name not in detector.manifest.context for detection in result.detections)
        if not has_threat or not detector.manifest.interface.has_heat_maps:
            return []
        if self._heat_maps is None or self._detector is not detector:
            self._heat_maps = HeatMaps(detector)
            self._detector = detector
        heat_maps = self._heat_maps.explain(pixels, result, MOST_HEAT_MAPS, method)
        return [detection.as_json() | {"picture": data_uri(picture)} for detection, picture in heat_maps]
