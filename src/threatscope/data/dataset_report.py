"""One HTML page on a dataset: classes, sizes, slices, findings, and the filter's effect."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from threatscope.data.dataset import CORNERS, SLICE, SPLITS, Dataset
from threatscope.data.pictures import LABELLED, data_uri, drawn
from threatscope.data.slices import DIFFICULTY_RULE
from threatscope.data.summary import findings_by_rule, in_words, summarise
from threatscope.data.wiener import wiener
from threatscope.io.images import Pixels
from threatscope.pages import render

MOST_LISTED, MOST_PICTURED, MOST_ROWS = 50, 4, 60
SHARE_EDGES = [0.001, 0.005, 0.02, 0.1, 0.5]


def dataset_report(
    title: str, dataset: Dataset, pixels_of: Callable[[dict[str, Any]], Pixels], wiener_size: int | None = None
) -> str:
    """`pixels_of` decodes the image in a row of `dataset.images`."""
    readable = dataset.images.drop_nulls("sha256")

    def picture(name: str, caption: str) -> list[dict[str, str]]:
        outlines = [(box, LABELLED) for box in dataset.boxes.filter(image=name).select(CORNERS).rows()]
        rows = readable.filter(name=name).rows(named=True)
        return [
            {"uri": data_uri(drawn(pixels_of(row), 300, outlines)), "caption": caption, "name": name} for row in rows
        ]

    rules = [
        {
            "rule": rule,
            "severity": severity,
            "total": len(findings),
            "listed": findings[:MOST_LISTED],
            "pictures": [
                one for found in findings[:MOST_PICTURED] if found.image for one in picture(found.image, found.message)
            ],
        }
        for (severity, rule), findings in findings_by_rule(dataset.found()).items()
    ]
    live = dataset.in_use()
    images = live.images.drop_nulls("sha256").with_columns(
        split=pl.coalesce("split", "supplied_split", pl.lit("no split"))
    )
    boxes = live.boxes.join(images.select("split", "width", "height", image="name"), "image")
    columns = [split for split in (*SPLITS, "no split") if split in images["split"]]
    share = (pl.col("x2") - pl.col("x1")) * (pl.col("y2") - pl.col("y1")) / pl.col("width") / pl.col("height")
    bands = [f"{100 * low:g}% to {100 * high:g}%" for low, high in pairwise([0, *SHARE_EDGES, 1])]
    threats = boxes.filter(~pl.col("class").is_in(dataset.about.context))
    band = np.array(bands)[np.searchsorted(SHARE_EDGES, threats.select(share).to_series().to_numpy(), "right")]
    content = pl.when(live.has_threat()).then(pl.lit("with a threat")).otherwise(pl.lit("clean"))
    tables = {
        "Boxes by class": _counts(boxes, pl.col("class"), columns, dataset.about.classes),
        "Images": _counts(images, content, columns),
        "Threats by share of the image": _counts(threats, pl.lit(pl.Series(band, dtype=pl.String)), columns, bands),
        "Images by size": _counts(
            images, pl.format("{} \N{MULTIPLICATION SIGN} {}", "width", "height"), columns, most=8
        ),
        **{f"Images by {name}": _counts(images, pl.col(SLICE + name), columns) for name in dataset.slices},
        **({"Images by group": _counts(images, pl.col("group"), columns, most=20)} if images["group"].count() else {}),
    }
    examples = images.filter(live.has_threat()).sort("sha256").head(MOST_PICTURED)
    return render(
        __file__,
        title=title,
        about=dataset.about,
        in_words=in_words(dataset),
        summary=summarise(dataset),
        errors=len(dataset.found("error")),
        rules=rules,
        columns=columns,
        tables=tables,
        difficulty_rule=DIFFICULTY_RULE,
        examples=[one for name in examples["name"] for one in picture(name, "with its labels")],
        wiener=wiener_size,
        filtered=[
            one
            for row in examples.head(2).rows(named=True)
            if wiener_size
            for one in _filtered(row, pixels_of(row), wiener_size)
        ],
    )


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


def _filtered(row: dict[str, Any], pixels: Pixels, size: int) -> list[dict[str, str]]:
    """The middle of the image, unscaled: shrinking would smooth the noise away by itself."""
    top, left = (max(0, side // 2 - 120) for side in pixels.shape[:2])
    parts = {"before": pixels, "after": wiener(pixels, size)}
    return [
        {"uri": data_uri(drawn(part[top : top + 240, left : left + 240], 240)), "caption": caption, "name": row["name"]}
        for caption, part in parts.items()
    ]
