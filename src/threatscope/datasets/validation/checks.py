"""What must hold of a dataset as it was read, and of each one derived from it."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import polars as pl

from threatscope.config.datasets import Expectation, SetAside, Validate
from threatscope.core.errors import ThreatscopeError, format_list
from threatscope.datasets.dataset import CORNERS, SPLITS, Dataset, Finding, Severity, findings_table
from threatscope.datasets.splitting.duplicates.roboflow import ROBOFLOW
from threatscope.datasets.summary import MOST_ERRORS_SHOWN
from threatscope.datasets.validation import expectations
from threatscope.datasets.validation.expectations import Rule

Verdicts = list[dict[str, Any]]
Judge = Callable[[Sequence[Rule], Mapping[str, pl.DataFrame], str], tuple[list[Finding], Verdicts]]

LABEL_TOLERANCE = 0.02  # Of an image's side: two people never draw quite the same box.
# Findings that readers and ingest make about one file.
FILE_RULES = {
    "ambiguous-image", "bad-label", "clipped-box", "corrupt-image", "empty-box", "missing-image", "no-group",
    "over-window", "repeated-box", "turned-labels", "unread-file", "wrong-size", "crowd", "no-box",
    "several-annotations", "unlabelled-split",
}  # fmt: skip


def _between(name: str, severity: Severity, table: str, column: str, message: str, **limits: float) -> Rule:
    return Rule(name, severity, table, "expect_column_values_to_be_between", {"column": column, **limits}, message)


def _present(name: str, table: str, column: str, message: str) -> Rule:
    return Rule(name, "error", table, "expect_column_values_to_not_be_null", {"column": column}, message)


_BOX = "the {class} box ({x1:g}, {y1:g}, {x2:g}, {y2:g}) "
GEOMETRY = [
    # Range checks pass on NaN.
    _present("bad-box", "boxes", "area_share", _BOX + "has a corner that is no number. Correct it."),
    _between("bad-box", "error", "boxes", "shorter_side", _BOX + "has its corners swapped. Correct it.", min_value=0),
    _between(
        "box-outside",
        "error",
        "boxes",
        "overhang",
        _BOX + "is mostly outside its {width}x{height} image. Correct it.",
        max_value=0,
    ),
    _present(
        "unknown-class",
        "boxes",
        "class_id",
        "class {class!r} is not in ingest.classes in params.yaml. Add it at the end there, or correct the label.",
    ),
]
RAW = [
    *GEOMETRY,
    Rule(
        "no-labels",
        "error",
        "images",
        "expect_table_row_count_to_be_between",
        {"min_value": 1},
        "no image is left to use. Add labelled images.",
    ),
    _between(
        "whole-image-box",
        "warning",
        "threats",
        "area_share",
        _BOX + "fills its image, so it may stand in for an image label.",
        max_value=0.98,
    ),
    _between(
        "empty-class",
        "warning",
        "classes",
        "boxes",
        "class {class!r} has no boxes, so it is neither learnt nor scored.",
        min_value=1,
    ),
    _between(
        "similar-classes",
        "warning",
        "classes",
        "namesakes",
        "class {class!r} differs from another only in its punctuation. If they are one, merge them with rename.",
        max_value=1,
    ),
    _between(
        "maybe-context",
        "warning",
        "classes",
        "ubiquity",
        "class {class!r} is in every image. If it is no threat, mark it as context.",
        max_value=0.999,
    ),
    _between(
        "copies-disagree",
        "warning",
        "copies",
        "difference",
        "it is a copy of {other}, but their labels differ.",
        max_value=LABEL_TOLERANCE,
    ),
]
DERIVED = [
    *GEOMETRY,
    _between("empty-split", "error", "splits", "images", "the {split} split is empty. {remedy}", min_value=1),
    _between(
        "class-missing", "warning", "classes_by_split", "boxes", "the {split} split has no {class!r}.", min_value=1
    ),
    _between("leak", "error", "ties", "splits", "it shares its {tie} with an image of another split.", max_value=1),
]
RATIO = _between(
    "class-ratio",
    "error",
    "ratio",
    "drift",
    "{found:.2%} of the training images show a threat, but {wanted:.2%} should.",
    max_value=1e-9,
)


def validate(dataset: Dataset, settings: Validate, judge: Judge = expectations.run) -> tuple[Dataset, Verdicts]:
    """Adds the suite's findings, and sets aside the images that the user named by file or by rule."""
    rules = RAW + [Rule.of_user(given) for given in settings.expectations]
    if unknown := set(settings.set_aside.rules) - (known := FILE_RULES | {rule.name for rule in rules}):
        raise ThreatscopeError(
            f"validate.set_aside.rules names {format_list(unknown)}. The rules are {format_list(sorted(known), 30)}."
        )
    dataset = _set_aside(dataset, settings.set_aside)
    live = dataset.in_use().where(pl.col("sha256").is_not_null())
    findings, verdicts = judge(rules, _tables(live) | {"copies": _copies(live)}, dataset.info.shown_as)
    return _set_aside(dataset.with_findings(findings), settings.set_aside), verdicts


