"""Runs a bundle on images and decides. Evaluation, `scan`, `serve` and the MLflow model all come through here."""

import io
import logging
import os
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count, starmap
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image as Pillow

from threatscope.config.paths import ProjectPaths
from threatscope.core.arrays import Pixels
from threatscope.core.decision import CLEAR, decide
from threatscope.core.detections import NO_DETECTIONS, SCORE_FLOOR, Detections
from threatscope.core.errors import ImageError, ThreatscopeError, WindowError
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.core.preprocessing import resize_longer_side
from threatscope.core.results import Detection, Result
from threatscope.core.wiener import wiener
from threatscope.io.images import decode, decode_reduced, from_array, from_pillow, read_image_file
from threatscope.runtime.backends.protocol import Runner
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.drift import image_statistics
from threatscope.runtime.full_install import TORCH_BACKEND
from threatscope.runtime.image_checks import CheckResult, ImageChecks
from threatscope.runtime.inputs import Image, PreparedImage
from threatscope.runtime.model_lookup import ModelResolver, find_model
from threatscope.runtime.postprocessing import Candidates, merge_tiles, postprocess
from threatscope.runtime.tiling import Tile, split_into_tiles

CONTEXT_THRESHOLD = 0.25

logger = logging.getLogger(__name__)


class Detector:
    def __init__(
        self, bundle: Bundle, runner: Runner | None = None, *, version: str = "", resolver: ModelResolver | None = None
    ) -> None:
        self.version = version or bundle.folder.name
        self._resolver = resolver
        self.bundle, self.manifest = bundle, bundle.manifest
        self.runner = runner or _runtime_of(bundle)
        self._is_threat = np.array([name not in self.manifest.context for name in self.manifest.classes])
        self.checks = ImageChecks.from_files(bundle.files)
        if self.checks is None and bundle.sha256 and self.manifest.review:
            _warn_once_of_no_checks(bundle.folder)

    @classmethod
    def load(cls, model: str | os.PathLike[str], *, project: Path | None = None) -> Self:
        """`model` is a bundle's folder, NAME (its champion), NAME@ALIAS or NAME/VERSION.

        A name is looked up in the folder `project`. By default that is the project around the current folder.
        """
        (bundle, version), resolver = find_model(model, project)
        return cls(bundle, version=version, resolver=resolver)

    @property
    def project(self) -> ProjectPaths | None:
        """The project in which the model's name was looked up, if it was loaded by name in one."""
        return self._resolver.project if self._resolver else None

    def latest(self) -> Self:
        """This detector, or a new one if the name that it was loaded by means another bundle now."""
        if self._resolver is None:
            return self
        bundle, version = self._resolver.refresh(self.bundle)
        return self if bundle is self.bundle else type(self)(bundle, version=version, resolver=self._resolver)

    def scan(self, images: Image | Iterable[Image]) -> list[Result]:
        """A result for each image, in order. An image is a path, a file's bytes, an RGB or grey array, or Pillow's."""
        single = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview | io.IOBase | Pillow.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        given: Iterable[Image] = [images] if single else images  # type: ignore[assignment, list-item]
        if isinstance(given, Sequence) and len(given) == 1:
            return self.scan_named([(_source(0, given[0]), given[0])], alone=True)
        return list(self.stream(given))

    def stream(self, images: Iterable[Image]) -> Iterator[Result]:
        """As `scan`, with a bounded number of images in memory."""
        places = count()
        named = ([(_source(next(places), image), image) for image in chunk] for chunk in self._chunks(images))
        for results in map_in_threads(self.scan_named, named, threads=self.runner.worker_threads):
            yield from results

    def scan_named(self, images: Iterable[tuple[str, Image]], alone: bool = False, faint: bool = False) -> list[Result]:
        """Images with their names, in the caller's thread. Many threads may call; one that is `alone` gets all cores.

        Each step is done for all before the next, which keeps its code and weights in the CPU's cache.
        With `faint`, each result also has the boxes that are too faint to list, which mAP needs.
        """

        def prepared(source: str, image: Image) -> tuple[str, PreparedImage] | Result:
            try:
                return source, self.prepare(image)
            except ImageError as error:
                return Result(source, "error", [], str(error))

        # Just below, because the network's scores are single precision.
        floor, results = 0.999 * min(CONTEXT_THRESHOLD, *self.bundle.operating_points["review"].thresholds.values()), []
        if faint:
            floor = min(floor, SCORE_FLOOR)
        for chunk in split_into_chunks(
            starmap(prepared, images), lambda one: 0 if isinstance(one, Result) else one[1].rgb.size
        ):
            found = iter(self._found([one[1] for one in chunk if not isinstance(one, Result)], floor, alone))
            results += [one if isinstance(one, Result) else self._decided(*one, *next(found), faint) for one in chunk]
        return results

    def predict(self, images: Iterable[Image]) -> Iterator[Detections]:
        """All boxes down to a score of 0.001, before any threshold, for scoring.

        A scan would refuse an image that the window clips or flattens. It is scored likewise: referred, with no box.
        """
        refused = NO_DETECTIONS._replace(reasons=["unfamiliar"])

        def prepared(image: Image) -> PreparedImage | None:
            try:
                return self.prepare(image)
            except WindowError:
                return None

        def found_in(chunk: list[Image]) -> list[Detections]:
            results = []
            for part in split_into_chunks(map(prepared, chunk), lambda given: given.rgb.size if given else 0):
                found = iter(self._found([given for given in part if given], SCORE_FLOOR))
                results += [next(found)[0] if given else refused for given in part]
            return results

        for found in map_in_threads(found_in, self._chunks(images), threads=self.runner.worker_threads):
            yield from found

    def warm_up(self) -> None:
        """So that no image has to wait for its shape to be compiled."""
        for shape in self.manifest.variant.shapes:
            self.runner.warm_up(np.zeros((*shape, 3), np.uint8))

    def median_latency_ms(self, images: Sequence[Image]) -> float:
        """The median time from one image to its decision, after a warm-up."""
        times = []
        for image in [*images, *images]:
            started = time.perf_counter()
            self.scan(image)
            times.append(1000 * (time.perf_counter() - started))
        return statistics.median(times[len(images) :])

    def decode(self, image: Image, strict: bool = True) -> Pixels:
        """Upright, at its own size. Unless `strict`, a file is read even if the window clips or flattens it."""
        window = self.manifest.preprocessing.window
        if isinstance(image, np.ndarray):
            return from_array(image, window)
        if isinstance(image, Pillow.Image):
            return from_pillow(image, window)
        return decode(_encoded(image), window, strict)

    def prepare(self, image: Image, strict: bool = True) -> PreparedImage:
        steps = self.manifest.preprocessing
        if self.manifest.variant.reduced_jpeg and not isinstance(image, np.ndarray | Pillow.Image):
            pixels, size_wh = decode_reduced(_encoded(image), steps.window, steps.longer_side, strict)
        else:
            pixels = self.decode(image, strict)
            size_wh = pixels.shape[1], pixels.shape[0]
        filtered = wiener(pixels, steps.wiener) if steps.wiener else pixels
        averaged_below = 0.5 if self.manifest.variant.reduced_jpeg else 1
        rgb = resize_longer_side(filtered, steps.longer_side(*size_wh), averaged_below)
        return PreparedImage(rgb, size_wh, self.checks.check(rgb) if self.checks else CheckResult())

    def split_into_tiles(self, given: PreparedImage) -> list[Tile]:
        size, variant = self.manifest.preprocessing.image_size, self.manifest.variant
        shapes = [[size, size]] if self.manifest.interface.square_input else variant.shapes
        return split_into_tiles(given.rgb, size, variant.crop_margin, shapes, stride=self.manifest.interface.stride)

    def _chunks(self, images: Iterable[Image]) -> Iterator[list[Image]]:
        if not isinstance(images, Sequence):
            images = map(_detached, images)
        return split_into_chunks(images, _bytes_held, self.runner.worker_threads)

    def _found(
        self, images: Sequence[PreparedImage], floor: float, alone: bool = False
    ) -> list[tuple[Detections, float]]:
        """Each one's boxes down to `floor`, and its highest score of a threat, however low."""
        parts, nms, found = [self.split_into_tiles(given) for given in images], self.manifest.interface.needs_nms, []
        groups = self.manifest.class_groups
        proposed = iter(self.runner([view.network_input() for own in parts for view in own], floor, alone))
        for given, own in zip(images, parts, strict=True):
            scale_xy, tiles = (
                np.divide(given.original_wh, given.rgb.shape[1::-1]),
                [(next(proposed), view) for view in own],
            )
            try:
                boxes = merge_tiles(
                    [postprocess(proposals, view, scale_xy, floor, nms, groups) for proposals, view in tiles], groups
                )
            except FloatingPointError as error:
                raise ThreatscopeError(f"{self.bundle.folder}: {error}. Train the model again.") from None
            top_score = self._top_score(boxes, [proposals for proposals, _ in tiles], floor)
            found.append((boxes._replace(reasons=given.doubts.reasons), top_score))
        return found

    def _top_score(self, found: Detections, tiles: Sequence[Candidates], floor: float) -> float:
        """The best threat's. A proposal over the floor counts only if it became a box, as one in padding does not."""
        if len(threats := found.scores[self._is_threat[found.class_ids]]):
            return float(threats[0])
        return max(
            float(tile.scores.max(initial=0, where=self._is_threat[tile.classes] & (tile.scores < floor)))
            for tile in tiles
        )

    def _decided(self, source: str, given: PreparedImage, found: Detections, top_score: float, faint: bool) -> Result:
        levels = self.bundle.rule.box_levels(self.manifest.classes, found.class_ids, found.scores)
        listed = np.where(self._is_threat[found.class_ids], levels > CLEAR, found.scores >= CONTEXT_THRESHOLD)

        def detection(at: int) -> Detection:
            return Detection(
                self.manifest.classes[found.class_ids[at]],
                float(found.scores[at]),
                found.boxes_xyxy[at].round(2).tolist(),
                found.polygons[at] if found.polygons else None,
            )

        detections = [detection(at) for at in np.flatnonzero(listed).tolist()]
        unlisted = None
        if faint:
            unlisted = [detection(at) for at in np.flatnonzero(self._is_threat[found.class_ids] & ~listed).tolist()]
        decision = decide(levels, found.reasons)
        seen = image_statistics(given.rgb, given.original_wh) | {
            "score": top_score,
            "alarm": float(decision == "alarm"),
        }
        to_original = np.tile(np.divide(given.original_wh, given.rgb.shape[1::-1]), 2)
        return Result(
            source,
            decision,
            detections,
            size_wh=given.original_wh,
            statistics=seen,
            reasons=list(found.reasons),
            score=top_score,
            faint=unlisted,
            opaque_boxes_xyxy=[
                np.multiply(box, to_original).round(2).tolist() for box in given.doubts.opaque_boxes_xyxy
            ],
        )


