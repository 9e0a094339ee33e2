"""Collages of windows about threats, at the scale that will be served. Most of a scan teaches nothing.

A canvas is quartered again and again, and each threat is shown in the smallest window that holds it. The whole grid
is then shifted at random. Otherwise the network learns from the border where threats lie, and misses them elsewhere.
"""

from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.preprocessing import PADDING
from threatscope.core.settings import Section
from threatscope.runtime.tiling import background
from threatscope.training.augmentation.training_image import Canvas, Labelled, Moment, Region, Spot, moved
from threatscope.training.cache import ImageCache

LEAST_VISIBLE = 0.3
LEAST_WINDOW = 80
LEAST_PIECE = 0.7  # Of a window that the canvas's edge cuts. A narrower piece shows background.
PLAY = 0.1, 0.6  # A threat moves as far as it stays whole, within these shares of its window's side.
# Each of these varies by up to e to this power. In an X-ray, gamma is thickness: it keeps a material's colour.
STRETCH, CONTRAST = 0.12, 0.3
TILT_DEGREES = 25
LONG_PASSES = 25, 75  # Over all threats. What a long run needs grows from nothing to its full share between these.
WHOLE = 0.3  # Of its canvases are one window. On collages alone it would come to rely on them, and fail on scans.
HARD_UNTIL = 0.9  # Of the run.
THICKNESS = 0.1, 0.7  # Of another bag that is laid over a window.
_LEVELS = np.arange(256) / 255


class Windows(Section):
    room: float  # A window is at least this many times as long as its threat.
    background: float  # The share of windows that fall anywhere on an image's content.
    mined: float  # The share of those that return to the network's recent false alarms instead.
    zoom: float  # The scale varies by up to e to this power,
    brightness: float = 0.0  # and so does the brightness.
    transmission: bool = False  # An X-ray: white where nothing lies, and any way up.
    # A long run shows each threat very often. These shares of its windows are tilted, or get another bag's clutter.
    tilted: float = 0.0
    overlaid: float = 0.0


