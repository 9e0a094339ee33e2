"""A training image, put together from parts of labelled source images. Each part is resampled once, into its place."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.boxes import areas
from threatscope.core.detections import NO_DETECTIONS, Detections
from threatscope.core.letterbox import PADDING
from threatscope.datasets.coco_masks import mask_to_polygons
from threatscope.datasets.dataset import CORNERS, Dataset
from threatscope.training.cache import ImageCache
from threatscope.training.scored_boxes import join_detections, select_detections

Region = tuple[int, int, int, int]  # Left, top, right and bottom, in a training image.
Outline = list[Floats]  # An object's polygons, each (points, 2).

MIN_BOX_SIDE = 2  # Pixels. A box that is cut to this or less is dropped.
MASK_STRIDE = 4  # Pixels of the image for each pixel of its masks.


class SourceImage(NamedTuple):
    """The labels of one image of the dataset, in the pixels of its cached copy."""

    sha256: str
    classes: NDArray[np.int64]
    boxes_xyxy: Floats
    outlines: list[Outline]  # One for each box if masks are learnt, and none otherwise.
    # The last two are for a model's labels. A score is what is taught for a box, and is 1 for a person's label.
    scores: Floats | None = None
    # These boxes are too unlikely for a window to centre on, but what they hold may not be background.
    doubtful: Detections = NO_DETECTIONS


class RunState(NamedTuple):
    """How far a run has come. A batch depends on this and the seed, and on nothing else."""

    step: int
    progress: float = 0.0  # The share of the run that is done.


def list_source_images(dataset: Dataset, cache: ImageCache, with_context: bool, with_masks: bool) -> list[SourceImage]:
    """List the dataset's images, each as often as an epoch shows it. Crowd boxes are left out."""
    boxes = dataset.boxes if with_context else dataset.threat_boxes
    boxes = boxes.filter(crowd=False).with_row_index()
    rows_by_image = dict(boxes.group_by("image").agg("index").iter_rows())
    classes = boxes["class_id"].to_numpy().astype(np.int64)
    boxes_xyxy = boxes.select(CORNERS).to_numpy()

    sources: list[SourceImage] = []
    for name, sha256, uses, width, height in dataset.images.select("name", "sha256", "uses", "width", "height").rows():
        rows = rows_by_image.get(name, [])
        scale_xy = np.divide(cache[sha256].shape[1::-1], (width, height))
        outlines = []
        if with_masks:
            for row in rows:
                polygons = mask_to_polygons(boxes["mask"][row], (width, height))
                outlines.append([points * scale_xy for points in polygons])
        source = SourceImage(sha256, classes[rows], boxes_xyxy[rows] * np.tile(scale_xy, 2), outlines)
        sources += [source] * uses
    return sources


def transform_boxes(boxes_xyxy: Floats, linear: Floats) -> Floats:
    """Apply a (2, 2) linear map that scales, mirrors or transposes to (..., 4) boxes."""
    top_left, bottom_right = boxes_xyxy[..., :2], boxes_xyxy[..., 2:]
    centres = (top_left + bottom_right) / 2 @ linear.T
    half_sizes = (bottom_right - top_left) @ np.abs(linear.T) / 2
    return np.concatenate([centres - half_sizes, centres + half_sizes], -1)