@cache
def _warn_once_of_no_checks(folder: Path) -> None:
    logger.warning(
        "%s has no checks for unfamiliar, opaque or blank images, so it may clear an image that it cannot judge. "
        "To get them, package the model again with `dvc repro`, and promote the new version.",
        folder,
    )


def _runtime_of(bundle: Bundle) -> Runner:
    engine = bundle.manifest.variant.engine
    if engine not in ("torch", "cuda"):
        from threatscope.runtime.backends.openvino import OpenVinoRunner

        return OpenVinoRunner(bundle.files)
    torch_backend = TORCH_BACKEND.load()

    model = torch_backend.load_model(bundle)
    on_gpu = next(model.parameters()).is_cuda
    if engine == "cuda" and not on_gpu:
        logger.info("This bundle was packaged for a GPU, and there is none. It runs slowly, in single precision.")
    return torch_backend.TorchRunner(model, half=engine == "cuda" and on_gpu)


def _source(place: int, image: Image) -> str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {place}"


def _detached(image: Image) -> Image:
    """A copy of what can change. A camera's generator may write its next frame into the buffer that it just gave."""
    if isinstance(image, np.ndarray) or (isinstance(image, Pillow.Image) and image.format is None):
        return image.copy()
    return bytes(image) if isinstance(image, bytearray | memoryview) else image


def _bytes_held(image: Image) -> int:
    if isinstance(image, Pillow.Image):
        return 4 * image.width * image.height
    return image.nbytes if isinstance(image, np.ndarray) else len(image) if isinstance(image, bytes) else 0


def _encoded(image: object) -> bytes:
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, bytes | str | os.PathLike):
        raise ImageError(f"a {type(image).__name__} is not an image")
    return image if isinstance(image, bytes) else read_image_file(Path(image))
