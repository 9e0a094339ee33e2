"""Collages of windows about threats, at the scale that will be served. Most of a scan teaches nothing.

A canvas is quartered again and again, and each threat is shown in the smallest window that holds it. Windows lie side
by side, so the network cannot learn to find a threat by its distance from the border.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from threatscope.config.section import Section
from threatscope.data.decode import Pixels
from threatscope.data.geometry import Floats
from threatscope.inference.preprocess import PADDING
from threatscope.training.cache import ImageCache
from threatscope.training.canvas import Canvas, Labelled, Moment, Spot

LEAST_VISIBLE = 0.3
LEAST_WINDOW = 80
SHIFT = 0.2  # Of a window's side.
_LEVELS = np.arange(256) / 255


class Windows(Section):
    room: float  # A window is at least this many times as long as its threat.
    background: float  # The share of windows that fall anywhere on an image's content.
    mined: float  # And the share on the network's recent false alarms.
    zoom: float  # The scale varies by up to e to this power.
    contrast: float  # So does the gamma. In a transmission image that is thickness, and leaves the material's hue.
    brightness: float = 0.0
    transmission: bool = False  # An X-ray: white where nothing lies, and any way up.
    overlay: float = 0.0
    rare: float = 0.0
    stretch: float = 0.0
    tilt: float = 0.0


class WindowPainter:
    def __init__(self, settings: Windows, images: list[Labelled], cache: ImageCache, side: int) -> None:
        self.settings, self.images, self.cache, self.side = settings, images, cache, side
        self.owners = np.repeat(np.arange(len(images)), [len(image.classes) for image in images])
        boxes = np.concatenate([image.boxes_xyxy for image in images])
        self.centres, lengths = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).max(1)

        deepest = max(0, int(np.log2(side / LEAST_WINDOW)))
        depths = np.log2(side / np.maximum(settings.room * lengths, 1)).clip(0, deepest).astype(int)
        self.threats = [np.flatnonzero(depths == depth) for depth in range(depths.max() + 1)]
        if settings.rare:
            classes = np.concatenate([image.classes for image in images])
            count = np.bincount(classes)
            repeats = np.rint(4 * (count.max() / count[classes]) ** settings.rare).astype(int)
            self.threats = [np.repeat(own, repeats[own]) for own in self.threats]
        # The chance that a square is not quartered, such that all threats are shown equally often.
        area = np.array([len(own) / 4**depth for depth, own in enumerate(self.threats)])
        self.stops = area / area[::-1].cumsum()[::-1]

    def paint(self, rgb: Pixels, number: int, moment: Moment, rng: Generator) -> Canvas:
        canvas, squares = Canvas(rgb, LEAST_VISIBLE), [(0, 0, 0)]
        while squares:
            x, y, depth = squares.pop()
            if rng.random() < self.stops[depth]:
                self._window(canvas, x, y, depth, moment.false_alarms, rng)
            else:
                half = self.side >> (depth + 1)
                squares += [(x + right, y + down, depth + 1) for right in (0, half) for down in (0, half)]
        return canvas

    def _window(self, canvas: Canvas, x: int, y: int, depth: int, alarms: Sequence[Spot], rng: Generator) -> None:
        own, side = self.settings, self.side >> depth
        draw = rng.random()
        if alarms and draw < own.mined:
            number, *point = alarms[rng.integers(len(alarms))]
            image, centre = self.images[int(number)], np.array(point)
        elif draw < own.mined + own.background:
            image = self.images[rng.integers(len(self.images))]
            centre = _on_content(self.cache[image.sha256], rng)
        else:
            threat = self.threats[depth][rng.integers(len(self.threats[depth]))]
            image, centre = self.images[self.owners[threat]], self.centres[threat]
        zoom, gamma, gain = np.exp(rng.uniform(-1, 1, 3) * (own.zoom, own.contrast, own.brightness))
        across, down, turned = rng.random(3) < (0.5, 0.5 * own.transmission, 0.5 * own.transmission)
        stretch = np.exp(rng.uniform(-1, 1) * own.stretch)
        linear = np.diag([(-zoom if across else zoom) * stretch, (-zoom if down else zoom) / stretch])[
            :: -1 if turned else 1
        ]
        target = (x, y) + side * rng.uniform(0.5 - SHIFT, 0.5 + SHIFT, 2)
        affine, beyond = np.column_stack([linear, target - linear @ centre]), 255 if own.transmission else PADDING
        window = canvas.place(image, self.cache[image.sha256], affine, (x, y, x + side, y + side), beyond)
        if rng.random() < own.overlay:
            image = self.images[rng.integers(len(self.images))]
            other = Canvas(np.empty_like(window), 0)
            pixels = self.cache[image.sha256]
            other.place(
                image,
                pixels,
                np.column_stack([linear, side / 2 - linear @ _on_content(pixels, rng)]),
                (0, 0, side, side),
                beyond,
            )
            if not len(other.classes):
                cv2.multiply(
                    window,
                    cv2.LUT(other.rgb, (255 * _LEVELS ** rng.uniform(0.1, 0.7)).astype(np.uint8)),
                    window,
                    1 / 255,
                )
        cv2.LUT(window, np.minimum(255 * gain * _LEVELS**gamma + 0.5, 255).astype(np.uint8), window)


def _on_content(pixels: Pixels, rng: Generator) -> Floats:
    """A random point, the likelier the more it differs from the image's corner."""
    points = (rng.random((16, 2)) * pixels.shape[1::-1]).astype(int)
    weights = (np.abs(pixels[points[:, 1], points[:, 0]].astype(int) - pixels[0, 0]).mean(1) + 1).cumsum()
    return points[weights.searchsorted(rng.random() * weights[-1])] + 0.5
