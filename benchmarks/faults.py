"""Simulated scanner faults and shielding plates, for the benchmark `referrals`.

A fault takes (H, W, 3) RGB pixels, the (N, 4) corners of their threats and a random generator, and returns new pixels.
"""

import cv2
import numpy as np


def _to_uint8(values):
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _plate(shape, opaque=lambda rgb, rng: 0):
    """Return a fault that covers each threat with the polygon from `shape`, filled with the pixels from `opaque`."""

    def cover(rgb, boxes, rng):
        mask = np.zeros(rgb.shape[:2], np.uint8)
        for box in boxes:
            cv2.fillPoly(mask, [shape((box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2, rng).round().astype(int)], 1)
        return _to_uint8(np.where(mask[..., None], opaque(rgb, rng), rgb))

    return cover


def _rectangle(centre, half, rng):
    return centre + half * [(-1, -1), (1, -1), (1, 1), (-1, 1)]


def _ring(radii, turn=0.0):
    """Return (N, 2) points at equal angles around the origin, one for each radius, starting at `turn` radians."""
    angles = turn + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * np.reshape(radii, (-1, 1))


def _ellipse(centre, half, rng):
    return centre + half * _ring([1] * 32)  # Inside the box, so its corners stay in view.


def _triangle(centre, half, rng):
    return centre + half * _ring([2] * 3, rng.uniform(0, np.pi))


def _star(centre, half, rng):
    return centre + half * _ring(rng.uniform(1, 2, 12))


def _band(value):
    """Return a fault that sets the columns of each threat to `value`. With None, the column before them repeats."""

    def overwrite_columns(rgb, boxes, rng):
        rgb = rgb.copy()
        for x1, _, x2, _ in boxes.round().astype(int):
            rgb[:, x1:x2] = rgb[:, max(x1 - 1, 0), None] if value is None else value
        return rgb

    return overwrite_columns


def _dead_lines(rgb, boxes, rng):
    rgb = rgb.copy()
    rgb[rng.choice(len(rgb), 3)] = 0
    return rgb


def _early_end(rgb, boxes, rng):
    rgb = rgb.copy()
    rgb[:, int(boxes[:, 0].min()) :] = 255
    return rgb


def _slip_rows(rgb, boxes, rng):
    rgb = rgb.copy()
    rgb[::2] = np.roll(rgb[::2], 6, 1)
    return rgb


def _turn_hues(rgb, boxes, rng):
    hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 15) % 180
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def _halve_width(rgb, boxes, rng):
    return cv2.resize(rgb, None, fx=0.5, fy=1, interpolation=cv2.INTER_AREA)


def _lower_resolution(rgb, boxes, rng):
    return cv2.resize(cv2.resize(rgb, None, fx=1 / 3, fy=1 / 3, interpolation=cv2.INTER_AREA), rgb.shape[1::-1])


def _jpeg(quality):
    """Return a fault that saves the image as a JPEG of this quality."""
    return lambda rgb, *_: cv2.imdecode(cv2.imencode(".jpg", rgb, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)


PLATES = {
    "black rectangle": _plate(_rectangle),
    "black ellipse": _plate(_ellipse),
    "triangle that lets 5% through": _plate(_triangle, lambda rgb, rng: 0.05 * rgb),
    "navy rectangle": _plate(_rectangle, lambda rgb, rng: (10, 20, 90)),
    "steel blue rectangle": _plate(_rectangle, lambda rgb, rng: (20, 60, 140)),
    "dark blue, noisy star": _plate(_star, lambda rgb, rng: rng.normal((8, 12, 35), 5, rgb.shape)),
}
# The checks' features and limits were chosen with these in view.
TUNED_TO = {
    "channels in BGR order": lambda rgb, *_: rgb[..., ::-1],
    "negative": lambda rgb, *_: 255 - rgb,
    "a fifth of the brightness": lambda rgb, *_: rgb // 5,
    "blur of 3 px": lambda rgb, *_: cv2.GaussianBlur(rgb, (0, 0), 3),
    "noise of 15 levels": lambda rgb, _, rng: _to_uint8(rgb + rng.normal(0, 15, (*rgb.shape[:2], 1))),
    "saved again as JPEG 75, which is harmless": _jpeg(75),
}
NOT_TUNED_TO = {
    "three dead detector lines": _dead_lines,
    "a black band over the threat": _band(0),
    "a white band over the threat": _band(255),
    "the belt stalls at the threat": _band(None),
    "the scan ends before the threat": _early_end,
    "the belt runs at twice its speed": _halve_width,
    "alternate rows slip by 6 px": _slip_rows,
    "a ghost of the scan, 40 px on": lambda rgb, *_: _to_uint8(rgb * (np.roll(rgb, 40, 1) / 255)),
    "gain of 1.4": lambda rgb, *_: _to_uint8(1.4 * rgb),
    "gamma of 2": lambda rgb, *_: _to_uint8(255 * (rgb / 255) ** 2),
    "hues turned by 30 degrees": _turn_hues,
    "one channel lost": lambda rgb, *_: rgb[..., [0, 1, 1]],
    "3 bits a channel": lambda rgb, *_: rgb | 31,
    "a third of the resolution": _lower_resolution,
    "JPEG 10": _jpeg(10),
}
