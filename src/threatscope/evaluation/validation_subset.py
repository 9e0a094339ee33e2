"""The validation images on which epochs and variants are compared. Thresholds are chosen on all of them."""

import polars as pl

from threatscope.datasets.dataset import Dataset

IMAGES = 1000
OF_EACH_CLASS = 100


def validation_subset(validation: Dataset) -> Dataset:
    """The first images by hash, and the first of each class, so that a rare one keeps its weight in the mean."""
    ordered = validation.images.sort("sha256", "name").select(image="name")
    shown = validation.threat_boxes.filter(crowd=False).select("image", "class").unique()
    by_class = ordered.join(shown, "image", maintain_order="left").group_by("class").head(OF_EACH_CLASS)
    return validation.where(pl.col("name").is_in([*ordered["image"].head(IMAGES), *by_class["image"]]))
