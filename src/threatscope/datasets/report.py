"""One HTML page on a dataset: classes, sizes, slices, findings, and the filter's effect."""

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
from threatscope.datasets.splitting.disagreements import disagreements, in_counts
from threatscope.datasets.summary import describe_dataset, findings_by_rule, summarise
from threatscope.datasets.validation.advice import advice_for
from threatscope.io.drawing import LABELLED, PREDICTED, data_uri, draw_boxes

MOST_LISTED, MOST_PICTURED, MOST_PAIRS, MOST_ROWS = 50, 4, 6, 60
SHARE_EDGES = [0.001, 0.005, 0.02, 0.1, 0.5]

PixelsOf = Callable[[dict[str, Any]], Pixels]
Picture = dict[str, str]


def dataset_report(title: str, dataset: Dataset, pixels_of: PixelsOf, wiener_size: int | None = None) -> str:
    """`pixels_of` decodes the image in a row of `dataset.images`."""
    dataset = dataset.with_findings(_missing_clean_images(dataset))
    live = dataset.in_use().where(pl.col("sha256").is_not_null())
    columns, tables = _tables(live)
    examples = live.images.filter(live.has_threat()).sort("sha256").head(MOST_PICTURED)
    filtered = []
    if wiener_size:
        for row in examples.head(2).rows(named=True):
            filtered += _filtered(row, pixels_of(row), wiener_size)
    return render(
        __file__,
        title=title,
        about=dataset.info,
        in_words=describe_dataset(dataset),
        banner=_banner(dataset),
        rules=[
            _section(dataset, severity, rule, findings, pixels_of)
            for (severity, rule), findings in findings_by_rule(dataset.list_findings()).items()
        ],
        columns=columns,
        tables=tables,
        difficulty_rule=DIFFICULTY_RULE,
        examples=[_picture(dataset, name, "with its labels", pixels_of) for name in examples["name"]],
        wiener=wiener_size,
        filtered=filtered,
    )


def _missing_clean_images(dataset: Dataset) -> list[Finding]:
    """A warning if the dataset has no clean image; or else one for each split that is scored and has none."""
    live = dataset.in_use()
    if live.images.is_empty():
        return []
    if not summarise(dataset)["clean"]:
        messages = ["no image is clean, so the false-alarm rate (Pfa) can neither be budgeted nor measured."]
    else:
        with_clean = set(live.images.filter(~live.has_threat())["split"])
        messages = [
            f"no image of the {split} split is clean, so the false-alarm rate (Pfa) cannot be {verb}."
            for split, verb in (("val", "budgeted"), ("test", "measured"))
            if split in live.images["split"] and split not in with_clean
        ]
    return [Finding("no-clean-images", "warning", dataset.info.shown_as, message) for message in messages]


def _banner(dataset: Dataset) -> dict[str, str]:
    """The page's verdict. It is green only if there is no error and no warning."""
    errors, warnings = len(dataset.list_findings("error")), len(dataset.list_findings("warning"))
    counted = f"{warnings:,} warning{'s' if warnings != 1 else ''}"
    unlabelled = dataset.findings.filter(rule="unlabelled")["image"].n_unique()
    total = len(dataset.images.filter(pl.col("set_aside").ne_missing("superseded")))
    if errors:
        return {"style": "fail", "headline": f"{errors:,} error{'s' if errors > 1 else ''} to mend, and {counted}"}
    if unlabelled > total / 2:
        return {"style": "fail", "headline": f"Most images are unlabelled ({unlabelled:,} of {total:,}): {counted}"}
    if warnings:
        return {"style": "caution", "headline": f"No errors, but {counted} to look at"}
    return {"style": "pass", "headline": "Fit to train on: no errors and no warnings"}