class WindowPainter:
    def __init__(self, settings: Windows, images: list[Labelled], cache: ImageCache, side: int) -> None:
        self.settings, self.images, self.cache, self.side = settings, images, cache, side
        self.owners = np.repeat(np.arange(len(images)), [len(image.classes) for image in images])
        boxes = np.concatenate([image.boxes_xyxy for image in images])
        self.boxes_xyxy, lengths = boxes, (boxes[:, 2:] - boxes[:, :2]).max(1)

        deepest = min(max(0, int(np.log2(side / LEAST_WINDOW))), (side & -side).bit_length() - 1)  # Halves stay whole.
        depths = np.log2(side / np.maximum(settings.room * lengths, 1)).clip(0, deepest).astype(int)
        self.threats = [np.flatnonzero(depths == depth).tolist() for depth in range(depths.max() + 1)]
        # The chance that a square is not quartered, such that all threats are shown equally often.
        area = np.array([len(own) / 4**depth for depth, own in enumerate(self.threats)])
        self.stops, self.canvases_a_pass = area / area[::-1].cumsum()[::-1], area.sum()

    def paint(self, rgb: Pixels, number: int, moment: Moment, rng: Generator) -> Canvas:
        canvas, squares = Canvas(rgb, LEAST_VISIBLE), [(*rng.integers(self.side, size=2).tolist(), 0)]
        practised = np.interp(number / self.canvases_a_pass, LONG_PASSES, (0, 1))
        hard = practised * (moment.progress < HARD_UNTIL)
        if practised and rng.random() < practised * WHOLE:
            image, box = self._subject(range(len(self.owners)), moment.false_alarms, rng)
            self._show(canvas, image, box, (0, 0, self.side, self.side), hard, rng)
            return canvas
        while squares:
            x, y, depth = squares.pop()
            side = self.side >> depth
            if rng.random() >= self.stops[depth]:
                squares += [(x + right, y + down, depth + 1) for right, down in product((0, side // 2), repeat=2)]
                continue
            for (x1, x2), (y1, y2) in product(self._wrapped(x, side), self._wrapped(y, side)):
                roomy = min(x2 - x1, y2 - y1) >= LEAST_PIECE * side
                image, box = self._subject(self.threats[depth] if roomy else [], moment.false_alarms, rng)
                self._show(canvas, image, box, (x1, y1, x2, y2), hard, rng)
        return canvas

    def _wrapped(self, start: int, length: int) -> list[tuple[int, int]]:
        """What passes the canvas's edge comes back in at the other."""
        start = start % self.side if length < self.side else 0
        over = start + length - self.side
        return [(start, self.side), (0, over)] if over > 0 else [(start, start + length)]

    def _subject(self, threats: Sequence[int], alarms: Sequence[Spot], rng: Generator) -> tuple[Labelled, Floats]:
        """An image and a box in it: a threat's, or a mere point."""
        if threats and rng.random() >= self.settings.background:
            threat = threats[int(rng.integers(len(threats)))]
            return self.images[self.owners[threat]], self.boxes_xyxy[threat]
        if alarms and rng.random() < self.settings.mined:
            number, x, y = alarms[int(rng.integers(len(alarms)))]
            return self.images[number], np.array([x, y, x, y])
        image = self.images[rng.integers(len(self.images))]
        return image, np.tile(_on_content(self.cache[image.sha256], rng), 2)

    def _show(
        self, canvas: Canvas, image: Labelled, box_xyxy: Floats, region: Region, hard: float, rng: Generator
    ) -> None:
        own, (corner, end) = self.settings, np.reshape(region, (2, 2))
        zoom, stretch, gamma, gain = np.exp(rng.uniform(-1, 1, 4) * (own.zoom, STRETCH, CONTRAST, own.brightness))
        across, down, turned = rng.random(3) < (0.5, 0.5 * own.transmission, 0.5 * own.transmission)
        linear = (
            zoom * np.diag([-stretch if across else stretch, (-1 if down else 1) / stretch])[:: -1 if turned else 1]
        )
        if hard and rng.random() < hard * own.tilted:
            linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-1, 1) * TILT_DEGREES, 1)[:, :2] @ linear
        low, high = moved(box_xyxy, linear).reshape(2, 2)
        play = (end - corner - (high - low)).clip(*np.outer(PLAY, end - corner))
        shift = (corner + end - low - high) / 2 + rng.uniform(-0.5, 0.5, 2) * play
        affine, beyond = np.column_stack([linear, shift]), 255 if own.transmission else PADDING
        window = canvas.place(image, self.cache[image.sha256], affine, region, beyond)
        if hard and rng.random() < hard * own.overlaid:
            self._overlay(window, linear, rng)
        cv2.LUT(window, _curve(gamma, gain), window)

    def _overlay(self, window: Pixels, linear: Floats, rng: Generator) -> None:
        """Lay a thinned part of another bag on the window. By Beer and Lambert, their transmissions multiply."""
        (image, point), (height, width, _) = self._subject([], (), rng), window.shape
        other, shift = Canvas(np.empty_like(window), 0), np.divide((width, height), 2) - linear @ point[:2]
        other.place(image, self.cache[image.sha256], np.column_stack([linear, shift]), (0, 0, width, height), 255)
        if not len(other.classes):
            cv2.multiply(window, cv2.LUT(other.rgb, _curve(rng.uniform(*THICKNESS))), window, 1 / 255)


def _curve(gamma: float, gain: float = 1) -> Pixels:
    return np.minimum(255 * gain * _LEVELS**gamma + 0.5, 255).astype(np.uint8)


def _on_content(pixels: Pixels, rng: Generator) -> Floats:
    """A random point, the likelier the more it differs from the background."""
    points = (rng.random((16, 2)) * pixels.shape[1::-1]).astype(int)
    weights = (np.abs(pixels[points[:, 1], points[:, 0]].astype(int) - background(pixels)).mean(1) + 1).cumsum()
    return points[weights.searchsorted(rng.random() * weights[-1])] + 0.5
