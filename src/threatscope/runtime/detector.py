"""`Detector` runs a bundle on images and decides. Evaluation, `scan`, `serve` and MLflow all come through here."""

import logging
import os
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Self, cast

import numpy as np

from threatscope.config.paths import ProjectPaths
from threatscope.core.arrays import Pixels
from threatscope.core.detections import NO_DETECTIONS, SCORE_FLOOR, Detections
from threatscope.core.errors import ImageError, ThreatscopeError, WindowError
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.core.results import Result
from threatscope.runtime.backends.known import backend_named
from threatscope.runtime.backends.protocol import Runner
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.image_checks import CheckResult, ImageChecks
from threatscope.runtime.inputs import (
    Image,
    PreparedImage,
    bytes_in_memory,
    copy_if_mutable,
    decode_image,
    is_single_image,
    preprocess,
    source_name,
)
from threatscope.runtime.model_lookup import ModelResolver, find_model
from threatscope.runtime.postprocessing import Candidates, merge_tiles, postprocess
from threatscope.runtime.results import ResultBuilder
from threatscope.runtime.tiling import Tile

logger = logging.getLogger(__name__)


class Detector:
    """A model that is ready to scan images: `Detector.load("gema").scan(["bag.png"])`.

    An image is a path, a file's bytes, an (H, W) grey or (H, W, 3) RGB array, or a Pillow image. Any number of threads
    may use one detector.
    """

    def __init__(
        self, bundle: Bundle, runner: Runner | None = None, *, version: str = "", resolver: ModelResolver | None = None
    ) -> None:
        """Load the bundle's network in its own backend, unless a `runner` has it loaded already."""
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.version = version or bundle.folder.name
        self.runner = runner or backend_named(self.manifest.variant.backend).load(bundle)
        self.checks = ImageChecks.from_files(bundle.files)
        self._class_groups = self.manifest.class_groups
        self._resolver = resolver
        is_packaged = bool(bundle.sha256) and self.manifest.review is not None
        if is_packaged and self.checks is None:
            _warn_once_of_no_checks(bundle.folder)

    @classmethod
    def load(cls, model: str | os.PathLike[str], *, project: Path | None = None) -> Self:
        """Load a model from a bundle's folder, or by NAME (its champion), NAME@ALIAS or NAME/VERSION.

        A name is looked up in the folder `project`, by default the project around the current folder, or else at
        MLFLOW_TRACKING_URI. The champion is the one that the record names, wherever MLflow's alias points.
        Text that is both a model's name and a bundle's folder is refused. A `Path` is always a folder.
        """
        (bundle, version), resolver = find_model(model, project)
        return cls(bundle, version=version, resolver=resolver)

    @property
    def project(self) -> ProjectPaths | None:
        """The project in which the model's name was looked up, if it was loaded by name in one."""
        return self._resolver.project if self._resolver else None

    def latest(self) -> Self:
        """Return this detector, or a new one if the name that it was loaded by has come to mean another bundle."""
        if self._resolver is None:
            return self
        bundle, version = self._resolver.refresh(self.bundle)
        if bundle is self.bundle:
            return self
        return type(self)(bundle, version=version, resolver=self._resolver)

    def scan(self, images: Image | Iterable[Image]) -> list[Result]:
        """Return a result for each image, in order. One that cannot be read gets the decision `error`."""
        batch = cast(Iterable[Image], [images] if is_single_image(images) else images)
        if isinstance(batch, Sequence) and len(batch) == 1:
            return self.scan_named([(source_name(batch[0], 0), batch[0])], alone=True)
        return list(self.stream(batch))

    def stream(self, images: Iterable[Image]) -> Iterator[Result]:
        """Yield a result for each image, in order, with a bounded number of images in memory."""
        indices = count()

        def with_names(chunk: list[Image]) -> list[tuple[str, Image]]:
            return [(source_name(image, next(indices)), image) for image in chunk]

        chunks = map(with_names, self._chunks_for_threads(images))
        for results in map_in_threads(self.scan_named, chunks, threads=self.runner.worker_threads):
            yield from results

    def scan_named(self, images: Iterable[tuple[str, Image]], alone: bool = False, faint: bool = False) -> list[Result]:
        """Scan (name, image) pairs in the caller's thread, and return their results in order.

        A caller that is `alone` gets all cores, and otherwise shares them with other threads. With `faint`, each
        result also has the threats that are too faint to list, which mAP needs.
        """
        builder = self._result_builder
        min_score = builder.min_score(faint)
        prepared = ((source, self._prepare_or_error(image)) for source, image in images)
        results = []
        # Each step is done for a whole chunk before the next, which keeps its code and weights in the CPU's cache.
        for chunk in split_into_chunks(prepared, lambda pair: _bytes_prepared(pair[1])):
            readable = [image for _, image in chunk if isinstance(image, PreparedImage)]
            detected = iter(self._detect(readable, min_score, alone))
            for source, image in chunk:
                if isinstance(image, PreparedImage):
                    detections, candidates = next(detected)
                    results.append(builder.build(source, image, detections, candidates, faint))
                else:
                    results.append(Result(source, "error", [], error=image))
        return results

    def predict(self, images: Iterable[Image]) -> Iterator[Detections]:
        """Yield each image's detections down to a score of 0.001, before any threshold, for calibration and scoring.

        A scan says `error` of an image that the window clips or flattens, which neither clears it nor catches its
        threats. Scoring has no `error`, so it gives that image no box and the reason `unfamiliar`, with a warning.
        """
        refused = 0
        chunks = self._chunks_for_threads(images)
        for predictions in map_in_threads(self._predict_chunk, chunks, threads=self.runner.worker_threads):
            for detections in predictions:
                if detections is None:
                    refused += 1
                    yield NO_DETECTIONS._replace(reasons=["unfamiliar"])
                else:
                    yield detections
        if refused:
            logger.warning(
                "The model's window clips or flattens %d of these images, so a scan says `error` of them. They are "
                "scored as referred, with no box, and listed under `unfamiliar`.",
                refused,
            )

    def warm_up(self) -> None:
        """Compile the network for each of its input shapes, so that no image has to wait for that."""
        for height, width in self.manifest.variant.shapes:
            self.runner.warm_up(np.zeros((height, width, 3), np.uint8))

    def median_latency_ms(self, images: Sequence[Image]) -> float:
        """Return the median time from one image to its decision, after a pass over all of them to warm up."""
        for image in images:
            self.scan(image)
        latencies_ms = []
        for image in images:
            started = time.perf_counter()
            self.scan(image)
            latencies_ms.append(1000 * (time.perf_counter() - started))
        return statistics.median(latencies_ms)

    def decode(self, image: Image, strict: bool = True) -> Pixels:
        """Return an image upright, in 8 bits and at its own size. Unless `strict`, the window may clip a file."""
        return decode_image(image, self.manifest.preprocessing, strict)

    def prepare(self, image: Image, strict: bool = True) -> PreparedImage:
        """Decode, scale and check an image. Raises `ImageError` if it cannot be read. `strict` is as in `decode`."""
        rgb, original_wh = preprocess(image, self.manifest.preprocessing, self.manifest.variant.reduced_jpeg, strict)
        check_result = self.checks.check(rgb) if self.checks else CheckResult()
        return PreparedImage(rgb, original_wh, check_result)

    def split_into_tiles(self, image: PreparedImage) -> list[Tile]:
        """Return the tiles in which the network sees an image."""
        return self.manifest.split_into_tiles(image.rgb)

    @cached_property
    def _result_builder(self) -> ResultBuilder:
        # Made on first use, because a bundle that has no thresholds yet can still predict.
        return ResultBuilder(self.bundle)

    def _chunks_for_threads(self, images: Iterable[Image]) -> Iterator[list[Image]]:
        if not isinstance(images, Sequence):
            images = map(copy_if_mutable, images)
        return split_into_chunks(images, bytes_in_memory, self.runner.worker_threads)

    def _prepare_or_error(self, image: Image, tolerated: type[ImageError] = ImageError) -> PreparedImage | str:
        """Return the prepared image or, for an error of the `tolerated` kind, the error's message."""
        try:
            return self.prepare(image)
        except tolerated as error:
            return str(error)

    def _predict_chunk(self, images: list[Image]) -> list[Detections | None]:
        """Return each image's detections, or None for one that the window refuses."""
        prepared = (self._prepare_or_error(image, WindowError) for image in images)
        predictions: list[Detections | None] = []
        for chunk in split_into_chunks(prepared, _bytes_prepared):
            readable = [image for image in chunk if isinstance(image, PreparedImage)]
            detected = (detections for detections, _ in self._detect(readable, SCORE_FLOOR))
            predictions += [next(detected) if isinstance(image, PreparedImage) else None for image in chunk]
        return predictions

    def _detect(
        self, images: Sequence[PreparedImage], min_score: float, alone: bool = False
    ) -> list[tuple[Detections, list[Candidates]]]:
        """Run the network. Returns each image's detections down to `min_score`, and its tiles' raw candidates."""
        tiles_by_image = [self.split_into_tiles(image) for image in images]
        inputs = [tile.network_input() for tiles in tiles_by_image for tile in tiles]
        outputs = iter(self.runner(inputs, min_score, alone))
        detected = []
        for image, tiles in zip(images, tiles_by_image, strict=True):
            candidates = [next(outputs) for _ in tiles]
            detected.append((self._postprocess(image, tiles, candidates, min_score), candidates))
        return detected

    def _postprocess(
        self, image: PreparedImage, tiles: list[Tile], candidates: list[Candidates], min_score: float
    ) -> Detections:
        needs_nms = self.manifest.interface.needs_nms
        try:
            by_tile = [
                postprocess(tile_candidates, tile, image.scale_xy, min_score, needs_nms, self._class_groups)
                for tile_candidates, tile in zip(candidates, tiles, strict=True)
            ]
        except FloatingPointError as error:
            raise ThreatscopeError(f"{self.bundle.folder}: {error}. Train the model again.") from None
        return merge_tiles(by_tile, self._class_groups)._replace(reasons=image.check_result.reasons)


def _bytes_prepared(image: PreparedImage | str) -> int:
    return image.rgb.size if isinstance(image, PreparedImage) else 0


@cache
def _warn_once_of_no_checks(folder: Path) -> None:
    logger.warning(
        "%s has no checks for unfamiliar, opaque or blank images, so it may clear an image that it cannot judge. "
        "To get them, package the model again with `dvc repro`, and promote the new version.",
        folder,
    )
