"""A detection's heat map, as an array and as a picture. models/heat_maps.py computes the heat."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import cv2
import numpy as np

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.results import Detection
from threatscope.io.drawing import PREDICTED, apply_colour_map, data_uri, draw_boxes

HeatMapMethod = Literal["layercam", "gradcam++"]
DEFAULT_METHOD: HeatMapMethod = "layercam"

PICTURE_SIDE = 640  # Pixels of a picture's longer side.
PEAK_OPACITY = 0.65


@dataclass(frozen=True, eq=False)
class Explanation:
    """A detection with its heat map. In a notebook it shows itself as a picture."""

    detection: Detection
    method: HeatMapMethod
    _pixels: Pixels = field(repr=False)  # The decoded image, which all of its explanations share.
    _network_heat: Floats = field(repr=False)  # Over the whole image, at the network's scale.

    @property
    def heat(self) -> Floats:
        """The heat (H, W), from 0 to 1, in the pixels of the upright original image, as the detection's box is."""
        return _scale_peak_to_one(cv2.resize(self._network_heat, self._pixels.shape[1::-1]))

    def plot(self, longer_side: int = PICTURE_SIDE) -> Pixels:
        """Return the image as RGB (H, W, 3), `longer_side` pixels long, with the box and the heat drawn on it."""
        # The image is made grey, because an X-ray scan has the same colours as the heat.
        grey = self._pixels if self._pixels.ndim == 2 else cv2.cvtColor(self._pixels, cv2.COLOR_RGB2GRAY)
        picture = draw_boxes(grey, longer_side, [(self.detection.box_xyxy, PREDICTED)])
        heat = _scale_peak_to_one(cv2.resize(self._network_heat, picture.shape[1::-1]))
        opacity = PEAK_OPACITY * heat[..., None]
        return (picture * (1 - opacity) + apply_colour_map(heat, cv2.COLORMAP_TURBO) * opacity).astype(np.uint8)

    def _repr_html_(self) -> str:
        from threatscope.core.pages import render

        return render(__file__, explanation=self, picture=data_uri(self.plot()))


class HeatMapSource(Protocol):
    """What the lane's code asks of `models.heat_maps.Explainer`, which it cannot import."""

    def explain(
        self, pixels: Pixels, detections: Sequence[Detection], method: HeatMapMethod = DEFAULT_METHOD
    ) -> list[Explanation]:
        """Return a heat map for each of the detections in a decoded image."""


def _scale_peak_to_one(heat: Floats) -> Floats:
    peak = heat.max()
    return heat / peak if peak > 0 else heat
