"""Writes the generated sample datasets as a user would deliver them.

The three use different formats: YOLO with polygons, a table of boxes, and YOLO with a side table.
"""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from threatscope.core.arrays import Pixels
from threatscope.datasets.sample import scenes
from threatscope.datasets.sample.marker import mark_as_sample

SAMPLE_IMAGE_COUNT = 800
PEOPLE = 10


def write_sample(name: str, folder: Path, images: int = SAMPLE_IMAGE_COUNT, seed: int = 0) -> None:
    """Generate the sample called `name`, a key of SAMPLES, in `folder`. The same seed gives the same files."""
    (folder / "images").mkdir(parents=True)
    SAMPLES[name](folder, images, np.random.default_rng([seed, list(SAMPLES).index(name)]))
    mark_as_sample(folder)


def _write_xray(folder: Path, images: int, rng: Generator) -> None:
    classes = _start_yolo(folder, list(scenes.METALS))
    for number in range(images):
        pixels, objects = scenes.draw_bag(rng, _threat_count(number))
        rows = [(classes.index(name), _outline(mask)) for name, mask in objects]
        _write_yolo(folder, f"bag_{number:04}", pixels, rows)


def _write_photos(folder: Path, images: int, rng: Generator) -> None:
    classes = _start_yolo(folder, list(scenes.PHOTO_COLOURS))
    table = ["filename,difficulty"]
    for number in range(images):
        hard = number % 3 == 0
        pixels, objects = scenes.draw_photo(rng, _threat_count(number), hard)
        boxes = [(classes.index(name), cv2.boundingRect(mask)) for name, mask in objects]
        rows = [(class_id, [x + w / 2, y + h / 2, w, h]) for class_id, (x, y, w, h) in boxes]
        _write_yolo(folder, f"photo_{number:04}", pixels, rows)
        table.append(f"photo_{number:04}.jpg,{'hard' if hard else 'normal'}")
    (folder / "cases.csv").write_text("\n".join(table) + "\n")


def _write_body_scans(folder: Path, images: int, rng: Generator) -> None:
    builds = rng.uniform(0.85, 1.15, PEOPLE)
    table = ["filename,class,xmin,ymin,xmax,ymax,person"]
    for number in range(images):
        scan_of_person, person = divmod(number, PEOPLE)
        pixels, objects = scenes.draw_body_scan(rng, builds[person], armed=scan_of_person % 5 in (0, 2))
        Image.fromarray(pixels).save(folder / "images" / f"scan_{number:04}.jpg", quality=90)
        for name, mask in objects:
            x, y, w, h = cv2.boundingRect(mask)
            table.append(f"scan_{number:04}.jpg,{name},{x},{y},{x + w},{y + h},P{person}")
    (folder / "boxes.csv").write_text("\n".join(table) + "\n")


def _threat_count(number: int) -> int:
    """Return how many threats the image of this number shows. Two images in five are clean."""
    return (0, 1, 0, 2, 3)[number % 5]


def _outline(mask: Pixels) -> list[float]:
    """Return the mask's longest outline as x, y, x, y, ... in pixels."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return (cv2.approxPolyDP(max(contours, key=len), 1.0, closed=True).ravel() + 0.5).tolist()


def _start_yolo(folder: Path, classes: list[str]) -> list[str]:
    (folder / "labels").mkdir()
    (folder / "data.yaml").write_text(f"names: [{', '.join(classes)}]\n")
    return classes


def _write_yolo(folder: Path, stem: str, pixels: Pixels, rows: list[tuple[int, list[float]]]) -> None:
    """Write an image and its label file. Each row is a class id and coordinates in pixels."""
    Image.fromarray(pixels).save(folder / "images" / f"{stem}.jpg", quality=90)
    lines = []
    for class_id, coordinates in rows:
        shares = " ".join(f"{value / scenes.SIDE:.5f}" for value in coordinates)
        lines.append(f"{class_id} {shares}\n")
    (folder / "labels" / f"{stem}.txt").write_text("".join(lines))


SAMPLES: dict[str, Callable[[Path, int, Generator], None]] = {
    "xray": _write_xray,
    "body": _write_body_scans,
    "photos": _write_photos,
}
