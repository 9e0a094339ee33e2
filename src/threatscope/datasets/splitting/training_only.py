"""Keeps the images that a model chose or labelled out of validation and test data."""

from collections import Counter
from dataclasses import replace

import polars as pl

from threatscope.config.datasets import Split
from threatscope.datasets.dataset import MODEL_CHOSEN, MODEL_LABELLED, Dataset, Finding
from threatscope.datasets.ingestion.raw_dataset import delivery_number
from threatscope.datasets.ingestion.superseding import superseded_finding


def is_training_only(settings: Split) -> pl.Expr:
    """Return an expression that is true for each image that may be used for training only.

    That is always so for a model's own labels. It is so for an image that a model chose, unless the settings allow
    more.
    """
    roles = [MODEL_LABELLED] if settings.model_chosen == "any" else [MODEL_LABELLED, MODEL_CHOSEN]
    return pl.col("model_role").is_in(roles).fill_null(False)


def keep_to_training(dataset: Dataset, settings: Split) -> Dataset:
    """Set aside each training-only image that its group, a duplicate or the ledger holds in another split.

    That split stays as it was. Where an image of a review set is in use, its corrected labels replace its earlier ones.
    """
    misplaced = dataset.images.filter(is_training_only(settings), pl.col("split") != "train")
    findings = []
    for name, split in misplaced.select("name", "split").rows():
        message = f"a model chose or labelled it, but it, its group or a copy belongs to {split}. It is set aside."
        findings.append(Finding("training-only", "warning", f"{dataset.info.shown_as}/{name}", message, name))
    return _apply_corrections(_remove_from_splits(dataset, findings, "training-only"))


def _apply_corrections(dataset: Dataset) -> Dataset:
    """Set aside each image that came again later, in a review set that a person has corrected."""
    in_use = dataset.images.drop_nulls("split")
    corrections = dict(in_use.filter(model_role=MODEL_CHOSEN).select("sha256", "name").rows())
    repeated = in_use.filter(pl.col("model_role").is_null(), pl.col("sha256").is_in(list(corrections)))
    threats = Counter(dataset.threat_boxes["image"])
    findings = []
    for name, sha256 in repeated.select("name", "sha256").rows():
        newer = corrections[sha256]
        if delivery_number(name) < delivery_number(newer):
            findings.append(
                superseded_finding(f"{dataset.info.shown_as}/{name}", name, threats[name], newer, threats[newer])
            )
    return _remove_from_splits(dataset, findings, "superseded")


def _remove_from_splits(dataset: Dataset, findings: list[Finding], reason: str) -> Dataset:
    """Sets aside the image of each finding, and takes it out of its split."""
    reasons = {str(finding.image): reason for finding in findings}
    is_kept = ~pl.col("name").is_in(list(reasons))
    images = dataset.images.with_columns(
        split=pl.when(is_kept).then("split"),
        cluster=pl.when(is_kept).then("cluster"),
        uses=pl.when(is_kept).then("uses").otherwise(0),
    )
    return replace(dataset, images=images).with_set_aside(reasons).with_findings(findings)
