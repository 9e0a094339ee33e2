"""Summarises a dataset and its findings, as numbers and as text. Every image is counted exactly once."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from threatscope.datasets.dataset import MODEL_LABELLED, SPLITS, Dataset, Finding

MOST_ERRORS_SHOWN = 20


def count_values(column: pl.Series) -> dict[str, int]:
    """Return how often each value occurs in the column, sorted by value. Nulls are left out."""
    return dict(column.drop_nulls().value_counts(name="n").sort(column.name).rows())


def summarise(dataset: Dataset) -> dict[str, Any]:
    """Return the counts of images, boxes, classes and splits, as `check --json` and `status --json` print them."""
    images = dataset.images
    # An image whose label has an error may hold a threat, though it has no box.
    faulty = dataset.findings.filter(severity="error")["image"].drop_nulls()
    sound = dataset.in_use().images.drop_nulls("sha256").filter(~pl.col("name").is_in(faulty.implode()))
    summary = {
        "images": len(images),
        "boxes": len(dataset.boxes),
        "crowds": dataset.boxes["crowd"].sum(),
        "classes": dict.fromkeys(dataset.info.classes, 0) | count_values(dataset.boxes["class"]),
        "clean": len(sound.filter(~dataset.has_threat())),
        "set_aside": count_values(images["set_aside"]),
        "model_labelled": len(dataset.in_use().images.filter(model_role=MODEL_LABELLED)),
        "synthetic": dataset.info.synthetic,
    }
    if images["split"].count():
        summary["splits"] = dict.fromkeys(SPLITS, 0) | count_values(images.filter(pl.col("uses") > 0)["split"])
        summary["left_out_by_sampling"] = len(images.filter(pl.col("split").is_not_null(), uses=0))
        summary["epoch_images"] = images.filter(split="train")["uses"].sum()
    return summary


def describe_dataset(dataset: Dataset) -> str:
    """Return a line such as `800 images, 960 boxes: 560 train, 120 val, 120 test`."""
    summary = summarise(dataset)
    kind = "synthetic images" if summary["synthetic"] else "images"
    text = f"{summary['images']:,} {kind}"
    if summary["model_labelled"]:
        text += f" ({summary['model_labelled']:,} model-labelled)"
    text += f", {summary['boxes']:,} boxes"
    if summary["crowds"]:
        text += f" ({summary['crowds']:,} on crowds)"

    parts = [f"{count:,} {split}" for split, count in summary.get("splits", {}).items()]
    if summary.get("left_out_by_sampling"):
        parts.append(f"{summary['left_out_by_sampling']:,} left out by sampling")
    parts += [f"{count:,} set aside ({rule})" for rule, count in summary["set_aside"].items()]
    return f"{text}: {', '.join(parts)}" if parts else text


def findings_by_rule(findings: Iterable[Finding]) -> dict[tuple[str, str], list[Finding]]:
    """Group the findings by (severity, rule). Errors come first, then warnings, then what was mended."""
    grouped: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: ("error", "warning", "info").index(finding.severity)):
        grouped.setdefault((finding.severity, finding.rule), []).append(finding)
    return grouped


def describe_findings(findings: Iterable[Finding], examples: int = 1) -> list[str]:
    """Return lines for the terminal: each rule with its count, and `examples` of its findings (more for errors)."""
    lines = []
    for (severity, rule), rule_findings in findings_by_rule(findings).items():
        label = "mended" if severity == "info" else severity
        shown = MOST_ERRORS_SHOWN if severity == "error" else examples
        lines.append(f"{label}: {rule} ({len(rule_findings):,})")
        lines += [f"  {finding}" for finding in rule_findings[:shown]]
    return lines
