"""Tells X-rays of baggage, body scans and photos apart, by their pixels."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from threatscope.config.training import Kind
from threatscope.core.arrays import Pixels
from threatscope.core.errors import ImageError
from threatscope.core.letterbox import resize_longer_side
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.io.images import decode, read_image_file
from threatscope.runtime.tiling import background

KIND_NAMES: dict[Kind, str] = {"xray": "X-ray scans", "body": "body scans", "photos": "photos"}
KIND_SAMPLE_IMAGES = 16
KIND_SAMPLE_SIDE = 64
MIN_WHITE_LEVEL = 240
MAX_GREY_SPREAD = 2  # Grey levels between a pixel's channels, on average.


def recognise_kind(training: Dataset, shards: Shards) -> Kind:
    """Tell the kind of a dataset's images from a sample of them."""
    hashes = training.images["sha256"].unique().sort().head(KIND_SAMPLE_IMAGES)
    return _kind_of([resize_longer_side(shards.pixels(sha256), KIND_SAMPLE_SIDE) for sha256 in hashes])


def recognise_kind_of_files(paths: Sequence[Path], window: Sequence[float] | None = None) -> Kind | None:
    """Tell the kind of image from a sample of the files. Return None if none of them can be read."""
    shuffled = random.Random(0).sample(sorted(paths), len(paths))
    thumbnails = list(islice(_readable_thumbnails(shuffled, window), KIND_SAMPLE_IMAGES))
    return _kind_of(thumbnails) if thumbnails else None


def _readable_thumbnails(paths: Iterable[Path], window: Sequence[float] | None) -> Iterator[Pixels]:
    for path in paths:
        with suppress(ImageError):  # The `ingest` stage names such a file.
            yield resize_longer_side(decode(read_image_file(path), window, strict=False), KIND_SAMPLE_SIDE)


def _kind_of(thumbnails: list[Pixels]) -> Kind:
    """Tell the kind of some small RGB images. Baggage lies on white, body scans are grey, and the rest are photos."""
    if np.median([background(rgb) for rgb in thumbnails]) >= MIN_WHITE_LEVEL:
        return "xray"
    if np.median([np.ptp(rgb, axis=2).mean() for rgb in thumbnails]) < MAX_GREY_SPREAD:
        return "body"
    return "photos"
