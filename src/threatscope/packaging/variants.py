"""Finds the fastest way to run a network that scores as well as the reference on validation data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, product
from typing import Any

import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ThreatscopeError
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.matches import Matches, Referrals
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.evaluation.scoring import predict_dataset
from threatscope.evaluation.validation_subset import validation_subset
from threatscope.io.images import decode_reduced
from threatscope.models.inference import load_model
from threatscope.models.torch_backend import TorchRunner
from threatscope.packaging.calibration import choose_thresholds
from threatscope.packaging.fit_checks import fit_checks
from threatscope.packaging.graphs import Graphs
from threatscope.runtime.backends.protocol import Runner
from threatscope.runtime.bundle import DRIFT, FORMAT, IN_INT8, Bundle, Engine, Variant
from threatscope.runtime.detector import Detector
from threatscope.runtime.drift import drift_reference
from threatscope.runtime.tiling import Tile, choose_shapes

MOST_LOSS = 0.005  # Of mAP50, and of Pd at either threshold.
SAMPLE = 256  # Training images, for the shapes and for calibration.
SAMPLE_BYTES = 1 << 30
CALIBRATION = 128
MARGINS = (0, 8, 24)  # A network sees beyond an object, so a wider margin comes closer to the reference.
LEAST_SAVING = 0.05  # A shortcut that saves less than this has hardly been tried, so it stays off.


@dataclass(frozen=True)
class Scored:
    scanner: Detector  # With thresholds of its own.
    predictions: pl.DataFrame
    referrals: Referrals | None
    map50: float
    pd: float
    pd_review: float  # A threat that is not caught at `review` goes through.

    def keeps_up_with(self, other: "Scored") -> bool:
        losses = other.map50 - self.map50, other.pd - self.pd, other.pd_review - self.pd_review
        return round(max(losses), 9) <= MOST_LOSS

    def as_json(self) -> dict[str, Any]:
        figures = {"val_map50": self.map50, "val_pd": self.pd, "val_pd_review": self.pd_review}
        return {"variant": str(self.scanner.manifest.variant), **figures}

    def __str__(self) -> str:
        return (
            f"{self.scanner.manifest.variant}: validation mAP50 {self.map50:.3f}, "
            f"Pd {self.pd:.1%} at alarm and {self.pd_review:.1%} at review"
        )


class Variants:
    def __init__(self, bundle: Bundle, dataset: Dataset, original: Shards, portable: bool = False) -> None:
        """A `portable` variant is one graph, and does not rest on our JPEG decoder."""
        self.portable = portable
        self.bundle, self.original = bundle.with_changes({}, variant=Variant(), format=FORMAT), original
        self.dataset = dataset
        self.validation = dataset.in_split("val")
        self.panel = validation_subset(self.validation)
        fitting = SAMPLE_BYTES // (3 * bundle.manifest.preprocessing.image_size**2)
        self.sample = dataset.in_split("train").images["sha256"].unique().sort().head(min(SAMPLE, fitting)).to_list()
        self.model = load_model(self.bundle)
        self.tried: list[Scored] = []

    @cached_property
    def reference(self) -> Scored:
        return self._scored(Detector(self.bundle, TorchRunner(self.model)), self.panel)

    @cached_property
    def graphs(self) -> Graphs:
        size = self.bundle.manifest.preprocessing.image_size
        return Graphs(self.model.export(size, self._calibration, single_graph=self.portable))

    def fastest(self, engines: Sequence[Engine]) -> Scored | None:
        """The first that keeps up. No clock decides, so the choice is the same on every run."""
        for engine in engines:
            for bundle, runtime in self._bundles(engine):
                self.tried.append(scored := self._scored(Detector(bundle, runtime), self.panel))
                if scored.keeps_up_with(self.reference):
                    return scored
        return None

    def as_json(self) -> list[dict[str, Any]]:
        return [one.as_json() for one in (self.reference, *self.tried)]

    def finished(self, chosen: Scored) -> tuple[Bundle, float]:
        """The bundle to serve, and its validation mAP50.

        It gains its checks on images, thresholds from all validation images, and their statistics for judging drift.
        """
        scanner = chosen.scanner
        checks, referrals = fit_checks(
            self.dataset,
            lambda sha256: scanner.prepare(self.original.read_bytes(sha256), strict=False).rgb,
            scanner.manifest.package.checks,
        )
        if len(self.panel.images) < len(self.validation.images):
            chosen = self._scored(scanner, self.validation)
        chosen = _calibrated(scanner, self.validation, chosen.predictions, {**(chosen.referrals or {}), **referrals})
        images, bundle = self.validation.images, chosen.scanner.bundle
        results = list(chosen.scanner.stream(map(self.original.read_bytes, images["sha256"])))
        is_read = [not result.error for result in results]  # An image that the window refuses has no statistics.
        seen = [result.statistics for result in compress(results, is_read)]
        if not seen:
            raise ThreatscopeError(f"A scan refuses every validation image. Of the first, it says: {results[0].error}.")
        clean = list(compress(images.select(~self.validation.has_threat()).to_series(), is_read))
        return bundle.with_changes(
            {**bundle.files, **checks.to_files(), DRIFT: drift_reference(seen, clean)}
        ), chosen.map50

    def _bundles(self, engine: Engine) -> Iterator[tuple[Bundle, Runner | None]]:
        """With every shortcut that would help, then with fewer."""
        if engine in IN_INT8:
            files = self.graphs.int8(self._calibration, engine != "int8")
        else:
            files = {} if engine == "cuda" else self.graphs.onnx() if engine == "onnx" else self.graphs.openvino()
        pixels = {margin: sum(math.prod(view.shape) for view in own) for margin, own in self._views.items()}
        margins = [margin for margin in MARGINS if pixels[margin] < (1 - LEAST_SAVING) * pixels[None]]
        if engine == "cuda":  # Crops of many shapes would break its batches up.
            margins = []
        for reduced, margin in product([True] * (not self.portable and self._reducible) + [False], [*margins, None]):
            shapes = choose_shapes(
                [view.shape for view in self._views[margin]], self.bundle.manifest.preprocessing.image_size
            )
            silent = self.graphs.silent if files else []
            variant = Variant(
                engine=engine, crop_margin=margin, reduced_jpeg=reduced, silent_strides=silent, shapes=shapes
            )
            yield (
                self.bundle.with_changes(files, variant=variant),
                None if files else TorchRunner(self.model, half=True),
            )

    @cached_property
    def _views(self) -> dict[int | None, list[Tile]]:
        """The sample's, by the crop's margin."""
        scanners = {
            margin: Detector(self.bundle.with_changes({}, variant=Variant(crop_margin=margin)), TorchRunner(self.model))
            for margin in (*MARGINS, None)
        }
        prepared = list(
            map_in_threads(partial(scanners[None].prepare, strict=False), map(self.original.read_bytes, self.sample))
        )
        return {
            margin: [view for given in prepared for view in own.split_into_tiles(given)]
            for margin, own in scanners.items()
        }

    @cached_property
    def _calibration(self) -> list[Pixels]:
        return [view.network_input() for view in self._views[None][:CALIBRATION]]

    @cached_property
    def _reducible(self) -> bool:
        steps, hashes = self.bundle.manifest.preprocessing, self.validation.images["sha256"].sort().head(SAMPLE)

        def is_reduced(sha256: str) -> bool:
            pixels, size_wh = decode_reduced(
                self.original.read_bytes(sha256), steps.window, steps.longer_side, strict=False
            )
            return pixels.shape[1] < size_wh[0]

        # The filter is defined on the whole image.
        return not steps.wiener and sum(map_in_threads(is_reduced, hashes)) >= LEAST_SAVING * len(hashes)

    def _scored(self, scanner: Detector, part: Dataset) -> Scored:
        return _calibrated(scanner, part, *predict_dataset(scanner, part, self.original))


def _calibrated(scanner: Detector, part: Dataset, predictions: pl.DataFrame, referrals: Referrals | None) -> Scored:
    """The scanner with thresholds that are chosen on its `predictions` for `part`, and its figures with them."""
    alarm, review = choose_thresholds(Matches(part, predictions, referrals), scanner.manifest.package)
    bundle = scanner.bundle.with_changes(scanner.bundle.files, alarm=alarm, review=review)
    evaluation = EvaluationResult(part, predictions, bundle.rule, referrals)
    return Scored(
        Detector(bundle, scanner.runner),
        predictions,
        referrals,
        map50=evaluation.observed[MetricKey("map50")],
        pd=float(evaluation.alarm.threats.mean()),
        pd_review=float(evaluation.review.threats.mean()),
    )
