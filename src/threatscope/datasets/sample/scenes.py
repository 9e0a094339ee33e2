"""Draws the sample's images. Each scene is returned as uint8 pixels and the class and mask of each labelled object."""

import cv2
import numpy as np
from numpy.random import Generator

from threatscope.core.arrays import Floats, Pixels

SIDE = 160  # Of every image, in pixels.
Objects = list[tuple[str, Pixels]]  # Each object's class and (SIDE, SIDE) mask.

# The outline of each class, as x and y about its centre. Each is about 10 units long.
SHAPES = {
    "gun": [(-5, -3), (5, -3), (5, -0.8), (-0.6, -0.8), (-1, 0.8), (-2, 0.8), (-2.4, 3.8), (-5, 3.8), (-4.4, -0.8)],
    "knife": [(-5.5, -1), (-1.5, -1), (-1.5, -1.9), (3, -1.5), (5.8, 1), (-1.5, 1.3), (-1.5, 0.4), (-5.5, 0.4)],
    "scissors": [(-5, -3.6), (-3, -3.8), (0, -0.9), (5, -3), (1.2, 0), (5, 3), (0, 0.9),
                 (-3, 3.8), (-5, 3.6), (-1.6, 0)],
    "bottle": [(-1.9, 5), (-1.9, -1), (-0.7, -2.6), (-0.7, -5), (0.7, -5), (0.7, -2.6), (1.9, -1), (1.9, 5)],
}  # fmt: skip

# Attenuation of red, green and blue for each unit of thickness, in the colours that scanners give materials.
ORGANIC = np.array([0.05, 0.45, 1.1])
MIXED = np.array([0.9, 0.25, 0.8])
METALS = {"gun": np.array([2.6, 2.0, 0.9]), "knife": np.array([2.0, 1.0, 0.1]), "scissors": np.array([1.4, 1.9, 0.2])}
PHOTO_COLOURS = {"gun": (35, 35, 40), "knife": (225, 228, 235), "bottle": (20, 120, 45)}


def draw_bag(rng: Generator, threats: int) -> tuple[Pixels, Objects]:
    """Draw a (SIDE, SIDE, 3) X-ray of a bag that holds `threats` metal objects.

    It follows the Beer-Lambert law: attenuations add where objects overlap, and exp(-sum) of the light gets through.
    """
    case = np.zeros((SIDE, SIDE), np.uint8)
    cv2.rectangle(case, rng.integers(4, 18, 2).tolist(), rng.integers(142, 156, 2).tolist(), 1, -1)
    attenuation = case[..., None] * ORGANIC * 0.25
    for _ in range(rng.integers(4, 8)):
        material = ORGANIC if rng.random() < 0.7 else MIXED
        attenuation = attenuation + (_draw_clutter(rng) * case)[..., None] * material * rng.uniform(0.2, 0.6)
    objects = _place_threats(rng, list(METALS), threats, (4.2, 6))
    for name, mask in objects:
        attenuation = attenuation + mask[..., None] * METALS[name] * rng.uniform(0.8, 1.2)
    return _add_sensor_noise(rng, 255 * np.exp(-attenuation), noise=3), objects


def draw_body_scan(rng: Generator, build: float, armed: bool) -> tuple[Pixels, Objects]:
    """Draw a grey (SIDE, SIDE) passive body scan, in which the warm body is bright and a gun on it is dark.

    `build` scales the person's width, and is about 1.
    """
    figure = np.zeros((SIDE, SIDE), np.uint8)
    x = int(rng.integers(66, 94))
    half_width = round(34 * build)
    cv2.circle(figure, (x, 20), 14, 1, -1)
    cv2.rectangle(figure, (x - half_width, 36), (x + half_width, 116), 1, -1)
    for side in (-1, 1):  # An arm and a leg on each.
        hand = (x + side * (half_width + int(rng.integers(8, 22))), int(rng.integers(80, 104)))
        cv2.line(figure, (x + side * half_width, 42), hand, 1, 11)
        cv2.line(figure, (x + side * half_width // 2, 110), (x + side * int(rng.integers(16, 30)), 148), 1, 20)
    objects = [("person", figure)]
    warmth = 35 + figure * (rng.uniform(140, 180) + 14 * _texture(rng, 9)[..., 0])
    if armed:
        gun = _draw_shape(rng, "gun", (x + rng.uniform(-12, 12), rng.uniform(56, 98)), rng.uniform(3.4, 4.4))
        warmth = np.where(gun, rng.uniform(55, 90), warmth)
        objects.append(("gun", gun))
    return _add_sensor_noise(rng, cv2.blur(warmth, (3, 3)), noise=20), objects


def draw_photo(rng: Generator, threats: int, hard: bool) -> tuple[Pixels, Objects]:
    """Draw a (SIDE, SIDE, 3) photo with `threats` objects. In a `hard` one they are smaller and the light is dim."""
    picture = rng.uniform((130, 80, 70), (190, 140, 160)) + 16 * _texture(rng, 6)
    for _ in range(rng.integers(2, 6)):
        picture[_draw_clutter(rng) > 0] = rng.uniform((120, 50, 50), (230, 160, 190))
    objects = _place_threats(rng, list(PHOTO_COLOURS), threats, (3.2, 4.2) if hard else (4.8, 6.5))
    for name, mask in objects:
        picture[mask > 0] = PHOTO_COLOURS[name] + rng.uniform(-18, 18, 3)
    brightness = rng.uniform(0.55, 0.8) if hard else 1
    return _add_sensor_noise(rng, picture * brightness, noise=8 if hard else 3), objects


def _place_threats(rng: Generator, names: list[str], count: int, scales: tuple[float, float]) -> Objects:
    # Corners of the scene, so that two threats may touch but neither hides the other.
    corners = rng.permutation([(52, 52), (52, 108), (108, 52), (108, 108)])[:count]
    chosen = [str(name) for name in rng.choice(names, count)]
    return [
        (name, _draw_shape(rng, name, corner + rng.uniform(-16, 16, 2), rng.uniform(*scales)))
        for name, corner in zip(chosen, corners, strict=True)
    ]


def _draw_shape(rng: Generator, name: str, centre: tuple[float, float] | Floats, scale: float) -> Pixels:
    """Return the mask of a class's outline, at a random angle and mirrored half of the time."""
    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale)[:, :2]
    points = (np.array(SHAPES[name]) * (rng.choice([-1, 1]), 1)) @ rotation.T + centre
    return cv2.fillPoly(np.zeros((SIDE, SIDE), np.uint8), [points.round().astype(np.int32)], 1)


def _draw_clutter(rng: Generator) -> Pixels:
    """Return the mask of a random ellipse or rectangle."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    place = (rng.uniform(15, 145, 2).tolist(), rng.uniform(14, 64, 2).tolist(), rng.uniform(0, 180))
    if rng.random() < 0.5:
        return cv2.ellipse(mask, place, 1, -1)
    return cv2.fillPoly(mask, [cv2.boxPoints(place).astype(np.int32)], 1)


def _texture(rng: Generator, cells: int) -> Floats:
    """Return (SIDE, SIDE, 3) smooth noise, which varies `cells` times along each side."""
    return cv2.resize(rng.normal(size=(cells, cells, 3)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)


def _add_sensor_noise(rng: Generator, picture: Floats, noise: float) -> Pixels:
    return (picture + noise * rng.standard_normal(picture.shape, np.float32)).clip(0, 255).astype(np.uint8)
