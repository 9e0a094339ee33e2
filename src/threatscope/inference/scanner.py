"""Runs a bundle on images and decides. Evaluation, `scan` and the MLflow model all come through here."""

import os
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image as Pillow
from safetensors.torch import load_file
from torch import nn

from threatscope.data.decode import Pixels, decode, from_array, from_pillow, read_image_file
from threatscope.data.wiener import wiener
from threatscope.errors import ImageError, ThreatscopeError
from threatscope.evaluation.predictions import SCORE_FLOOR, Found
from threatscope.inference.bundle import WEIGHTS, Bundle
from threatscope.inference.preprocess import resized
from threatscope.inference.runtime import Input, best_device, predict
from threatscope.nn.networks import build
from threatscope.progress import in_threads

Image = str | os.PathLike[str] | bytes | np.ndarray | Pillow.Image
Decision = Literal["clear", "review", "alarm", "error"]

BATCH = 8
CONTEXT_THRESHOLD = 0.25


@dataclass(frozen=True)
class Detection:
    name: str
    score: float
    box_xyxy: list[float]  # Pixels in the upright original image.
    polygons: list[list[float]] | None = None  # From a network with masks: x, y, x, y, ... for each part.


@dataclass(frozen=True)
class Result:
    source: str
    decision: Decision
    detections: list[Detection]
    error: str | None = None

    def as_json(self) -> dict[str, Any]:
        detections = [
            {"class": one.name, "score": one.score, "box_xyxy": one.box_xyxy}
            | ({} if one.polygons is None else {"polygons": one.polygons})
            for one in self.detections
        ]
        error = {"error": self.error} if self.error else {}
        return {"source": self.source, "decision": self.decision, "detections": detections, **error}


class Scanner:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        model = build(self.manifest.network, len(self.manifest.classes))
        model.load_state_dict(load_file(bundle.folder / WEIGHTS))
        self.model: nn.Module = model.eval().fuse(verbose=False).to(best_device(), memory_format=torch.channels_last)
        self.model.requires_grad_(False)

    def scan(self, images: Image | Iterable[Image]) -> list[Result]:
        """A result for each image, in order. An image is a path, a file's bytes, an RGB or grey array, or Pillow's."""
        single = isinstance(images, str | os.PathLike | bytes | Pillow.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        return list(self.stream([images] if single else images))  # type: ignore[arg-type, list-item]

    def stream(self, images: Iterable[Image]) -> Iterator[Result]:
        """As `scan`, with only a few images in memory at a time."""
        for source, found in self._found(images, self.lowest_threshold):
            yield (
                Result(source, "error", [], str(found)) if isinstance(found, ImageError) else self.decide(source, found)
            )

    def find(self, images: Iterable[Image]) -> Iterator[Found]:
        """All boxes down to a score of 0.001, before any threshold, for scoring."""
        for source, found in self._found(images, SCORE_FLOOR):
            if isinstance(found, ImageError):
                raise ImageError(f"{source}: {found}.")
            yield found

    def milliseconds(self, images: Sequence[Image]) -> float:
        """The median time from one image to its boxes, after a warm-up."""
        times = []
        for image in [images[0], *images]:
            started = time.perf_counter()
            predict(self.model, [self.prepare(self.decoded(image))], self.lowest_threshold)
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times[1:])

    @property
    def lowest_threshold(self) -> float:
        review = self.manifest.review
        # Just below, because the network's scores are single precision.
        return 0.999 * min(CONTEXT_THRESHOLD, *review.thresholds.values()) if review else SCORE_FLOOR

    def decoded(self, image: Image) -> Pixels:
        window = self.manifest.preprocessing.window
        if isinstance(image, np.ndarray):
            return from_array(image, window)
        if isinstance(image, Pillow.Image):
            return from_pillow(image, window)
        if not isinstance(image, bytes | str | os.PathLike):
            raise ImageError(f"a {type(image).__name__} is not an image")
        return decode(image if isinstance(image, bytes) else read_image_file(Path(image)), window)

    def prepare(self, pixels: Pixels) -> Input:
        steps = self.manifest.preprocessing
        filtered = wiener(pixels, steps.wiener) if steps.wiener else pixels
        return Input(resized(filtered, steps.image_size), (pixels.shape[1], pixels.shape[0]))

    def shown(self, found: Found) -> list[int]:
        """The boxes that a result lists: threats that are up for review, and context."""
        thresholds = self.bundle.points["review"].thresholds
        names = [self.manifest.classes[class_id] for class_id in found.class_ids]
        return [
            at
            for at, score in enumerate(found.scores.tolist())
            if score >= thresholds.get(names[at], CONTEXT_THRESHOLD)
        ]

    def decide(self, source: str, found: Found) -> Result:
        detections = [
            Detection(
                self.manifest.classes[found.class_ids[at]],
                float(found.scores[at]),
                found.boxes_xyxy[at].round(2).tolist(),
                found.polygons[at] if found.polygons else None,
            )
            for at in self.shown(found)
        ]
        threats = [one for one in detections if one.name not in self.manifest.context]
        alarm = any(one.score >= self.bundle.points["alarm"].thresholds[one.name] for one in threats)
        return Result(source, "alarm" if alarm else "review" if threats else "clear", detections)

    def _found(self, images: Iterable[Image], floor: float) -> Iterator[tuple[str, Found | ImageError]]:
        def prepared(numbered: tuple[int, Image]) -> tuple[str, Input | ImageError]:
            place, image = numbered
            source = os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {place}"
            try:
                return source, self.prepare(self.decoded(image))
            except ImageError as error:
                return source, error

        inputs = iter(in_threads(prepared, enumerate(images)))
        while batch := list(islice(inputs, BATCH)):
            try:
                found = iter(predict(self.model, [given for _, given in batch if isinstance(given, Input)], floor))
            except FloatingPointError as error:
                raise ThreatscopeError(f"{self.bundle.folder}: {error}. Train the model again.") from None
            for source, given in batch:
                yield source, next(found) if isinstance(given, Input) else given
