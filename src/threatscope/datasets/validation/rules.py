"""The built-in validation rules. Each is declared once, as a Polars expression that marks the rows that break it.

The tables that the rules look at are made in `tables.py`. The pipeline runs the rules as a Great Expectations suite
(`expectations.py`), and `check` filters the tables by the same expressions.
"""

from dataclasses import dataclass
from typing import Any

import polars as pl

from threatscope.datasets.dataset import Finding, Severity
from threatscope.datasets.splitting.duplicates.label_conflicts import CONFLICT_MESSAGE, LABEL_TOLERANCE

# The rules that the label readers and `ingest` apply to single files, before there are any tables.
FILE_RULES = {
    "ambiguous-image", "bad-label", "clipped-box", "corrupt-image", "empty-box", "missing-image", "no-group",
    "over-window", "repeated-box", "turned-labels", "unread-file", "wrong-size", "crowd", "no-box",
    "several-annotations", "unlabelled-split",
}  # fmt: skip


@dataclass(frozen=True)
class Rule:
    """A condition that every row of one table must meet."""

    name: str
    severity: Severity
    table: str
    fails: pl.Expr  # True for a row that breaks the rule. Null counts as passing.
    message: str  # It is formatted with the columns of the row that fails.

    def findings(self, failed_rows: pl.DataFrame, shown_as: str) -> list[Finding]:
        """Return a finding for each of the rows that break the rule."""
        return [
            finding_for_row(self.name, self.severity, self.message.format_map(row), row, shown_as)
            for row in failed_rows.iter_rows(named=True)
        ]


def finding_for_row(rule: str, severity: Severity, message: str, row: dict[str, Any], shown_as: str) -> Finding:
    """Return a finding at the row's `file`, `image` and `line`. A row with no file is about the dataset, `shown_as`."""
    return Finding(rule, severity, row.get("file", shown_as), message, row.get("image"), row.get("line"))


def _number(column: str) -> pl.Expr:
    """Return a float column with NaN as null. Polars would otherwise take NaN as greater than any number."""
    return pl.col(column).fill_nan(None)


_BOX = "the {class} box ({x1:g}, {y1:g}, {x2:g}, {y2:g}) "
BOX_RULES = [
    Rule(
        "bad-box",
        "error",
        table="boxes",
        fails=_number("area_share").is_null(),
        message=_BOX + "has a corner that is no number. Correct it.",
    ),
    Rule(
        "bad-box",
        "error",
        table="boxes",
        fails=_number("shorter_side") < 0,
        message=_BOX + "has its corners swapped. Correct it.",
    ),
    Rule(
        "box-outside",
        "error",
        table="boxes",
        fails=_number("overhang") > 0,  # `ingest` has clipped the boxes that are mostly inside.
        message=_BOX + "is mostly outside its {width}x{height} image. Correct it.",
    ),
    Rule(
        "unknown-class",
        "error",
        table="boxes",
        fails=pl.col("class_id").is_null(),
        message="class {class!r} is not in ingest.classes in params.yaml. "
        "Add it at the end there, or correct the label.",
    ),
]

# For a dataset as it was read.
RAW_RULES = [
    *BOX_RULES,
    Rule(
        "no-labels",
        "error",
        table="totals",
        fails=pl.col("images") == 0,
        message="no image is left to use. Add labelled images.",
    ),
    Rule(
        "whole-image-box",
        "warning",
        table="threats",
        fails=_number("area_share") > 0.98,
        message=_BOX + "fills its image, so it may stand in for an image label.",
    ),
    Rule(
        "empty-class",
        "warning",
        table="classes",
        fails=pl.col("boxes") == 0,
        message="class {class!r} has no boxes, so it is neither learnt nor scored.",
    ),
    Rule(
        "similar-classes",
        "warning",
        table="classes",
        fails=pl.col("namesakes") > 1,
        message="class {class!r} differs from another only in its punctuation. "
        "If they are one, merge them with rename.",
    ),
    Rule(
        "maybe-context",
        "warning",
        table="classes",
        fails=_number("ubiquity") > 0.999,
        message="class {class!r} is in every image. If it is no threat, mark it as context.",
    ),
    Rule(
        "copies-disagree",
        "warning",
        table="copies",
        fails=_number("difference") > LABEL_TOLERANCE,
        message=CONFLICT_MESSAGE,
    ),
]

# For a dataset that was split, balanced or bootstrapped.
DERIVED_RULES = [
    *BOX_RULES,
    Rule(
        "empty-split",
        "error",
        table="splits",
        fails=pl.col("images") == 0,
        message="the {split} split is empty. {remedy}",
    ),
    Rule(
        "class-missing",
        "warning",
        table="classes_by_split",
        fails=pl.col("boxes") == 0,
        message="the {split} split has no {class!r}.",
    ),
    Rule(
        "leak",
        "error",
        table="ties",
        fails=pl.col("splits") > 1,
        message="it shares its {tie} with an image of another split.",
    ),
]

# For a resampling step, which promises a share of training images with a threat.
CLASS_RATIO_RULE = Rule(
    "class-ratio",
    "error",
    table="ratio",
    fails=(_number("actual") - pl.col("promised")).abs() > 1e-9,
    message="{actual:.2%} of the training images show a threat, but {promised:.2%} should.",
)
