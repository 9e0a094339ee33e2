"""Runs a detector on a dataset, from the original files' bytes, as it would run on a user's images."""

import polars as pl

from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.core.progress import with_progress
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.evaluation.matches import Referrals
from threatscope.evaluation.predictions import predictions_table
from threatscope.evaluation.result import EvaluationResult
from threatscope.runtime.detector import Detector

TIMED_IMAGES = 20


def predict_dataset(detector: Detector, dataset: Dataset, original: Shards) -> tuple[pl.DataFrame, Referrals | None]:
    """Return a table of PREDICTIONS of threats, down to the lowest score that counts, and the referred images.

    `original` holds the images' files. The referrals are None if the model has no checks on its images.
    """
    names = dataset.images["name"]
    files = map(original.read_bytes, dataset.images["sha256"])
    detections = list(with_progress(detector.predict(files), "Scanning", len(names)))
    table = predictions_table(names, detections, detector.manifest.classes)
    threats = table.filter(~pl.col("class").is_in(detector.manifest.context))
    referrals = {name: image.reasons for name, image in zip(names, detections, strict=True) if image.reasons}
    if not (referrals or detector.checks):
        return threats, None
    return threats, referrals


def evaluate_model(detector: Detector, dataset: Dataset, original: Shards) -> EvaluationResult:
    """Run `detector` on `dataset`, and match its predictions to the labels at its own thresholds."""
    # Evaluation leaves out context classes, so alarms on one would go uncounted.
    alarm_classes = detector.bundle.operating_points["alarm"].thresholds
    if uncounted := [name for name in dataset.info.context if name in alarm_classes]:
        raise ThreatscopeError(
            f"The model raises alarms on {format_list(uncounted)}, which is now context, so it cannot be scored."
        )
    predictions, referrals = predict_dataset(detector, dataset, original)
    return EvaluationResult(dataset, predictions, detector.bundle.rule, referrals)


def measure_latency(detector: Detector, dataset: Dataset, original: Shards) -> float:
    """Return the median time to scan one image, in milliseconds, on the first TIMED_IMAGES images by hash."""
    hashes = dataset.images["sha256"].sort().head(TIMED_IMAGES)
    return detector.median_latency_ms([original.read_bytes(sha256) for sha256 in hashes])
