"""Collage augmentation: windows around threats, at the scale that will be served. Most of a scan teaches nothing.

A training image is quartered again and again, and each threat is shown in the smallest window that holds it. The whole
grid is shifted at random. Otherwise the network learns from the border where threats lie, and misses them elsewhere.
"""

from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.letterbox import PADDING
from threatscope.core.settings import Section
from threatscope.runtime.tiling import background
from threatscope.training.augmentation.served_crops import ServedCrops
from threatscope.training.augmentation.training_image import (
    Region,
    RunState,
    SourceImage,
    TrainingImage,
    transform_boxes,
)
from threatscope.training.cache import ImageCache

MIN_VISIBLE_SHARE = 0.3  # Of a box's area, for the box to be kept.
MIN_WINDOW_SIDE = 80  # Pixels.
MIN_PIECE_SHARE = 0.7  # The image's edge cuts windows into pieces. One narrower than this share shows background.
# A threat moves in its window as far as it stays whole, but within these shares of the window's side.
JITTER_SHARES = (0.1, 0.6)
# The aspect and the gamma vary by up to e to these powers. In an X-ray gamma is thickness, and keeps a material's hue.
LOG_STRETCH = 0.12
LOG_GAMMA = 0.3
CONTENT_SAMPLES = 16  # The points of an image among which one on its content is drawn.
WHITE = 255

# The share of a long run's images that are one large window. On collages alone, the network would come to rely on them.
SINGLE_WINDOW_SHARE = 0.3
LONG_RUN_PASSES = (25, 75)  # Between these numbers of passes over all threats, that share grows from 0.

_GREY_LEVELS = np.arange(256) / 255


class CollageSettings(Section):
    """How the windows of a collage are chosen and varied."""

    room: float  # A window is at least this many times as long as its threat.
    background: float  # The share of windows that fall anywhere on an image's content, instead of on a threat.
    zoom: float  # The scale varies by up to e to this power.
    brightness: float = 0.0  # The brightness varies by up to e to this power.
    transmission: bool = False  # The images are X-rays: white where nothing lies, and right any way up.