def validate_quickly(dataset: Dataset, settings: Validate) -> Dataset:
    return validate(dataset, settings, expectations.run if settings.expectations else expectations.run_directly)[0]


def validate_derived(
    dataset: Dataset, of_user: Sequence[Expectation] = (), threat_share: float | None = None
) -> tuple[Dataset, Verdicts]:
    """`threat_share` is the share of training images with a threat that the step promised."""
    live = dataset.where(pl.col("uses") > 0)
    rules, tables = DERIVED + [Rule.of_user(given) for given in of_user], _tables(live) | _split_tables(live)
    if threat_share is not None:
        found = share_with_threats(dataset)
        tables["ratio"] = pl.DataFrame(
            {"found": [found], "wanted": [threat_share], "drift": [abs(found - threat_share)]}
        )
        rules.append(RATIO)
    findings, verdicts = expectations.run(rules, tables, dataset.info.shown_as)
    known = set(dataset.list_findings())
    return dataset.with_findings(finding for finding in findings if finding not in known), verdicts


def share_with_threats(dataset: Dataset) -> float:
    uses = pl.col("uses")
    return dataset.in_split("train").images.select(uses.filter(dataset.has_threat()).sum() / uses.sum()).item()


def stop_on_errors(dataset: Dataset, how_to_set_aside: Callable[[list[str]], str]) -> None:
    if not (errors := dataset.list_findings("error")):
        return
    lines = [str(error) for error in errors[:MOST_ERRORS_SHOWN]]
    if len(errors) > MOST_ERRORS_SHOWN:
        lines.append(f"... and {len(errors) - MOST_ERRORS_SHOWN} more errors.")
    if rules := sorted({error.rule for error in errors if error.image or error.rule in FILE_RULES}):
        lines.append(f"To go on without these images, {how_to_set_aside(rules)}")
    raise ThreatscopeError("\n".join(lines))


def _set_aside(dataset: Dataset, wanted: SetAside) -> Dataset:
    """An error on an image that is out of use stays on record, as a warning."""

    def is_named(path: str) -> bool:
        path = path.removeprefix(dataset.info.shown_as + "/")
        forms = (path, path.rpartition("/")[2], f"{dataset.info.shown_as}/{path}")
        return any(form == name or fnmatchcase(form, name) for name in wanted.files for form in forms)

    findings = dataset.list_findings()
    reasons = {name: "by-name" for name in dataset.images["name"] if is_named(name)} if wanted.files else {}
    for finding in findings:
        if finding.image and (finding.rule in wanted.rules or (finding.severity == "error" and is_named(finding.file))):
            reasons.setdefault(finding.image, finding.rule)
    dataset = dataset.with_set_aside(reasons)
    aside = set(dataset.images.drop_nulls("set_aside")["name"])

    def eased(finding: Finding) -> Finding:
        named = finding.image is None and (finding.rule in wanted.rules or is_named(finding.file))
        if finding.severity == "error" and (finding.image in aside or (named and finding.rule in FILE_RULES)):
            return finding._replace(severity="warning", message=f"(set aside) {finding.message}")
        return finding

    return Dataset(dataset.info, dataset.images, dataset.boxes, findings_table(map(eased, findings)))


