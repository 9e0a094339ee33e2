"""Ultralytics' augmentation of whole images, as the papers use it, without its canvas of twice the size."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Pixels
from threatscope.core.preprocessing import PADDING
from threatscope.core.settings import Section
from threatscope.training.augmentation.training_image import Canvas, Labelled, Moment
from threatscope.training.cache import ImageCache

LEAST_VISIBLE = 0.1
MOSAIC_UNTIL = 0.9  # Of the run. The rest sees images as they will be served.


class Mosaics(Section):
    """Ultralytics' names and defaults."""

    mosaic: float = 1.0
    mixup: float = 0.0
    scale: float = 0.5
    translate: float = 0.1
    fliplr: float = 0.5
    hsv_h: float = 0.015
    hsv_s: float = 0.7
    hsv_v: float = 0.4


class MosaicPainter:
    def __init__(self, settings: Mosaics, images: list[Labelled], cache: ImageCache, side: int, seed: int) -> None:
        self.settings, self.images, self.cache, self.side, self.seed = settings, images, cache, side, seed

    def paint(self, rgb: Pixels, number: int, moment: Moment, rng: Generator) -> Canvas:
        """The run's `number`th picture. Each image leads one picture of an epoch."""
        epoch, place = divmod(number, len(self.images))
        own, canvas, mixing = self.settings, Canvas(rgb, LEAST_VISIBLE), moment.progress < MOSAIC_UNTIL
        self._lay_out(canvas, _order(self.seed, epoch, len(self.images))[place], mixing, rng)
        if mixing and rng.random() < own.mixup:
            first, share = rgb.copy(), rng.beta(32, 32)
            self._lay_out(canvas, int(rng.integers(len(self.images))), mixing, rng)
            cv2.addWeighted(first, share, rgb, 1 - share, 0, rgb)
        recolour(rgb, *rng.uniform(-1, 1, 3) * (own.hsv_h, own.hsv_s, own.hsv_v))
        return canvas

    def _lay_out(self, canvas: Canvas, leader: int, mixing: bool, rng: Generator) -> None:
        """Four images that meet at a point, or one in the middle, on a plane from -side to side."""
        own, side = self.settings, self.side
        if mixing and rng.random() < own.mosaic:
            chosen, meeting = [leader, *rng.integers(len(self.images), size=3)], rng.uniform(-side / 2, side / 2, 2)
            anchors = [(1.0, 1.0), (0.0, 1.0), (1.0, 0.0), (0.0, 0.0)]
        else:
            chosen, meeting, anchors = [leader], np.zeros(2), [(0.5, 0.5)]
        scale = rng.uniform(1 - own.scale, 1 + own.scale) * np.array([-1 if rng.random() < own.fliplr else 1, 1])
        middle = rng.uniform(0.5 - own.translate, 0.5 + own.translate, 2) * side
        canvas.rgb.fill(PADDING)
        for image, anchor in zip((self.images[at] for at in chosen), anchors, strict=True):
            pixels = self.cache[image.sha256]
            corner = meeting - np.multiply(anchor, pixels.shape[1::-1])
            extent = np.clip([corner, corner + pixels.shape[1::-1]], -side, side) * scale + middle
            x1, y1, x2, y2 = np.sort(extent, 0).clip(0, side).round().astype(int).ravel().tolist()
            if x2 > x1 and y2 > y1:
                affine = np.column_stack([np.diag(scale), corner * scale + middle])
                canvas.place(image, pixels, affine, (x1, y1, x2, y2))


def recolour(rgb: Pixels, hue: float, saturation: float, value: float) -> None:
    """Turn the hue by a share of the circle, and raise the other two by shares of themselves."""
    # A byte wraps round only upwards. With red and blue exchanged, the circle runs the other way.
    there, back = (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB) if hue > 0 else (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR)
    cv2.cvtColor(rgb, there, rgb)
    cv2.transform(rgb, np.column_stack([np.diag([1, 1 + saturation, 1 + value]), [180 * abs(hue), 0, 0]]), rgb)
    cv2.cvtColor(rgb, back, rgb)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()
