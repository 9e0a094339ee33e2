"""How the labels of two copies of one picture differ, and how much that matters."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from threatscope.datasets.dataset import CORNERS, Dataset, Finding
from threatscope.datasets.validation.checks import LABEL_TOLERANCE

# The kinds of difference, the gravest first.
CLEAN_OR_THREAT, OTHER_THREATS, THREAT_MOVED, OTHER_CONTEXT, CONTEXT_MOVED = range(5)


class Label(NamedTuple):
    name: str
    xyxy: tuple[float, ...]  # In pixels.
    shares: tuple[float, ...]  # The same corners, as shares of the image's sides.


class Copy(NamedTuple):
    image: str
    labels: list[Label]
    differing: list[Label]  # Those that the other copy lacks, or has elsewhere.


class Disagreement(NamedTuple):
    finding: Finding
    kind: int
    size: float  # Orders the disagreements of one kind: a count of boxes, or a share of the image's side.
    summary: str
    copies: tuple[Copy, Copy]


def disagreements(dataset: Dataset, findings: Iterable[Finding]) -> list[Disagreement]:
    """One for each of the `copies-disagree` findings, the gravest first."""
    pairs = {finding: _other_copy(finding) for finding in findings}
    labels = _labels(dataset, [name for finding, other in pairs.items() for name in (str(finding.image), other)])
    found = []
    for finding, other in pairs.items():
        ours, theirs = labels.get(str(finding.image), []), labels.get(other, [])
        copies = Copy(str(finding.image), ours, _unmatched(ours, theirs)), Copy(other, theirs, _unmatched(theirs, ours))
        found.append(Disagreement(finding, *_difference(*copies, dataset.info.context), copies))
    return sorted(found, key=lambda disagreement: (disagreement.kind, -disagreement.size))


def in_counts(labels: Iterable[Label]) -> str:
    """Such as `2 gun, 1 knife`."""
    counts = Counter(label.name for label in labels)
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "no box"


def _other_copy(finding: Finding) -> str:
    """A finding has a field for one image only, so the other is read from its message."""
    return finding.message.partition("it is a copy of ")[2].rpartition(", but their labels differ")[0]


def _labels(dataset: Dataset, images: list[str]) -> dict[str, list[Label]]:
    sizes = dataset.images.filter(pl.col("name").is_in(images)).select("width", "height", image="name")
    rows = dataset.boxes.join(sizes, "image", maintain_order="left").select(
        "image", "class", "width", "height", *CORNERS
    )
    labels: dict[str, list[Label]] = {}
    for image, name, width, height, x1, y1, x2, y2 in rows.iter_rows():
        shares = x1 / width, y1 / height, x2 / width, y2 / height
        labels.setdefault(image, []).append(Label(name, (x1, y1, x2, y2), shares))
    return labels


def _distance(first: Label, second: Label) -> float:
    """The furthest that a corner moves, as a share of the image's side."""
    return max(abs(a - b) for a, b in zip(first.shares, second.shares, strict=True))


def _nearest(label: Label, others: list[Label]) -> float:
    return min((_distance(label, other) for other in others if other.name == label.name), default=1.0)


def _unmatched(labels: list[Label], others: list[Label]) -> list[Label]:
    return [label for label in labels if _nearest(label, others) > LABEL_TOLERANCE]


def _difference(first: Copy, second: Copy, context: list[str]) -> tuple[int, float, str]:
    """The gravest difference: its kind, its size and its description."""
    threats = [[label for label in copy.labels if label.name not in context] for copy in (first, second)]
    if bool(threats[0]) != bool(threats[1]):
        shown = threats[0] or threats[1]
        return CLEAN_OR_THREAT, len(shown), f"Clean against threat: one is clean, and the other has {in_counts(shown)}."
    if in_counts(threats[0]) != in_counts(threats[1]):
        summary = f"Other threats: {in_counts(threats[0])} against {in_counts(threats[1])}."
        return OTHER_THREATS, len(first.differing) + len(second.differing), summary

    moves = [
        (_nearest(label, other.labels), label.name)
        for copy, other in ((first, second), (second, first))
        for label in copy.labels
    ]
    move, name = max((move for move in moves if move[1] not in context), default=(0.0, ""))
    if move > LABEL_TOLERANCE:
        return THREAT_MOVED, move, f"A {name} box differs by {move:.0%} of the image's side."
    if in_counts(first.labels) != in_counts(second.labels):
        return (
            OTHER_CONTEXT,
            0,
            f"Only the context differs: {in_counts(first.labels)} against {in_counts(second.labels)}.",
        )
    move, name = max(moves, default=(0.0, ""))
    return CONTEXT_MOVED, move, f"The threats agree. A {name} box differs by {move:.0%} of the image's side."
