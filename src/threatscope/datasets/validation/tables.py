"""Builds the tables that validation looks at: the dataset's own, with computed columns, and tables of counts.

Users' expectations can name `images`, `boxes` and `classes`, so the columns of those three are an interface.
"""

import polars as pl

from threatscope.datasets.dataset import CORNERS, SPLITS, Dataset

Tables = dict[str, pl.DataFrame]

# A smaller dataset may well have one threat class in every image.
_MIN_IMAGES_FOR_UBIQUITY = 20
# Each column whose images must share a split, and the word for it in a finding.
_TIE_WORDS = {"copies": "picture", "sequence": "video", "group": "group", "unit": "unit"}


def label_tables(dataset: Dataset) -> Tables:
    """Return the tables `boxes`, `threats` (the boxes that are not context), `images`, `classes` and `totals`."""
    boxes = _boxes_table(dataset)
    threats = boxes.filter(~pl.col("class").is_in(dataset.info.context))
    return {
        "boxes": boxes,
        "threats": threats,
        "images": _images_table(dataset),
        "classes": _classes_table(dataset, boxes, threats),
        "totals": pl.DataFrame({"images": [len(dataset.images)]}),
    }


def split_tables(dataset: Dataset) -> Tables:
    """Return the tables `splits`, `classes_by_split` and `ties` of a dataset that has been split.

    `ties` has a row for each set of duplicates, video, group and unit, with the number of `splits` that it is in.
    """
    images = dataset.images
    splits = pl.DataFrame({"split": SPLITS})
    remedy = (
        "At least 3 unrelated images or groups are needed. "
        "Images that a model chose or labelled go to training only. "
        "If the supplied splits share groups, set split.supplied: false. "
        f"To draw the splits afresh, delete {dataset.info.shown_as}.splits.csv."
    )
    boxes = dataset.boxes.join(images.select("split", image="name"), "image")
    classes_by_split = boxes.select("class").unique().sort("class").join(splits, how="cross")
    ties = [
        images.drop_nulls(column)
        .group_by(column)
        .agg(splits=pl.col("split").n_unique(), file=pl.col("name").min())
        .select("splits", "file", tie=pl.lit(word))
        for column, word in _TIE_WORDS.items()
    ]
    return {
        "splits": _with_counts(splits, images, "images").with_columns(remedy=pl.lit(remedy)),
        "classes_by_split": _with_counts(classes_by_split, boxes, "boxes"),
        "ties": pl.concat(ties),
    }


def _boxes_table(dataset: Dataset) -> pl.DataFrame:
    """Return the boxes with their sizes in pixels. `overhang` is how far a box passes its image's edge."""
    x1, y1, x2, y2 = map(pl.col, CORNERS)
    sizes = dataset.images.select("width", "height", "split", image="name")
    boxes = dataset.boxes.drop("mask").join(sizes, "image", maintain_order="left")
    return boxes.with_columns(
        box_width=x2 - x1,
        box_height=y2 - y1,
        shorter_side=pl.min_horizontal(x2 - x1, y2 - y1),
        area_share=(x2 - x1) * (y2 - y1) / pl.col("width") / pl.col("height"),
        overhang=pl.max_horizontal(-x1, -y1, x2 - pl.col("width"), y2 - pl.col("height")),
    )


def _images_table(dataset: Dataset) -> pl.DataFrame:
    threat_counts = dataset.threat_boxes.group_by(name="image").len("threats")
    images = dataset.images.join(threat_counts, "name", how="left", maintain_order="left")
    return images.with_columns(
        pl.col("threats").fill_null(0), image="name", file=pl.lit(dataset.info.shown_as + "/") + pl.col("name")
    )


def _classes_table(dataset: Dataset, boxes: pl.DataFrame, threats: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each class, with its count of `boxes`.

    `namesakes` counts the classes with the same letters and digits, itself included. `ubiquity` is the share of the
    images that show a threat class, or 0 where the dataset is too small for that to mean anything.
    """
    classes = pl.DataFrame({"class": dataset.info.classes}, {"class": pl.String})
    images_with_class = _with_counts(classes, threats.unique(["class", "image"]), "images")["images"]
    is_meaningful = len(dataset.info.threats) > 1 and len(dataset.images) >= _MIN_IMAGES_FOR_UBIQUITY
    return _with_counts(classes, boxes, "boxes").with_columns(
        namesakes=pl.len().over(pl.col("class").str.to_lowercase().str.replace_all(r"[\W_]", "")),
        ubiquity=images_with_class / len(dataset.images) if is_meaningful else 0.0,
    )


def _with_counts(keys: pl.DataFrame, rows: pl.DataFrame, name: str) -> pl.DataFrame:
    """Return `keys` with a column `name` that counts the `rows` that match each key."""
    counts = rows.group_by(keys.columns).len(name)
    return keys.join(counts, keys.columns, how="left", maintain_order="left").fill_null(0)
