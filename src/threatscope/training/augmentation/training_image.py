"""A training picture put together from parts of labelled images. Each part is resampled once, straight into place."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.boxes import areas
from threatscope.core.preprocessing import PADDING
from threatscope.datasets.coco_masks import mask_to_polygons
from threatscope.datasets.dataset import CORNERS, Dataset
from threatscope.training.cache import ImageCache

Region = tuple[int, int, int, int]  # Corners on a canvas.
Spot = tuple[int, float, float]  # An image's number, and a point in it.

LEAST_SIDE = 2  # Pixels of a box that is still taught.
MASK_STRIDE = 4


class Labelled(NamedTuple):
    """An image's labels, in the pixels of its cached copy."""

    number: int  # Its first place in the list of all.
    sha256: str
    classes: NDArray[np.int64]
    boxes_xyxy: Floats
    outlines: list[list[Floats]]  # For each box, if masks are learnt.


class Moment(NamedTuple):
    """All that a batch depends on, besides the seed."""

    step: int
    progress: float = 0.0  # The share of the run that is done.
    false_alarms: Sequence[Spot] = ()


def labelled(dataset: Dataset, cache: ImageCache, context: bool, masks: bool) -> list[Labelled]:
    """Each image, as often as an epoch shows it."""
    boxes = (dataset.boxes if context else dataset.threat_boxes).filter(crowd=False).with_row_index()
    rows = dict(boxes.group_by("image").agg("index").iter_rows())
    classes, corners = boxes["class_id"].to_numpy().astype(np.int64), boxes.select(CORNERS).to_numpy()
    images: list[Labelled] = []
    for name, sha256, uses, *size_wh in dataset.images.select("name", "sha256", "uses", "width", "height").rows():
        own, scale = rows.get(name, []), np.divide(cache[sha256].shape[1::-1], size_wh)
        outlines = [
            [part * scale for part in mask_to_polygons(boxes["mask"][row], tuple(size_wh))] for row in own if masks
        ]
        images += [Labelled(len(images), sha256, classes[own], corners[own] * np.tile(scale, 2), outlines)] * uses
    return images


def moved(boxes_xyxy: Floats, linear: Floats) -> Floats:
    """The box around each box's inner ellipse. Its corners would make a tilted box too large (Kalra et al. 2021)."""
    low, high = boxes_xyxy[..., :2], boxes_xyxy[..., 2:]
    centres, halves = (low + high) / 2 @ linear.T, np.sqrt((high - low) ** 2 @ linear.T**2) / 2
    return np.concatenate([centres - halves, centres + halves], -1)


class Canvas:
    def __init__(self, rgb: Pixels, least_visible: float) -> None:
        """A box is taught if its part shows `least_visible` of its area."""
        self.rgb, self.least_visible = rgb, least_visible
        self.classes, self.boxes_xyxy = np.empty(0, np.int64), np.empty((0, 4))
        self.parts: list[list[float]] = []  # Each is an image's number, its region and its affine map.
        self._outlines: list[tuple[list[Floats], Region]] = []

    def place(self, image: Labelled, pixels: Pixels, affine: Floats, region: Region, beyond: int = PADDING) -> Pixels:
        """Fill a region, and return its pixels. `affine` is (2, 3), from the image to the canvas."""
        x1, y1, x2, y2 = region
        linear, shift, part = affine[:, :2], affine[:, 2], self.rgb[y1:y2, x1:x2]
        back = cv2.invertAffineTransform(affine)
        reach = np.sort(back @ ((x1, x2, x1, x2), (y1, y1, y2, y2), (1, 1, 1, 1)))[:, ::3] + np.array([-1, 2])
        (left, right), (top, bottom) = np.maximum(reach, (0, 1)).astype(int).tolist()
        left, top = min(left, pixels.shape[1] - 1), min(top, pixels.shape[0] - 1)
        # Warping waits for each row of a cold image. Copying them first is twice as fast.
        source, warp = pixels[top:bottom, left:right].copy(), affine.copy()
        warp[:, 2] += linear @ (left + 0.5, top + 0.5) - (x1 + 0.5, y1 + 0.5)  # OpenCV counts from a pixel's centre.
        cv2.warpAffine(source, warp, (x2 - x1, y2 - y1), part, borderValue=(beyond,) * 3)
        self.parts.append([image.number, *region, *affine.flat])
        if len(image.classes):
            whole = moved(image.boxes_xyxy, linear) + np.tile(shift, 2)
            cut = np.minimum(np.maximum(whole, (x1, y1, x1, y1)), (x2, y2, x2, y2))
            kept = (areas(cut) > self.least_visible * areas(whole)) & ((cut[:, 2:] - cut[:, :2]).min(1) > LEAST_SIDE)
            self.classes = np.concatenate([self.classes, image.classes[kept]])
            self.boxes_xyxy = np.concatenate([self.boxes_xyxy, cut[kept]])
            self._outlines += [
                ([points @ linear.T + shift for points in outline], region)
                for outline, shown in zip(image.outlines, kept, strict=False)
                if shown
            ]
        return part

    def masks(self) -> NDArray[np.int32]:
        """At a quarter of the size: n + 1 where the nth box's object lies. Smaller objects lie on top."""
        plane = np.zeros(self.rgb.shape[:2], np.int32)
        for number in np.argsort(-areas(self.boxes_xyxy)).tolist():
            outline, (x1, y1, x2, y2) = self._outlines[number]
            for points in outline:  # One call for all would leave a hole where two overlap.
                inside = np.rint(points - (x1, y1) - 0.5).astype(np.int32)
                cv2.fillPoly(plane[y1:y2, x1:x2], [inside], number + 1)
        return plane[MASK_STRIDE // 2 :: MASK_STRIDE, MASK_STRIDE // 2 :: MASK_STRIDE]
