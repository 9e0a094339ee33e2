"""Mosaic, mixup, flip and HSV augmentation of whole images, as the papers use them.

The statistics are those of Ultralytics' augmentation, which first builds an image of twice the size.
"""

from functools import lru_cache

import cv2
import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Pixels
from threatscope.core.letterbox import PADDING
from threatscope.core.settings import Section
from threatscope.training.augmentation.training_image import RunState, SourceImage, TrainingImage
from threatscope.training.cache import ImageCache

MIN_VISIBLE_SHARE = 0.1  # Of a box's area, for the box to be kept.
MOSAIC_UNTIL = 0.9  # The share of the run after which images are shown one at a time, as they will be served.
MIXUP_CONCENTRATION = 32  # Of the beta distribution of the mixing share, which is therefore near to a half.
BLUR_SIGMAS = (0.5, 2.0)  # The least and the most, in pixels.
HUE_CIRCLE = 180  # A full turn, in OpenCV's units.
# The point of each source image that lies on the meeting point, in shares of its width and height.
MOSAIC_ANCHORS = [(1.0, 1.0), (0.0, 1.0), (1.0, 0.0), (0.0, 0.0)]
SINGLE_ANCHOR = [(0.5, 0.5)]


class MosaicSettings(Section):
    """The names and the defaults are Ultralytics'."""

    mosaic: float = 1.0  # The chance that four images are joined.
    mixup: float = 0.0  # The chance that two training images are blended.
    scale: float = 0.5  # The zoom varies by up to this share.
    translate: float = 0.1  # The centre moves by up to this share of the side.
    fliplr: float = 0.5  # The chance of a horizontal flip.
    hsv_h: float = 0.015  # The hue turns by up to this share of the circle.
    hsv_s: float = 0.7  # The saturation varies by up to this share.
    hsv_v: float = 0.4  # The brightness varies by up to this share.
    blur: float = 0.0  # The chance of a Gaussian blur. Ultralytics has no such setting.


class Mosaic:
    """Composes training images of `side` pixels from whole source images."""

    def __init__(
        self, settings: MosaicSettings, sources: list[SourceImage], cache: ImageCache, side: int, seed: int
    ) -> None:
        self.settings = settings
        self.sources = sources
        self.cache = cache
        self.side = side
        self.seed = seed

    def compose(self, rgb: Pixels, number: int, state: RunState, rng: Generator) -> TrainingImage:
        """Draw the run's `number`th training image into `rgb`. Each source comes first in one image of an epoch."""
        settings = self.settings
        image = TrainingImage(rgb, MIN_VISIBLE_SHARE)
        may_mix = state.progress < MOSAIC_UNTIL
        epoch, place = divmod(number, len(self.sources))
        self._lay_out(image, _epoch_order(self.seed, epoch, len(self.sources))[place], may_mix, rng)
        if may_mix and rng.random() < settings.mixup:
            first_rgb = rgb.copy()
            share = rng.beta(MIXUP_CONCENTRATION, MIXUP_CONCENTRATION)
            self._lay_out(image, int(rng.integers(len(self.sources))), may_mix, rng)
            cv2.addWeighted(first_rgb, share, rgb, 1 - share, 0, rgb)
        shift_hsv(rgb, *rng.uniform(-1, 1, 3) * (settings.hsv_h, settings.hsv_s, settings.hsv_v))
        if settings.blur and rng.random() < settings.blur:
            cv2.GaussianBlur(rgb, (0, 0), rng.uniform(*BLUR_SIGMAS), rgb)
        return image

    def _lay_out(self, image: TrainingImage, first_source: int, may_mix: bool, rng: Generator) -> None:
        """Place four sources that meet at a point, or one in the middle.

        They lie on a plane that runs from -side to side, which is then zoomed, flipped and moved at random.
        """
        settings = self.settings
        side = self.side
        if may_mix and rng.random() < settings.mosaic:
            chosen = [first_source, *rng.integers(len(self.sources), size=3)]
            meeting_point = rng.uniform(-side / 2, side / 2, 2)
            anchors = MOSAIC_ANCHORS
        else:
            chosen = [first_source]
            meeting_point = np.zeros(2)
            anchors = SINGLE_ANCHOR
        zoom = rng.uniform(1 - settings.scale, 1 + settings.scale)
        is_flipped = rng.random() < settings.fliplr
        scale_xy = np.array([-zoom if is_flipped else zoom, zoom])
        centre = rng.uniform(0.5 - settings.translate, 0.5 + settings.translate, 2) * side

        image.rgb.fill(PADDING)
        for index, anchor in zip(chosen, anchors, strict=True):
            source = self.sources[index]
            pixels = self.cache[source.sha256]
            size_wh = pixels.shape[1::-1]
            top_left = meeting_point - np.multiply(anchor, size_wh)
            corners = np.clip([top_left, top_left + size_wh], -side, side) * scale_xy + centre
            x1, y1, x2, y2 = np.sort(corners, 0).clip(0, side).round().astype(int).ravel().tolist()
            if x2 > x1 and y2 > y1:
                affine = np.column_stack([np.diag(scale_xy), top_left * scale_xy + centre])
                image.place(source, pixels, affine, (x1, y1, x2, y2))


def shift_hsv(rgb: Pixels, hue: float, saturation: float, value: float) -> None:
    """Change `rgb` in place. The hue turns by a share of the circle, and the other two rise by shares of themselves."""
    # A hue wraps round only upwards. With red and blue exchanged, the circle runs the other way.
    to_hsv, from_hsv = (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB) if hue > 0 else (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR)
    gains = np.diag([1, 1 + saturation, 1 + value])
    offsets = [HUE_CIRCLE * abs(hue), 0, 0]
    cv2.cvtColor(rgb, to_hsv, rgb)
    cv2.transform(rgb, np.column_stack([gains, offsets]), rgb)
    cv2.cvtColor(rgb, from_hsv, rgb)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()
