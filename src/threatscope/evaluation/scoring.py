"""A model's predictions on a dataset, from the original files' bytes, as a user's would be."""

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


def predict_dataset(scanner: Detector, part: Dataset, original: Shards) -> tuple[pl.DataFrame, Referrals | None]:
    """The boxes of threats down to the lowest score that counts, and what the model's checks refer, if it has any."""
    names = part.images["name"]
    found = list(
        with_progress(scanner.predict(map(original.read_bytes, part.images["sha256"])), "Scanning", len(names))
    )
    table = predictions_table(names, found, scanner.manifest.classes)
    referrals = {name: image.reasons for name, image in zip(names, found, strict=True) if image.reasons}
    threats = table.filter(~pl.col("class").is_in(scanner.manifest.context))
    if not (referrals or scanner.checks):
        return threats, None
    return threats, referrals


def evaluate_model(scanner: Detector, part: Dataset, original: Shards) -> EvaluationResult:
    # Scoring passes over context, so these alarms would go uncounted.
    if unscored := [name for name in part.info.context if name in scanner.bundle.operating_points["alarm"].thresholds]:
        raise ThreatscopeError(
            f"The model raises alarms on {format_list(unscored)}, which is now context, so it cannot be scored."
        )
    predictions, referrals = predict_dataset(scanner, part, original)
    return EvaluationResult(part, predictions, scanner.bundle.rule, referrals)


def measure_latency(scanner: Detector, part: Dataset, original: Shards) -> float:
    return scanner.median_latency_ms(
        [original.read_bytes(sha256) for sha256 in part.images["sha256"].sort().head(TIMED_IMAGES)]
    )
