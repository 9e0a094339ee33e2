"""Finishes the bundle of the chosen variant: its checks on images, its final thresholds and its drift reference."""

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ThreatscopeError
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.matches import Matches
from threatscope.packaging.accuracy_check import ScoredVariant, score_variant
from threatscope.packaging.calibration import calibrate
from threatscope.packaging.fit_checks import fit_checks
from threatscope.runtime.bundle import DRIFT, Bundle
from threatscope.runtime.detector import Detector
from threatscope.runtime.drift import drift_reference


def finish_bundle(chosen: ScoredVariant, dataset: Dataset, images: Shards) -> tuple[Bundle, float]:
    """Return the bundle to serve, and its mAP50 on all validation images."""
    detector = chosen.detector
    validation = dataset.in_split("val")

    def read_rgb(sha256: str) -> Pixels:
        return detector.prepare(images.read_bytes(sha256), strict=False).rgb

    checks, referred_by_checks = fit_checks(dataset, read_rgb, detector.manifest.package.checks)

    # Variants are compared on a subset, but the thresholds that are served come from all validation images.
    if chosen.image_count < len(validation.images):
        chosen = score_variant(detector, validation, images)
    referrals = {**(chosen.referrals or {}), **referred_by_checks}
    bundle = calibrate(detector.bundle, Matches(validation, chosen.predictions, referrals))

    drift_file = _measure_drift_reference(Detector(bundle, detector.runner), validation, images)
    return bundle.with_changes({**bundle.files, **checks.to_files(), DRIFT: drift_file}), chosen.map50


def _measure_drift_reference(detector: Detector, validation: Dataset, images: Shards) -> bytes:
    """Return the content of the drift file, from a scan of the validation images.

    The predictions cannot stand in for this scan. They stop at a score of 0.001, and most clean images score less.
    """
    results = list(detector.stream(map(images.read_bytes, validation.images["sha256"])))
    has_threats = validation.images.select(validation.has_threat()).to_series()
    statistics = []
    is_clean = []
    for result, has_threat in zip(results, has_threats, strict=True):
        if not result.error:  # An image that the window refuses has no statistics.
            statistics.append(result.statistics)
            is_clean.append(not has_threat)
    if not statistics:
        raise ThreatscopeError(f"A scan refuses every validation image. Of the first, it says: {results[0].error}.")
    return drift_reference(statistics, is_clean)
