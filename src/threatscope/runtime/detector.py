"""`Detector` runs a bundle on images and decides. Evaluation, `scan`, `serve` and MLflow all come through here."""

import logging
import os
import statistics
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import count
from pathlib import Path
from typing import Self, cast, get_args

import numpy as np

from threatscope.config.paths import ProjectPaths
from threatscope.core.arrays import Pixels
from threatscope.core.detections import NO_DETECTIONS, SCORE_FLOOR, Detections
from threatscope.core.errors import ImageError, ThreatscopeError, UsageError, WindowError, format_list
from threatscope.core.parallel import map_in_threads, split_into_chunks
from threatscope.core.results import Result
from threatscope.core.units import UnitResult, ViewCount, ViewMarks, decide_unit
from threatscope.runtime.backends.known import backend_named
from threatscope.runtime.backends.protocol import Runner
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.explanations import DEFAULT_METHOD, Explanation, HeatMapMethod, HeatMapSource
from threatscope.runtime.full_install import HEAT_MAPS
from threatscope.runtime.image_checks import CheckResult, ImageChecks
from threatscope.runtime.inputs import (
    ChannelOrder,
    Image,
    PreparedImage,
    ScaledImage,
    as_stream,
    bytes_in_memory,
    copy_if_mutable,
    decode_image,
    is_decoded,
    is_single_image,
    preprocess,
    source_name,
)
from threatscope.runtime.model_lookup import ModelResolver, find_model
from threatscope.runtime.plotting import ResultPlotter
from threatscope.runtime.postprocessing import Candidates, merge_tiles, postprocess
from threatscope.runtime.results import ResultBuilder
from threatscope.runtime.tensors import is_tensor
from threatscope.runtime.tiling import Tile
from threatscope.runtime.view_marks import marks_of_image

logger = logging.getLogger(__name__)

MOST_KEPT_BYTES = 512 * 2**20  # The results of a scan of more than this in memory do not hold their images.

# Checking and tiling are many short calls that each release the GIL. Two threads that do so at once hand it to and
# fro at every call, so they take turns. The others decode or run the network meanwhile.
_SHORT_CALLS = threading.Lock()


