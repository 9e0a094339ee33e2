"""The validation images on which epochs and variants are compared. Thresholds are chosen on the whole split."""

import polars as pl

from threatscope.datasets.dataset import Dataset

IMAGES = 1000
OF_EACH_CLASS = 100


def validation_subset(validation: Dataset) -> Dataset:
    """Return the first IMAGES images by hash, together with the first OF_EACH_CLASS images that show each class.

    Every class has the same weight in mAP, so a rare one needs enough images of its own.
    """
    by_hash = validation.images.sort("sha256", "name").select(image="name")
    image_classes = validation.threat_boxes.filter(crowd=False).select("image", "class").unique()
    by_class = by_hash.join(image_classes, "image", maintain_order="left").group_by("class").head(OF_EACH_CLASS)
    return validation.where(pl.col("name").is_in([*by_hash["image"].head(IMAGES), *by_class["image"]]))
