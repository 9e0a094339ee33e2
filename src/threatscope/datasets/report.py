"""Renders the dataset report: one HTML page with counts, findings, example images and the filter's effect."""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from threatscope.core.arrays import Pixels
from threatscope.core.pages import render
from threatscope.core.wiener import wiener
from threatscope.datasets.dataset import CORNERS, SLICE, SPLITS, Dataset, Finding
from threatscope.datasets.slices import DIFFICULTY_RULE
from threatscope.datasets.splitting.duplicates.label_conflicts import count_labels, label_conflicts
from threatscope.datasets.summary import describe_dataset, findings_by_rule, summarise
from threatscope.datasets.validation.advice import advice_for
from threatscope.io.drawing import LABELLED, PREDICTED, data_uri, draw_boxes

MAX_FINDINGS_LISTED = 50  # For each rule.
MAX_PICTURES = 4  # For each rule, and among the examples.
MAX_DUPLICATE_PAIRS = 6
MAX_FILTER_EXAMPLES = 2
MAX_TABLE_ROWS = 60
MAX_SIZE_ROWS = 8
MAX_GROUP_ROWS = 20
PICTURE_PIXELS = 300
FILTER_CROP_PIXELS = 240
AREA_SHARE_EDGES = [0.001, 0.005, 0.02, 0.1, 0.5]  # The bins for a box's area, as a share of its image.

PixelsOf = Callable[[dict[str, Any]], Pixels]
Picture = dict[str, str]
CountTable = list[tuple[str, list[int]]]  # Each row is a heading and a count for each split.


def dataset_report(title: str, dataset: Dataset, pixels_of: PixelsOf, wiener_size: int | None = None) -> str:
    """Return the report as a self-contained HTML page.

    `pixels_of` decodes the image of a row of `dataset.images`. With `wiener_size`, the page also shows images
    before and after that filter.
    """
    dataset = dataset.with_findings(_missing_clean_images(dataset))
    usable = dataset.in_use().where(pl.col("sha256").is_not_null())
    splits, tables = _count_tables(usable)
    examples = usable.images.filter(usable.has_threat()).sort("sha256").head(MAX_PICTURES)
    filtered = []
    if wiener_size:
        for row in examples.head(MAX_FILTER_EXAMPLES).rows(named=True):
            filtered += _before_and_after_filter(row["name"], pixels_of(row), wiener_size)
    sections = [
        _rule_section(dataset, severity, rule, findings, pixels_of)
        for (severity, rule), findings in findings_by_rule(dataset.list_findings()).items()
    ]
    return render(
        __file__,
        title=title,
        info=dataset.info,
        description=describe_dataset(dataset),
        banner=_banner(dataset),
        rules=sections,
        columns=splits,
        tables=tables,
        difficulty_rule=DIFFICULTY_RULE,
        examples=[_picture(dataset, name, "with its labels", pixels_of) for name in examples["name"]],
        wiener=wiener_size,
        filtered=filtered,
    )


def _missing_clean_images(dataset: Dataset) -> list[Finding]:
    """Return a warning if the dataset has no clean image, or else one for each scored split that has none."""
    in_use = dataset.in_use()
    if in_use.images.is_empty():
        return []
    if not summarise(dataset)["clean"]:
        messages = ["no image is clean, so the false-alarm rate (Pfa) can neither be budgeted nor measured."]
    else:
        splits_with_clean = set(in_use.images.filter(~in_use.has_threat())["split"])
        messages = [
            f"no image of the {split} split is clean, so the false-alarm rate (Pfa) cannot be {verb}."
            for split, verb in (("val", "budgeted"), ("test", "measured"))
            if split in in_use.images["split"] and split not in splits_with_clean
        ]
    return [Finding("no-clean-images", "warning", dataset.info.shown_as, message) for message in messages]


def _banner(dataset: Dataset) -> dict[str, str]:
    """Return the style and headline of the page's verdict. It is green only with no error and no warning."""
    errors = len(dataset.list_findings("error"))
    warnings = len(dataset.list_findings("warning"))
    warning_count = _plural(warnings, "warning")
    unlabelled = dataset.findings.filter(rule="unlabelled")["image"].n_unique()
    total = len(dataset.images.filter(pl.col("set_aside").ne_missing("superseded")))
    if errors:
        return {"style": "fail", "headline": f"{_plural(errors, 'error')} to mend, and {warning_count}"}
    if unlabelled > total / 2:
        headline = f"Most images are unlabelled ({unlabelled:,} of {total:,}): {warning_count}"
        return {"style": "fail", "headline": headline}
    if warnings:
        return {"style": "caution", "headline": f"No errors, but {warning_count} to look at"}
    return {"style": "pass", "headline": "Fit to train on: no errors and no warnings"}


