"""Compares the labels of duplicate images, and ranks the conflicts by how much they matter."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import polars as pl

from threatscope.datasets.dataset import CORNERS, Dataset, Finding
from threatscope.datasets.splitting.duplicates.roboflow import ROBOFLOW

LABEL_TOLERANCE = 0.02  # As a share of the image's side. Two people never draw quite the same box.
CONFLICT_MESSAGE = "it is a copy of {other}, but their labels differ."


class ConflictKind(IntEnum):
    """The ways in which two duplicates' labels can differ, the most serious first."""

    CLEAN_OR_THREAT = 0
    OTHER_THREATS = 1
    THREAT_MOVED = 2
    OTHER_CONTEXT = 3
    CONTEXT_MOVED = 4


class Label(NamedTuple):
    """One box of an image, with its class."""

    name: str
    xyxy: tuple[float, ...]  # In pixels.
    shares: tuple[float, ...]  # The same corners, as shares of the image's sides.


class Duplicate(NamedTuple):
    """One of the two images in a conflict."""

    image: str
    labels: list[Label]
    differing: list[Label]  # The labels that the other image lacks, or has elsewhere.


class LabelConflict(NamedTuple):
    """Two duplicates whose labels differ."""

    finding: Finding
    kind: ConflictKind
    size: float  # Orders the conflicts of one kind: a count of boxes, or a share of the image's side.
    summary: str
    duplicates: tuple[Duplicate, Duplicate]


def label_differences(dataset: Dataset) -> pl.DataFrame:
    """Compare each duplicate `image` with the first image of its set, `other`, if both are framed alike.

    The column `difference` is the furthest that a box's corner moves, as a share of the image's side. It is 1 if
    the two images do not have the same classes.
    """
    # Roboflow's augmentations move the boxes with the pixels, so its files are compared only if their bytes are equal.
    picture = pl.when(pl.col("name").str.contains(ROBOFLOW)).then("sha256").otherwise(pl.coalesce("framing", "copies"))
    images = dataset.images.with_columns(other=pl.col("name").first().over(picture)).filter(pl.len().over("other") > 1)
    labels = _labels_by_image(dataset, images["name"].to_list())
    rows = []
    for name, other in images.select("name", "other").rows():
        difference = _largest_shift(labels.get(name, []), labels.get(other, []))
        rows.append((f"{dataset.info.shown_as}/{name}", name, other, difference))
    schema = {"file": pl.String, "image": pl.String, "other": pl.String, "difference": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row")


def label_conflicts(dataset: Dataset, findings: Iterable[Finding]) -> list[LabelConflict]:
    """Return the details of each `copies-disagree` finding, the most serious first."""
    # A stored finding has a column for one image only. The other is the image for which its message was written.
    other_by_message = {CONFLICT_MESSAGE.format(other=name): name for name in dataset.images["name"]}
    pairs = {finding: (str(finding.image), other_by_message[finding.message]) for finding in findings}
    labels = _labels_by_image(dataset, [name for pair in pairs.values() for name in pair])
    conflicts = []
    for finding, (image, other) in pairs.items():
        image_labels = labels.get(image, [])
        other_labels = labels.get(other, [])
        first = Duplicate(image, image_labels, _unmatched(image_labels, other_labels))
        second = Duplicate(other, other_labels, _unmatched(other_labels, image_labels))
        kind, size, summary = _worst_difference(first, second, dataset.info.context)
        conflicts.append(LabelConflict(finding, kind, size, summary, (first, second)))
    return sorted(conflicts, key=lambda conflict: (conflict.kind, -conflict.size))


def count_labels(labels: Iterable[Label]) -> str:
    """Return the count of each class as text, such as `2 gun, 1 knife`."""
    counts = Counter(label.name for label in labels)
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "no box"


def _labels_by_image(dataset: Dataset, images: list[str]) -> dict[str, list[Label]]:
    sizes = dataset.images.filter(pl.col("name").is_in(images)).select("width", "height", image="name")
    boxes = dataset.boxes.join(sizes, "image", maintain_order="left")
    labels: dict[str, list[Label]] = {}
    for image, name, width, height, x1, y1, x2, y2 in boxes.select(
        "image", "class", "width", "height", *CORNERS
    ).rows():
        shares = x1 / width, y1 / height, x2 / width, y2 / height
        labels.setdefault(image, []).append(Label(name, (x1, y1, x2, y2), shares))
    return labels


def _largest_shift(first: list[Label], second: list[Label]) -> float:
    """Pair two images' labels in order of class and position, and return the largest shift, or 1 for other classes."""
    first = sorted(first)
    second = sorted(second)
    if [label.name for label in first] != [label.name for label in second]:
        return 1.0
    return max(map(_shift, first, second), default=0.0)


def _shift(first: Label, second: Label) -> float:
    """Return the furthest that a corner moves between two boxes, as a share of the image's side."""
    return max(abs(a - b) for a, b in zip(first.shares, second.shares, strict=True))


def _shift_to_nearest(label: Label, others: list[Label]) -> float:
    return min((_shift(label, other) for other in others if other.name == label.name), default=1.0)


def _unmatched(labels: list[Label], others: list[Label]) -> list[Label]:
    return [label for label in labels if _shift_to_nearest(label, others) > LABEL_TOLERANCE]


def _worst_difference(first: Duplicate, second: Duplicate, context: list[str]) -> tuple[ConflictKind, float, str]:
    """Return the kind, the size and a description of the most serious difference between two duplicates' labels."""
    first_threats = [label for label in first.labels if label.name not in context]
    second_threats = [label for label in second.labels if label.name not in context]
    if bool(first_threats) != bool(second_threats):
        threats = first_threats or second_threats
        summary = f"Clean against threat: one is clean, and the other has {count_labels(threats)}."
        return ConflictKind.CLEAN_OR_THREAT, len(threats), summary
    if count_labels(first_threats) != count_labels(second_threats):
        summary = f"Other threats: {count_labels(first_threats)} against {count_labels(second_threats)}."
        return ConflictKind.OTHER_THREATS, len(first.differing) + len(second.differing), summary

    shifts = [(_shift_to_nearest(label, second.labels), label.name) for label in first.labels]
    shifts += [(_shift_to_nearest(label, first.labels), label.name) for label in second.labels]
    threat_shifts = [(shift, name) for shift, name in shifts if name not in context]
    shift, name = max(threat_shifts, default=(0.0, ""))
    if shift > LABEL_TOLERANCE:
        return ConflictKind.THREAT_MOVED, shift, f"A {name} box differs by {shift:.0%} of the image's side."
    if count_labels(first.labels) != count_labels(second.labels):
        summary = f"Only the context differs: {count_labels(first.labels)} against {count_labels(second.labels)}."
        return ConflictKind.OTHER_CONTEXT, 0, summary
    shift, name = max(shifts, default=(0.0, ""))
    summary = f"The threats agree. A {name} box differs by {shift:.0%} of the image's side."
    return ConflictKind.CONTEXT_MOVED, shift, summary