def _tables(dataset: Dataset) -> dict[str, pl.DataFrame]:
    """Users' expectations can name boxes, images and classes."""
    x1, y1, x2, y2 = map(pl.col, CORNERS)
    sizes = dataset.images.select("width", "height", "split", image="name")
    boxes = (
        dataset.boxes.drop("mask")
        .join(sizes, "image", maintain_order="left")
        .with_columns(
            box_width=x2 - x1,
            box_height=y2 - y1,
            shorter_side=pl.min_horizontal(x2 - x1, y2 - y1),
            area_share=(x2 - x1) * (y2 - y1) / pl.col("width") / pl.col("height"),
            overhang=pl.max_horizontal(-x1, -y1, x2 - pl.col("width"), y2 - pl.col("height")),
        )
    )
    per_image = dataset.threat_boxes.group_by(name="image").len("threats")
    images = dataset.images.join(per_image, "name", how="left", maintain_order="left").with_columns(
        pl.col("threats").fill_null(0), image="name", file=pl.lit(dataset.info.shown_as + "/") + pl.col("name")
    )
    threats = boxes.filter(~pl.col("class").is_in(dataset.info.context))
    classes = pl.DataFrame({"class": dataset.info.classes}, {"class": pl.String})
    shown_in = _with_counts(classes, threats.unique(["class", "image"]), "images")["images"]
    # A dataset of one threat, or of a few images, may well have it in all of them.
    telling = len(dataset.info.threats) > 1 and len(images) >= 20
    classes = _with_counts(classes, boxes, "boxes").with_columns(
        namesakes=pl.len().over(pl.col("class").str.to_lowercase().str.replace_all(r"[\W_]", "")),
        ubiquity=shown_in / len(images) if telling else 0.0,
    )
    return {"boxes": boxes, "threats": threats, "images": images, "classes": classes}


def _with_counts(keys: pl.DataFrame, rows: pl.DataFrame, name: str) -> pl.DataFrame:
    counts = rows.group_by(keys.columns).len(name)
    return keys.join(counts, keys.columns, how="left", maintain_order="left").fill_null(0)


def _split_tables(dataset: Dataset) -> dict[str, pl.DataFrame]:
    images, shown = dataset.images, dataset.info.shown_as
    splits = pl.DataFrame({"split": SPLITS})
    remedy = (
        "At least 3 unrelated images or groups are needed. "
        "Images that a model chose or labelled go to training only. "
        "If the supplied splits share groups, set split.supplied: false. "
        f"To draw the splits afresh, delete {shown}.splits.csv."
    )
    boxes = dataset.boxes.join(images.select("split", image="name"), "image")
    pairs = boxes.select("class").unique().sort("class").join(splits, how="cross")
    ties = [
        images.drop_nulls(tie)
        .group_by(tie)
        .agg(splits=pl.col("split").n_unique(), file=pl.col("name").min())
        .select("splits", "file", tie=pl.lit(word))
        for tie, word in (("copies", "picture"), ("sequence", "video"), ("group", "group"), ("unit", "unit"))
    ]
    return {
        "splits": _with_counts(splits, images, "images").with_columns(remedy=pl.lit(remedy)),
        "classes_by_split": _with_counts(pairs, boxes, "boxes"),
        "ties": pl.concat(ties),
    }


def _copies(dataset: Dataset) -> pl.DataFrame:
    """Each copy against the first of its set: the furthest that a corner moves, or 1 if their classes differ."""
    # An augmented copy's boxes have moved with its pixels.
    picture = pl.when(pl.col("name").str.contains(ROBOFLOW)).then("sha256").otherwise(pl.coalesce("framing", "copies"))
    images = dataset.images.with_columns(other=pl.col("name").first().over(picture)).filter(pl.len().over("other") > 1)
    shares = [pl.col(corner) / pl.col(side) for corner, side in zip(CORNERS, ["width", "height"] * 2, strict=True)]
    boxes = (
        dataset.boxes.join(images, left_on="image", right_on="name")
        .select("image", "class", *shares)
        .sort("class", *CORNERS)
    )
    labels = boxes.rows_by_key("image")

    def difference(name: str, other: str) -> float:
        ours, theirs = labels.get(name, []), labels.get(other, [])
        if [box[0] for box in ours] != [box[0] for box in theirs]:
            return 1.0
        return max(
            (abs(a - b) for one, two in zip(ours, theirs, strict=True) for a, b in zip(one[1:], two[1:], strict=True)),
            default=0.0,
        )

    rows = [
        (f"{dataset.info.shown_as}/{name}", name, other, difference(name, other))
        for name, other in images.select("name", "other").rows()
    ]
    return pl.DataFrame(
        rows, {"file": pl.String, "image": pl.String, "other": pl.String, "difference": pl.Float64}, orient="row"
    )