class Collage:
    """Composes training images of `side` pixels from windows. A window of depth d has a side of `side` / 2^d."""

    def __init__(
        self,
        settings: CollageSettings,
        sources: list[SourceImage],
        cache: ImageCache,
        side: int,
        served_crops: ServedCrops | None = None,
    ) -> None:
        """With `served_crops`, a window stays within the part of its image that the network will be served."""
        self.settings = settings
        self.sources = sources
        self.cache = cache
        self.side = side
        self.served_crops = served_crops
        # Threats are numbered through all the sources.
        self.threat_sources = np.repeat(np.arange(len(sources)), [len(source.classes) for source in sources])
        self.threat_boxes = np.concatenate([source.boxes_xyxy for source in sources])
        self.threats_by_depth = self._group_threats_by_depth()

        # The training images' worth of area that it takes to show each depth's threats once.
        area_by_depth = np.array([len(threats) / 4**depth for depth, threats in enumerate(self.threats_by_depth)])
        self.images_per_pass = area_by_depth.sum()
        # A square of each depth stays whole with this chance, so that all threats are shown equally often.
        self.stop_chances = area_by_depth / area_by_depth[::-1].cumsum()[::-1]

    def compose(self, rgb: Pixels, number: int, state: RunState, rng: Generator) -> TrainingImage:
        """Draw the run's `number`th training image into `rgb`."""
        image = TrainingImage(rgb, MIN_VISIBLE_SHARE)
        grid_x, grid_y = rng.integers(self.side, size=2).tolist()
        maturity = float(np.interp(number / self.images_per_pass, LONG_RUN_PASSES, (0, 1)))
        if maturity and rng.random() < maturity * SINGLE_WINDOW_SHARE:
            source, box = self._choose_subject(range(len(self.threat_boxes)), rng)
            self._fill_window(image, source, box, (0, 0, self.side, self.side), rng)
            return image

        squares = [(grid_x, grid_y, 0)]
        while squares:
            x, y, depth = squares.pop()
            side = self.side >> depth
            if rng.random() >= self.stop_chances[depth]:
                squares += [(x + right, y + down, depth + 1) for right, down in product((0, side // 2), repeat=2)]
                continue
            for (x1, x2), (y1, y2) in product(self._wrap_span(x, side), self._wrap_span(y, side)):
                has_room = min(x2 - x1, y2 - y1) >= MIN_PIECE_SHARE * side
                threats = self.threats_by_depth[depth] if has_room else []
                source, box = self._choose_subject(threats, rng)
                self._fill_window(image, source, box, (x1, y1, x2, y2), rng)
        return image

    def _group_threats_by_depth(self) -> list[list[int]]:
        """Return, for each depth, the threats for which its windows are the smallest with enough room."""
        exact_halvings = (self.side & -self.side).bit_length() - 1  # How often 2 divides the side.
        max_depth = min(max(0, int(np.log2(self.side / MIN_WINDOW_SIDE))), exact_halvings)
        lengths = (self.threat_boxes[:, 2:] - self.threat_boxes[:, :2]).max(1)
        depths = np.log2(self.side / np.maximum(self.settings.room * lengths, 1)).clip(0, max_depth).astype(int)
        return [np.flatnonzero(depths == depth).tolist() for depth in range(depths.max() + 1)]

    def _wrap_span(self, start: int, length: int) -> list[tuple[int, int]]:
        """Return a span as one or two pieces. What passes the image's edge comes back in at the opposite edge."""
        start = start % self.side if length < self.side else 0
        overhang = start + length - self.side
        if overhang > 0:
            return [(start, self.side), (0, overhang)]
        return [(start, start + length)]

    def _choose_subject(self, threats: Sequence[int], rng: Generator) -> tuple[SourceImage, Floats]:
        """Return a source and the box that a window centres on: a threat, or else a point as a box of no size."""
        if threats and rng.random() >= self.settings.background:
            threat = threats[int(rng.integers(len(threats)))]
            return self.sources[self.threat_sources[threat]], self.threat_boxes[threat]
        source = self.sources[rng.integers(len(self.sources))]
        return source, np.tile(_random_point_on_content(self.cache[source.sha256], rng), 2)

    def _fill_window(
        self, image: TrainingImage, source: SourceImage, box_xyxy: Floats, region: Region, rng: Generator
    ) -> None:
        """Show a box of `source` in a region, varied at random."""
        settings = self.settings
        log_ranges = (settings.zoom, LOG_STRETCH, LOG_GAMMA, settings.brightness)
        zoom, stretch, gamma, gain = np.exp(rng.uniform(-1, 1, 4) * log_ranges)
        linear = zoom * self._random_flips(stretch, rng)
        shift = _random_shift(transform_boxes(box_xyxy, linear), region, rng)
        if self.served_crops:
            shift = _keep_within_crop(shift, transform_boxes(self.served_crops[source.sha256], linear), region)
        fill = WHITE if settings.transmission else PADDING
        window = image.place(source, self.cache[source.sha256], np.column_stack([linear, shift]), region, fill)
        cv2.LUT(window, _gamma_table(gamma, gain), window)

    def _random_flips(self, stretch: float, rng: Generator) -> Floats:
        """Return a (2, 2) map that stretches x against y and may mirror. An X-ray may also be upended or transposed."""
        turn_chance = 0.5 if self.settings.transmission else 0.0
        flips_x, flips_y, transposes = rng.random(3) < (0.5, turn_chance, turn_chance)
        linear = np.diag([-stretch if flips_x else stretch, (-1 if flips_y else 1) / stretch])
        return linear[::-1] if transposes else linear


def _random_shift(box_xyxy: Floats, region: Region, rng: Generator) -> Floats:
    """Return the x and y that move a box to the middle of a region, give or take some jitter."""
    box_start, box_end = box_xyxy.reshape(2, 2)
    region_start, region_end = np.reshape(region, (2, 2))
    region_size = region_end - region_start
    jitter_range = (region_size - (box_end - box_start)).clip(*np.outer(JITTER_SHARES, region_size))
    return (region_start + region_end - box_start - box_end) / 2 + rng.uniform(-0.5, 0.5, 2) * jitter_range


def _keep_within_crop(shift: Floats, crop_xyxy: Floats, region: Region) -> Floats:
    """Return the nearest x and y with which a crop covers a region or, if it is the smaller, lies inside it.

    A threat at the edge of a bag then lies at the edge of its window, as it lies at the edge of the served input.
    """
    aligned_at_start, aligned_at_end = (region - crop_xyxy).reshape(2, 2)
    return shift.clip(np.minimum(aligned_at_start, aligned_at_end), np.maximum(aligned_at_start, aligned_at_end))


def _gamma_table(gamma: float, gain: float) -> Pixels:
    """Return the look-up table of gain * level^gamma, for levels from 0 to 1."""
    return np.minimum(255 * gain * _GREY_LEVELS**gamma + 0.5, 255).astype(np.uint8)


def _random_point_on_content(pixels: Pixels, rng: Generator) -> Floats:
    """Return a random x and y. The more a pixel differs from the background, the likelier it is."""
    points = (rng.random((CONTENT_SAMPLES, 2)) * pixels.shape[1::-1]).astype(int)
    contrasts = np.abs(pixels[points[:, 1], points[:, 0]].astype(int) - background(pixels)).mean(1)
    cumulative_weights = (contrasts + 1).cumsum()
    return points[cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1])] + 0.5
