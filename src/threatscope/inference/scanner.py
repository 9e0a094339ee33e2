"""Runs a bundle on images and decides. Evaluation, `scan`, `serve` and the MLflow model all come through here."""

import os
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image as Pillow

from threatscope.data.decode import Pixels, decode, decode_reduced, from_array, from_pillow, read_image_file
from threatscope.data.wiener import wiener
from threatscope.errors import ImageError, ThreatscopeError
from threatscope.evaluation.predictions import SCORE_FLOOR, Found
from threatscope.inference.bundle import Bundle
from threatscope.inference.drift import image_statistics
from threatscope.inference.preprocess import resized
from threatscope.inference.results import Decision, Detection, Result
from threatscope.inference.selection import Proposals, merged, select
from threatscope.inference.views import View, views
from threatscope.progress import in_threads, say

Image = str | os.PathLike[str] | bytes | np.ndarray | Pillow.Image

CONTEXT_THRESHOLD = 0.25


class Runtime(Protocol):
    """Any thread may call it. `lanes` threads keep it busy."""

    lanes: int

    def __call__(self, canvas: Pixels, alone: bool = False) -> Proposals: ...


class Prepared(NamedTuple):
    rgb: Pixels  # At the network's scale.
    original_wh: tuple[int, int]


class Scanner:
    def __init__(self, bundle: Bundle, runtime: Runtime | None = None) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self.runtime = runtime or _runtime_of(bundle)
        self._is_threat = np.array([name not in self.manifest.context for name in self.manifest.classes])

    def scan(self, images: Image | Iterable[Image]) -> list[Result]:
        """A result for each image, in order. An image is a path, a file's bytes, an RGB or grey array, or Pillow's."""
        single = isinstance(images, str | os.PathLike | bytes | Pillow.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        given: Iterable[Image] = [images] if single else images  # type: ignore[assignment, list-item]
        if isinstance(given, Sequence) and len(given) == 1:
            return [self.one(given[0], _source(0, given[0]), alone=True)]
        return list(self.stream(given))

    def stream(self, images: Iterable[Image]) -> Iterator[Result]:
        """As `scan`, with only a few images in memory at a time."""
        yield from in_threads(
            lambda numbered: self.one(numbered[1], _source(*numbered)), enumerate(images), threads=self.runtime.lanes
        )

    def one(self, image: Image, source: str, alone: bool = False) -> Result:
        """Safe to call from many threads. An image that is `alone` gets all cores."""
        try:
            given = self.prepare(image)
        except ImageError as error:
            return Result(source, "error", [], str(error))
        review, alarm = (self.bundle.points[name].thresholds for name in ("review", "alarm"))
        # Just below, because the network's scores are single precision.
        found, top_score = self._found(given, 0.999 * min(CONTEXT_THRESHOLD, *review.values()), alone)
        names, boxes = [self.manifest.classes[at] for at in found.class_ids], found.boxes_xyxy.round(2).tolist()
        detections = [
            Detection(names[at], score, boxes[at], found.polygons[at] if found.polygons else None)
            for at, score in enumerate(found.scores.tolist())
            if score >= review.get(names[at], CONTEXT_THRESHOLD)
        ]
        threats = [one for one in detections if one.name not in self.manifest.context]
        raised = any(one.score >= alarm[one.name] for one in threats)
        decision: Decision = "alarm" if raised else "review" if threats else "clear"
        seen = image_statistics(*given) | {"score": top_score, "alarm": float(raised)}
        return Result(source, decision, detections, None, given.original_wh, seen)

    def find(self, images: Iterable[Image]) -> Iterator[Found]:
        """All boxes down to a score of 0.001, before any threshold, for scoring."""
        yield from in_threads(
            lambda image: self._found(self.prepare(image), SCORE_FLOOR)[0], images, threads=self.runtime.lanes
        )

    def warm_up(self) -> None:
        """So that no image has to wait for its shape to be compiled."""
        for shape, alone in product(self.manifest.variant.shapes, (False, True)):
            self.runtime(np.zeros((*shape, 3), np.uint8), alone)

    def milliseconds(self, images: Sequence[Image]) -> float:
        """The median time from one image to its decision, after a warm-up."""
        times = []
        for image in [*images, *images]:
            started = time.perf_counter()
            self.one(image, "", alone=True)
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times[len(images) :])

    def decoded(self, image: Image) -> Pixels:
        """Upright, at its own size."""
        window = self.manifest.preprocessing.window
        if isinstance(image, np.ndarray):
            return from_array(image, window)
        return from_pillow(image, window) if isinstance(image, Pillow.Image) else decode(_encoded(image), window)

    def prepare(self, image: Image) -> Prepared:
        steps = self.manifest.preprocessing
        if self.manifest.variant.reduced_jpeg and not isinstance(image, np.ndarray | Pillow.Image):
            pixels, size_wh = decode_reduced(_encoded(image), steps.window, steps.longer_side)
        else:
            pixels = self.decoded(image)
            size_wh = pixels.shape[1], pixels.shape[0]
        filtered = wiener(pixels, steps.wiener) if steps.wiener else pixels
        return Prepared(resized(filtered, steps.longer_side(*size_wh)), size_wh)

    def views(self, given: Prepared) -> list[View]:
        size, variant = self.manifest.preprocessing.image_size, self.manifest.variant
        shapes = [[size, size]] if self.manifest.network.needs_squares else variant.shapes
        return views(given.rgb, size, variant.crop_margin, shapes)

    def _found(self, given: Prepared, floor: float, alone: bool = False) -> tuple[Found, float]:
        """The boxes down to `floor`, and the highest score of a threat, however low."""
        scale_xy, tiles, top_score = np.divide(given.original_wh, given.rgb.shape[1::-1]), [], 0.0
        for view in self.views(given):
            proposals = self.runtime(view.canvas(), alone)
            try:
                tiles.append(select(proposals, view, scale_xy, floor, self.manifest.network.needs_nms))
            except FloatingPointError as error:
                raise ThreatscopeError(f"{self.bundle.folder}: {error}. Train the model again.") from None
            top_score = max(top_score, float((proposals.scores * self._is_threat[proposals.classes]).max()))
        return merged(tiles), top_score


def _runtime_of(bundle: Bundle) -> Runtime:
    engine = bundle.manifest.variant.engine
    if engine not in ("torch", "cuda"):
        from threatscope.inference.graph_runtime import GraphRuntime

        return GraphRuntime(bundle)
    from threatscope.inference.torch_runtime import TorchRuntime, load_network

    model = load_network(bundle)
    on_gpu = next(model.parameters()).is_cuda
    if engine == "cuda" and not on_gpu:
        say("This bundle was packaged for a GPU, and there is none. It runs slowly, in single precision.")
    return TorchRuntime(model, half=engine == "cuda" and on_gpu)


def _source(place: int, image: Image) -> str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {place}"


def _encoded(image: object) -> bytes:
    if not isinstance(image, bytes | str | os.PathLike):
        raise ImageError(f"a {type(image).__name__} is not an image")
    return image if isinstance(image, bytes) else read_image_file(Path(image))
