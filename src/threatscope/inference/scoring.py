"""A model's predictions on a dataset, from the original files' bytes, as a user's would be."""

import polars as pl

from threatscope.data.dataset import Dataset
from threatscope.data.shards import Shards
from threatscope.errors import ThreatscopeError, listing
from threatscope.evaluation.evidence import Evidence
from threatscope.evaluation.outcomes import Referrals
from threatscope.evaluation.predictions import predictions_table
from threatscope.inference.scanner import Scanner
from threatscope.progress import shown

TIMED_IMAGES = 20


def predictions_on(scanner: Scanner, part: Dataset, original: Shards) -> tuple[pl.DataFrame, Referrals | None]:
    """The boxes of threats down to the lowest score that counts, and what the model's checks refer, if it has any."""
    names = part.images["name"]
    found = list(shown(scanner.find(map(original.encoded, part.images["sha256"])), "Scanning", len(names)))
    table = predictions_table(names, found, scanner.manifest.classes)
    referrals = {name: image.reasons for name, image in zip(names, found, strict=True) if image.reasons}
    threats = table.filter(~pl.col("class").is_in(scanner.manifest.context))
    if not (referrals or scanner.checks):
        return threats, None
    return threats, referrals


def evidence_on(scanner: Scanner, part: Dataset, original: Shards) -> Evidence:
    # Scoring passes over context, so these alarms would go uncounted.
    if unscored := [name for name in part.about.context if name in scanner.bundle.points["alarm"].thresholds]:
        raise ThreatscopeError(
            f"The model raises alarms on {listing(unscored)}, which is now context, so it cannot be scored."
        )
    predictions, referrals = predictions_on(scanner, part, original)
    return Evidence(part, predictions, scanner.bundle.rule, referrals)


def latency_on(scanner: Scanner, part: Dataset, original: Shards) -> float:
    return scanner.milliseconds(
        [original.encoded(sha256) for sha256 in part.images["sha256"].sort().head(TIMED_IMAGES)]
    )