def _section(
    dataset: Dataset, severity: str, rule: str, findings: list[Finding], pixels_of: PixelsOf
) -> dict[str, Any]:
    """One rule's part of the page."""
    pictures, pairs = [], []
    if rule == "copies-disagree":
        ordered = disagreements(dataset, findings)
        lines = [f"{pair.finding} {pair.summary}" for pair in ordered[:MOST_LISTED]]
        for pair in ordered[:MOST_PAIRS]:
            both = [
                _picture(dataset, copy.image, in_counts(copy.labels), pixels_of, [box.xyxy for box in copy.differing])
                for copy in pair.copies
            ]
            pairs.append({"summary": pair.summary, "pictures": both})
    else:
        lines = [str(finding) for finding in findings[:MOST_LISTED]]
        readable = dataset.images.drop_nulls("sha256")["name"]
        for finding in findings[:MOST_PICTURED]:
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
    """An image with its boxes in green, but for the `disputed` ones, which are red."""
    boxes = dataset.boxes.filter(image=name).select(CORNERS).rows()
    outlines = [(box, LABELLED) for box in boxes if box not in disputed] + [(box, PREDICTED) for box in disputed]
    pixels = pixels_of(dataset.images.filter(name=name).row(0, named=True))
    return {"uri": data_uri(draw_boxes(pixels, 300, outlines)), "caption": caption, "name": name}


def _tables(live: Dataset) -> tuple[list[str], dict[str, list[tuple[str, list[int]]]]]:
    """The splits that have images, and each table's counts in them."""
    images = live.images.with_columns(split=pl.coalesce("split", "supplied_split", pl.lit("no split")))
    boxes = live.boxes.join(images.select("split", "width", "height", image="name"), "image")
    columns = [split for split in (*SPLITS, "no split") if split in images["split"]]
    share = (pl.col("x2") - pl.col("x1")) * (pl.col("y2") - pl.col("y1")) / pl.col("width") / pl.col("height")
    bands = [f"{100 * low:g}% to {100 * high:g}%" for low, high in pairwise([0, *SHARE_EDGES, 1])]
    threats = boxes.filter(~pl.col("class").is_in(live.info.context))
    band = np.array(bands)[np.searchsorted(SHARE_EDGES, threats.select(share).to_series().to_numpy(), "right")]
    content = pl.when(live.has_threat()).then(pl.lit("with a threat")).otherwise(pl.lit("clean"))
    tables = {
        "Boxes by class": _counts(boxes, pl.col("class"), columns, live.info.classes),
        "Images": _counts(images, content, columns),
        "Threats by share of the image": _counts(threats, pl.lit(pl.Series(band, dtype=pl.String)), columns, bands),
        "Images by size": _counts(
            images, pl.format("{} \N{MULTIPLICATION SIGN} {}", "width", "height"), columns, most=8
        ),
        **{f"Images by {name}": _counts(images, pl.col(SLICE + name), columns) for name in live.slices},
        **({"Images by group": _counts(images, pl.col("group"), columns, most=20)} if images["group"].count() else {}),
    }
    return columns, tables


def _counts(
    rows: pl.DataFrame, key: pl.Expr, columns: list[str], order: list[str] | None = None, most: int = MOST_ROWS
) -> list[tuple[str, list[int]]]:
    """For each value of `key`, its count in each split. Those past the `most` common are summed."""
    keyed = rows.select("split", key=key.fill_null("not given"))
    counts = {(value, split): count for value, split, count in keyed.group_by("key", "split").len().rows()}
    common = keyed.group_by("key").len().sort("len", "key", descending=[True, False])["key"]
    table = [
        (value, [counts.get((value, split), 0) for split in columns])
        for value in dict.fromkeys([*(order or []), *common])
    ]
    rest = (
        [(f"{len(table) - most:,} others", np.sum([row for _, row in table[most:]], 0).tolist())]
        if table[most:]
        else []
    )
    return table[:most] + rest


def _filtered(row: dict[str, Any], pixels: Pixels, size: int) -> list[Picture]:
    """The middle of the image, unscaled: shrinking would smooth the noise away by itself."""
    top, left = (max(0, side // 2 - 120) for side in pixels.shape[:2])
    parts = {"before": pixels, "after": wiener(pixels, size)}
    return [
        {
            "uri": data_uri(draw_boxes(part[top : top + 240, left : left + 240], 240)),
            "caption": caption,
            "name": row["name"],
        }
        for caption, part in parts.items()
    ]
