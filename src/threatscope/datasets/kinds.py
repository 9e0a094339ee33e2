"""Tells X-rays of baggage, body scans and photos apart, by their pixels."""

from collections.abc import Iterable

import numpy as np

from threatscope.config.training import Kind
from threatscope.core.arrays import Pixels
from threatscope.core.letterbox import resize_longer_side
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.runtime.tiling import background

KIND_SAMPLE_IMAGES = 16
KIND_SAMPLE_SIDE = 64
MIN_WHITE_LEVEL = 240
MAX_GREY_SPREAD = 2  # Grey levels between a pixel's channels, on average.


def recognise_kind(training: Dataset, shards: Shards) -> Kind:
    """Tell the kind of a dataset's images from a sample of them."""
    hashes = training.images["sha256"].unique().sort().head(KIND_SAMPLE_IMAGES)
    return kind_of_images(shards.pixels(sha256) for sha256 in hashes)


def kind_of_images(images: Iterable[Pixels]) -> Kind:
    """Tell the kind of some RGB images. Baggage lies on white, body scans are grey, and the rest are photos."""
    thumbnails = [resize_longer_side(rgb, KIND_SAMPLE_SIDE) for rgb in images]
    if np.median([background(rgb) for rgb in thumbnails]) >= MIN_WHITE_LEVEL:
        return "xray"
    if np.median([np.ptp(rgb, axis=2).mean() for rgb in thumbnails]) < MAX_GREY_SPREAD:
        return "body"
    return "photos"