class TrainingImage:
    """The pixels of one training image, and the labels of all that has been placed in it."""

    def __init__(self, rgb: Pixels, min_visible_share: float) -> None:
        """Draw into `rgb`. A box is kept if more than `min_visible_share` of its area shows."""
        self.rgb = rgb
        self.min_visible_share = min_visible_share
        self.classes = np.empty(0, np.int64)
        self.boxes_xyxy = np.empty((0, 4))
        self.scores = np.empty(0)
        self.doubtful = NO_DETECTIONS  # As in `SourceImage`.
        self.is_model_labelled = False
        self.moved_instances: NDArray[np.int32] | None = None  # `instances`, once a user's augmentation has moved them.
        self._outlines: list[tuple[Outline, Region]] = []

    def place(self, source: SourceImage, pixels: Pixels, affine: Floats, region: Region, fill: int = PADDING) -> Pixels:
        """Fill a region from a source image, add the labels that show there, and return a view of the region.

        `affine` is (2, 3), and maps the source's `pixels` to this image. Beyond the source, the grey level is `fill`.
        """
        x1, y1, x2, y2 = region
        window = self.rgb[y1:y2, x1:x2]
        _warp_into(window, pixels, affine, region, fill)
        if len(source.classes):
            self._add_labels(source, affine, region)
        if len(source.doubtful.scores):
            self._add_doubtful(source.doubtful, affine, region)
        return window

    def labels(self) -> Detections:
        """Return the labelled boxes, and after them the doubtful ones."""
        return join_detections([Detections(self.boxes_xyxy, self.scores, self.classes), self.doubtful])

    def erase_doubtful(self) -> None:
        """Paint the doubtful boxes grey, so that what they hold is not taught as background. Labelled objects stay."""
        is_erased = np.zeros(self.rgb.shape[:2], bool)
        for boxes_xyxy, value in ((self.doubtful.boxes_xyxy, True), (self.boxes_xyxy, False)):
            for x1, y1, x2, y2 in boxes_xyxy.round().astype(int).tolist():
                is_erased[y1:y2, x1:x2] = value
        self.rgb[is_erased] = PADDING
        self.doubtful = NO_DETECTIONS

    def masks(self) -> NDArray[np.int32]:
        """Return `instances` at the stride at which masks are learnt, as (H/4, W/4)."""
        return self.instances()[MASK_STRIDE // 2 :: MASK_STRIDE, MASK_STRIDE // 2 :: MASK_STRIDE]

    def instances(self) -> NDArray[np.int32]:
        """Return an (H, W) map that is k + 1 where the kth box's object lies. Smaller objects lie on top."""
        if self.moved_instances is not None:
            return self.moved_instances
        plane = np.zeros(self.rgb.shape[:2], np.int32)
        for index in np.argsort(-areas(self.boxes_xyxy)).tolist():
            outline, (x1, y1, x2, y2) = self._outlines[index]
            for points in outline:  # One call for all polygons would leave a hole where two overlap.
                in_region = np.rint(points - (x1, y1) - 0.5).astype(np.int32)
                cv2.fillPoly(plane[y1:y2, x1:x2], [in_region], index + 1)
        return plane

    def _add_labels(self, source: SourceImage, affine: Floats, region: Region) -> None:
        """Add the source's boxes and outlines, cut to the region, unless too little of them is left."""
        linear, shift = affine[:, :2], affine[:, 2]
        cut, is_kept = self._move_boxes(source.boxes_xyxy, affine, region)
        self.classes = np.concatenate([self.classes, source.classes[is_kept]])
        self.boxes_xyxy = np.concatenate([self.boxes_xyxy, cut[is_kept]])
        scores = np.ones(len(cut)) if source.scores is None else source.scores
        self.scores = np.concatenate([self.scores, scores[is_kept]])
        for outline, is_shown in zip(source.outlines, is_kept, strict=False):
            if is_shown:
                self._outlines.append(([points @ linear.T + shift for points in outline], region))

    def _add_doubtful(self, doubtful: Detections, affine: Floats, region: Region) -> None:
        cut, is_kept = self._move_boxes(doubtful.boxes_xyxy, affine, region)
        self.doubtful = join_detections([self.doubtful, select_detections(doubtful._replace(boxes_xyxy=cut), is_kept)])

    def _move_boxes(self, boxes_xyxy: Floats, affine: Floats, region: Region) -> tuple[Floats, NDArray[np.bool_]]:
        """Return a source's (N, 4) boxes in this image, cut to the region, and whether enough of each is left."""
        x1, y1, x2, y2 = region
        whole = transform_boxes(boxes_xyxy, affine[:, :2]) + np.tile(affine[:, 2], 2)
        cut = np.minimum(np.maximum(whole, (x1, y1, x1, y1)), (x2, y2, x2, y2))
        shorter_sides = (cut[:, 2:] - cut[:, :2]).min(1)
        return cut, (areas(cut) > self.min_visible_share * areas(whole)) & (shorter_sides > MIN_BOX_SIDE)


def _warp_into(window: Pixels, pixels: Pixels, affine: Floats, region: Region, fill: int) -> None:
    """Resample `pixels` into `window`, which is the view of `region`."""
    x1, y1, x2, y2 = region
    # Warping waits for each row of an image that is not in the CPU's cache. Copying the needed part out first is
    # twice as fast. That part spans the region's corners in the source, with a margin for interpolation.
    corners = cv2.invertAffineTransform(affine) @ ((x1, x2, x1, x2), (y1, y1, y2, y2), (1, 1, 1, 1))
    spans = np.sort(corners)[:, ::3] + np.array([-1, 2])  # The lowest and the highest x, and then those of y.
    (left, right), (top, bottom) = np.maximum(spans, (0, 1)).astype(int).tolist()
    left = min(left, pixels.shape[1] - 1)
    top = min(top, pixels.shape[0] - 1)
    crop = pixels[top:bottom, left:right].copy()

    crop_to_window = affine.copy()
    # The halves are there because OpenCV counts from a pixel's centre.
    crop_to_window[:, 2] += affine[:, :2] @ (left + 0.5, top + 0.5) - (x1 + 0.5, y1 + 0.5)
    cv2.warpAffine(crop, crop_to_window, (x2 - x1, y2 - y1), window, borderValue=(fill,) * 3)