def _plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _rule_section(
    dataset: Dataset, severity: str, rule: str, findings: list[Finding], pixels_of: PixelsOf
) -> dict[str, Any]:
    """Return what the template needs to show one rule's findings."""
    pictures = []
    pairs = []
    if rule == "copies-disagree":
        conflicts = label_conflicts(dataset, findings)
        lines = [f"{conflict.finding} {conflict.summary}" for conflict in conflicts[:MAX_FINDINGS_LISTED]]
        for conflict in conflicts[:MAX_DUPLICATE_PAIRS]:
            side_by_side = []
            for duplicate in conflict.duplicates:
                disputed = [label.xyxy for label in duplicate.differing]
                caption = count_labels(duplicate.labels)
                side_by_side.append(_picture(dataset, duplicate.image, caption, pixels_of, disputed))
            pairs.append({"summary": conflict.summary, "pictures": side_by_side})
    else:
        lines = [str(finding) for finding in findings[:MAX_FINDINGS_LISTED]]
        readable = dataset.images.drop_nulls("sha256")["name"]
        for finding in findings[:MAX_PICTURES]:
            if finding.image and finding.image in readable:
                pictures.append(_picture(dataset, finding.image, finding.message, pixels_of))
    return {
        "rule": rule,
        "severity": severity,
        "advice": advice_for(rule),
        "total": len(findings),
        "listed": lines,
        "pictures": pictures,
        "pairs": pairs,
    }


def _picture(
    dataset: Dataset, name: str, caption: str, pixels_of: PixelsOf, disputed: Collection[tuple[float, ...]] = ()
) -> Picture:
    """Draw an image with its boxes in green. The `disputed` boxes are red."""
    boxes = dataset.boxes.filter(image=name).select(CORNERS).rows()
    outlines = [(box, LABELLED) for box in boxes if box not in disputed] + [(box, PREDICTED) for box in disputed]
    pixels = pixels_of(dataset.images.filter(name=name).row(0, named=True))
    return {"uri": data_uri(draw_boxes(pixels, PICTURE_PIXELS, outlines)), "caption": caption, "name": name}


def _count_tables(dataset: Dataset) -> tuple[list[str], dict[str, CountTable]]:
    """Return the splits that have images, and the tables of counts by their titles."""
    images = dataset.images.with_columns(split=pl.coalesce("split", "supplied_split", pl.lit("no split")))
    boxes = dataset.boxes.join(images.select("split", "width", "height", image="name"), "image")
    splits = [split for split in (*SPLITS, "no split") if split in images["split"]]
    content = pl.when(dataset.has_threat()).then(pl.lit("with a threat")).otherwise(pl.lit("clean"))
    size = pl.format("{} \N{MULTIPLICATION SIGN} {}", "width", "height")
    threats = boxes.filter(~pl.col("class").is_in(dataset.info.context))
    tables = {
        "Boxes by class": _count_by_split(boxes, pl.col("class"), splits, dataset.info.classes),
        "Images": _count_by_split(images, content, splits),
        "Threats by share of the image": _count_by_area(threats, splits),
        "Images by size": _count_by_split(images, size, splits, max_rows=MAX_SIZE_ROWS),
    }
    for name in dataset.slices:
        tables[f"Images by {name}"] = _count_by_split(images, pl.col(SLICE + name), splits)
    if images["group"].count():
        tables["Images by group"] = _count_by_split(images, pl.col("group"), splits, max_rows=MAX_GROUP_ROWS)
    return splits, tables


def _count_by_area(boxes: pl.DataFrame, splits: list[str]) -> CountTable:
    x1, y1, x2, y2 = map(pl.col, CORNERS)
    area_shares = boxes.select((x2 - x1) * (y2 - y1) / pl.col("width") / pl.col("height")).to_series().to_numpy()
    bins = [f"{100 * low:g}% to {100 * high:g}%" for low, high in pairwise([0, *AREA_SHARE_EDGES, 1])]
    bin_of_box = np.array(bins)[np.searchsorted(AREA_SHARE_EDGES, area_shares, "right")]
    return _count_by_split(boxes, pl.lit(pl.Series(bin_of_box, dtype=pl.String)), splits, bins)


def _count_by_split(
    rows: pl.DataFrame, key: pl.Expr, splits: list[str], order: list[str] | None = None, max_rows: int = MAX_TABLE_ROWS
) -> CountTable:
    """Count the rows in each split for each value of `key`.

    The values in `order` come first, and then the others, commonest first. Those past `max_rows` share one row.
    """
    keyed = rows.select("split", key=key.fill_null("not given"))
    counts = {(value, split): count for value, split, count in keyed.group_by("key", "split").len().rows()}
    commonest_first = keyed.group_by("key").len().sort("len", "key", descending=[True, False])["key"]
    table = []
    for value in dict.fromkeys([*(order or []), *commonest_first]):
        table.append((value, [counts.get((value, split), 0) for split in splits]))
    if overflow := table[max_rows:]:
        totals = np.sum([row for _, row in overflow], 0).tolist()
        return [*table[:max_rows], (f"{len(overflow):,} others", totals)]
    return table


def _before_and_after_filter(name: str, pixels: Pixels, wiener_size: int) -> list[Picture]:
    """Show the middle of the image at full scale, because shrinking it would smooth the noise away by itself."""
    top, left = (max(0, side // 2 - FILTER_CROP_PIXELS // 2) for side in pixels.shape[:2])
    pictures = []
    for caption, version in (("before", pixels), ("after", wiener(pixels, wiener_size))):
        crop = version[top : top + FILTER_CROP_PIXELS, left : left + FILTER_CROP_PIXELS]
        pictures.append({"uri": data_uri(draw_boxes(crop, FILTER_CROP_PIXELS)), "caption": caption, "name": name})
    return pictures