class Detector:
    """A model that is ready to scan images: `Detector.load("gema").scan(["bag.png"])`.

    An image is one of these:

    - a path, a file's bytes, or a Pillow image;
    - a NumPy array, (H, W) or (H, W, C), or a batch (N, H, W, C);
    - a torch tensor, (C, H, W) or a batch (N, C, H, W), of uint8 or of floats from 0 to 1 that are not standardised.

    Arrays and tensors are RGB, unless `channel_order` is "bgr", as OpenCV's are. Any number of threads may use one
    detector.
    """

    def __init__(
        self,
        bundle: Bundle,
        runner: Runner | None = None,
        *,
        version: str = "",
        resolver: ModelResolver | None = None,
        channel_order: ChannelOrder = "rgb",
    ) -> None:
        """Load the bundle's network in its own backend, unless a `runner` has it loaded already."""
        _check_choice("channel_order", channel_order, get_args(ChannelOrder))
        self._channel_order = channel_order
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

    def __repr__(self) -> str:
        return f"<Detector {self.version}, classes={self.manifest.classes}, channel_order={self.channel_order!r}>"

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        project: str | os.PathLike[str] | None = None,
        channel_order: ChannelOrder = "rgb",
    ) -> Self:
        """Load a model from a bundle's or a lane's folder, or by NAME (its champion), NAME@ALIAS or NAME/VERSION.

        A name is looked up in the folder `project`, by default the project around the current folder, or else at
        MLFLOW_TRACKING_URI. The champion is the one that the record names, wherever MLflow's alias points.
        Text that is both a model's name and a bundle's folder is refused. A `Path` is always a folder.

        The detector takes arrays and tensors as RGB. For those of OpenCV, give `channel_order="bgr"`.
        """
        (bundle, version), resolver = find_model(model, project)
        return cls(bundle, version=version, resolver=resolver, channel_order=channel_order)

    @property
    def channel_order(self) -> ChannelOrder:
        """`rgb` or `bgr`: how `scan`, `stream`, `explain` and `decode` read the channels of an array or a tensor."""
        return self._channel_order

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
        return type(self)(bundle, version=version, resolver=self._resolver, channel_order=self.channel_order)

    def scan(self, images: Image | Iterable[Image]) -> list[Result]:
        """Return a result for each image, in order. One that cannot be read gets the decision `error`.

        Arrays and tensors are in the detector's `channel_order`, by default RGB. So that it can draw itself, a result
        holds a copy of an image that came in memory, alone or in a list or batch of up to 512 MiB.
        """
        if is_single_image(images):
            images = [cast(Image, images)]
        elif isinstance(images, np.ndarray) or is_tensor(images):
            images = list(cast(Iterable[Image], images))
        batch = cast(Iterable[Image], images)
        if isinstance(batch, Sequence) and len(batch) == 1:
            return self._scan_for_plotting([(source_name(batch[0], 0), batch[0])], keep_pixels=True, alone=True)
        keep_pixels = isinstance(batch, list | tuple) and sum(map(bytes_in_memory, batch)) <= MOST_KEPT_BYTES
        return list(self._scan_in_threads(batch, keep_pixels))

    def scan_unit(self, images: Image | Iterable[Image], name: str = "", *, views: int | None = None) -> UnitResult:
        """Return one decision for the views of a bag or a person, which is called `name`.

        The unit is not `clear` if a view cannot be read, or if their number is not the one that the thresholds were
        chosen for. `views` states another number. The same file or values twice are one view.
        """
        expected = self.expected_views(views)
        listed = [cast(Image, images)] if is_single_image(images) else list(map(copy_if_mutable, as_stream(images)))
        results = self.scan(listed)
        pairs = zip(listed, results, strict=True)
        marks = [ViewMarks() if result.error else marks_of_image(image) for image, result in pairs]
        return decide_unit(name, results, marks, expected)

    def expected_views(self, views: int | None = None) -> ViewCount | None:
        """Return how many views a unit must have: `views` if that is given, and otherwise what the bundle says."""
        if views is not None:
            return ViewCount.exactly(views)
        if self.manifest.views is None:
            _warn_once_of_no_views(self.version)
        return self.manifest.views

    def stream(self, images: Iterable[Image]) -> Iterator[Result]:
        """Yield a result for each image, in order, with a bounded number of images in memory.

        Arrays and tensors are in the detector's `channel_order`, by default RGB. The results hold no pixels.
        """
        yield from self._scan_in_threads(as_stream(images), keep_pixels=False)

    def explain(self, image: Image, method: HeatMapMethod = DEFAULT_METHOD) -> list[Explanation]:
        """Scan one image, and return a heat map for each of its detections, in their order.

        `layercam` shows the evidence for that one detection, and `gradcam++` the evidence for its class anywhere in
        the image. The first call loads the network in PyTorch. Raises `ImageError` if the image cannot be read.
        """
        _check_choice("method", method, get_args(HeatMapMethod))
        source = source_name(image, 0)
        try:
            pixels = decode_image(image, self.manifest.preprocessing, channel_order=self.channel_order).copy()
        except ImageError as error:
            raise ImageError(f"{source}: {error}.") from None
        # A file is scanned as a file, because a bundle may decode a JPEG at a reduced size.
        (result,) = self.scan_named([(source, pixels if is_decoded(image) else image)], alone=True)
        if result.error:
            raise ImageError(f"{source}: {result.error}.")
        return self._explainer.explain(pixels, result.detections, method)

    def scan_named(self, images: Iterable[tuple[str, Image]], alone: bool = False, faint: bool = False) -> list[Result]:
        """Scan (name, image) pairs in the caller's thread, and return their results in order.

        A caller that is `alone` gets all cores, and otherwise shares them with other threads. With `faint`, each
        result also has the threats that are too faint to list, which mAP needs. Arrays are RGB here, whatever
        `channel_order` is, as they are for `predict` and `prepare`.
        """
        scaled = ((source, self._scale_or_error(image)) for source, image in images)
        return self._scan_scaled(scaled, alone, faint)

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

    def predict_prepared(self, images: Sequence[PreparedImage], min_score: float) -> list[Detections]:
        """Return the detections down to `min_score` in images that are at the network's scale, using all cores."""
        return [detections for detections, _ in self._detect(images, min_score, alone=True)]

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
        return decode_image(image, self.manifest.preprocessing, strict, self.channel_order)

    def prepare(self, image: Image, strict: bool = True) -> PreparedImage:
        """Decode, scale and check an image. Raises `ImageError` if it cannot be read. `strict` is as in `decode`."""
        return self._check(self._scale(image, strict))

    def split_into_tiles(self, image: PreparedImage) -> list[Tile]:
        """Return the tiles in which the network sees an image."""
        return self.manifest.split_into_tiles(image.rgb)

    @cached_property
    def _result_builder(self) -> ResultBuilder:
        # Made on first use, because a bundle that has no thresholds yet can still predict.
        return ResultBuilder(self.bundle)

    @cached_property
    def _explainer(self) -> HeatMapSource:
        return HEAT_MAPS.load().Explainer(self)

    @cached_property
    def _plotter(self) -> ResultPlotter:
        return ResultPlotter(self.manifest.preprocessing, self.channel_order, self.bundle.rule.alarm)

    def _scan_in_threads(self, images: Iterable[Image], keep_pixels: bool) -> Iterator[Result]:
        indices = count()

        def with_names(chunk: list[Image]) -> list[tuple[str, Image]]:
            return [(source_name(image, next(indices)), image) for image in chunk]

        chunks = map(with_names, self._chunks_for_threads(images))
        scan_chunk = partial(self._scan_for_plotting, keep_pixels=keep_pixels)
        for results in map_in_threads(scan_chunk, chunks, threads=self.runner.worker_threads):
            yield from results

    def _scan_for_plotting(
        self, images: list[tuple[str, Image]], keep_pixels: bool, alone: bool = False
    ) -> list[Result]:
        """Scan a user's (name, image) pairs, and give each result the means to draw itself."""
        plotters: dict[int, ResultPlotter] = {}

        def scale_each() -> Iterator[tuple[str, ScaledImage | str]]:
            for index, (source, image) in enumerate(images):
                try:
                    if is_decoded(image):
                        image = decode_image(image, self.manifest.preprocessing, channel_order=self.channel_order)
                except ImageError as error:
                    yield source, str(error)
                    continue
                plotters[index] = self._plotter.with_image(image, keep_pixels)
                yield source, self._scale_or_error(image)

        results = self._scan_scaled(scale_each(), alone)
        for index, plotter in plotters.items():
            if not results[index].error:
                results[index].attach_plotter(plotter)
        return results

    def _scan_scaled(
        self, scaled: Iterable[tuple[str, ScaledImage | str]], alone: bool, faint: bool = False
    ) -> list[Result]:
        """Return a result for each name, which comes with its scaled image or with an error's message."""
        builder = self._result_builder
        min_score = builder.min_score(faint)
        results = []
        # Each step is done for a whole chunk before the next, which keeps its code and weights in the CPU's cache.
        for chunk in split_into_chunks(scaled, lambda pair: _bytes_scaled(pair[1])):
            prepared = self._check_readable(image for _, image in chunk)
            detected = zip(prepared, self._detect(prepared, min_score, alone), strict=True)
            for source, image in chunk:
                if isinstance(image, ScaledImage):
                    checked, (detections, candidates) = next(detected)
                    results.append(builder.make_result(source, checked, detections, candidates, faint))
                else:
                    results.append(Result(source, "error", [], error=image))
        return results

    def _chunks_for_threads(self, images: Iterable[Image]) -> Iterator[list[Image]]:
        if not isinstance(images, Sequence):
            images = map(copy_if_mutable, images)
        return split_into_chunks(images, bytes_in_memory, self.runner.worker_threads)

    def _scale_or_error(self, image: Image, tolerated: type[ImageError] = ImageError) -> ScaledImage | str:
        """Return the scaled image or, for an error of the `tolerated` kind, the error's message."""
        try:
            return self._scale(image)
        except tolerated as error:
            return str(error)

    def _scale(self, image: Image, strict: bool = True) -> ScaledImage:
        return preprocess(image, self.manifest.preprocessing, self.manifest.variant.reduced_jpeg, strict)

    def _check(self, image: ScaledImage) -> PreparedImage:
        return PreparedImage(*image, self.checks.check(image.rgb) if self.checks else CheckResult())

    def _check_readable(self, images: Iterable[ScaledImage | str]) -> list[PreparedImage]:
        """Check the images, and leave out the errors' messages."""
        with _SHORT_CALLS:
            return [self._check(image) for image in images if isinstance(image, ScaledImage)]

    def _predict_chunk(self, images: list[Image]) -> list[Detections | None]:
        """Return each image's detections, or None for one that the window refuses."""
        scaled = (self._scale_or_error(image, WindowError) for image in images)
        predictions: list[Detections | None] = []
        for chunk in split_into_chunks(scaled, _bytes_scaled):
            detected = (detections for detections, _ in self._detect(self._check_readable(chunk), SCORE_FLOOR))
            predictions += [next(detected) if isinstance(image, ScaledImage) else None for image in chunk]
        return predictions

    def _detect(
        self, images: Sequence[PreparedImage], min_score: float, alone: bool = False
    ) -> list[tuple[Detections, list[Candidates]]]:
        """Run the network. Returns each image's detections down to `min_score`, and its tiles' raw candidates."""
        with _SHORT_CALLS:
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


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, but must be one of: {format_list(choices)}.")


def _bytes_scaled(image: ScaledImage | str) -> int:
    return image.rgb.size if isinstance(image, ScaledImage) else 0


@cache
def _warn_once_of_no_checks(folder: Path) -> None:
    logger.warning(
        "%s has no checks for unfamiliar, opaque or blank images, so it may clear an image that it cannot judge. "
        "To get them, package the model again with `dvc repro`, and promote the new version.",
        folder,
    )


@cache
def _warn_once_of_no_views(version: str) -> None:
    logger.warning(
        "%s does not say how many views a unit has, so a missing one goes unnoticed unless you state their number. "
        "Thresholds that were chosen on single images raise more false alarms on units than their budget allows.",
        version,
    )
