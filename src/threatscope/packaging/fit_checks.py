"""Fits the checks on images to the validation images: which look familiar, and how large a dense region may be."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from threatscope.core.arrays import Pixels
from threatscope.core.decision import Reason
from threatscope.core.parallel import map_in_threads
from threatscope.datasets.dataset import SLICE, Dataset
from threatscope.runtime.appearance import Appearance, measure_appearance
from threatscope.runtime.dense_regions import DENSITIES, DenseRegion, find_dense_regions
from threatscope.runtime.familiarity import KnownImages
from threatscope.runtime.image_checks import ImageChecks, Limits

MOST_KNOWN = 1000  # Each scanned image is compared with all of them.
LARGE_SET = 500
ENOUGH_GROUPS = 300  # Independent validation images. With fewer, training images fill the known ones up.

# The share of sound images that each limit is meant to refer. Together they come to about 1.5%.
OUTLIER_RATE = 0.004
QUALITY_RATE = 0.0003
DENSE_RATE = 0.0015

# However alike the validation images are, no limit is tighter than these.
LEAST_OUTLIER_LIMIT = 1.5
LEAST_MARGINS = {"brightness": 0.2, "contrast": 0.2, "sharpness": 0.05, "lines": 0.2}  # Beyond the middle 90%.
LEAST_DENSE_SIDE = 8.0

XRAY_BRIGHTNESS = 200  # Of 255. Rays that meet only air give the scanner's white.
XRAY_DARK_SHARE = 0.1


class FittedChecks(NamedTuple):
    checks: ImageChecks
    # By name, the validation images that would be referred if they were new. The checks know them, so would not.
    referrals: dict[str, Sequence[Reason]]


class _Measured(NamedTuple):
    appearance: Appearance
    largest_regions: list[DenseRegion]  # One for each kind of density.


def fit_checks(dataset: Dataset, rgb_of: Callable[[str], Pixels], reasons: Sequence[Reason] | None) -> FittedChecks:
    """`rgb_of` gives an image at the network's scale, by its hash. Test images are never read.

    `reasons` are the checks to turn on. Without it all are on, but `opaque` only if the images are X-rays.
    """
    known_images, validation = _images_to_know(dataset), dataset.in_split("val").images
    hashes = pl.concat([known_images["sha256"], validation["sha256"]]).unique(maintain_order=True).to_list()
    measured = dict(zip(hashes, map_in_threads(lambda sha256: _measure(rgb_of(sha256)), hashes), strict=True))
    known_measures = [measured[sha256] for sha256 in known_images["sha256"]]

    histograms = np.stack([image.appearance.histograms for image in known_measures])
    known, outlier_scores = KnownImages.fit(histograms, known_images["cluster"].to_numpy())
    if reasons is None:
        reasons = ["blank", "opaque", "unfamiliar"] if _are_xrays(known_measures) else ["blank", "unfamiliar"]
    everything = list(measured.values())
    limits = Limits(
        reasons=list(reasons),
        outlier_score=max(upper_limit(outlier_scores, OUTLIER_RATE), LEAST_OUTLIER_LIMIT),
        qualities={
            name: _familiar_range([image.appearance.qualities[name] for image in everything], margin)
            for name, margin in LEAST_MARGINS.items()
        },
        dense_sides={
            kind: max(upper_limit(sides, DENSE_RATE), LEAST_DENSE_SIDE)
            for kind, sides in zip(DENSITIES, _dense_sides(everything).T, strict=True)
        },
    )
    checks = ImageChecks(limits, known)

    scores_if_new = dict(zip(known_images["sha256"], outlier_scores.tolist(), strict=True))
    referrals = {}
    for name, sha256 in validation.select("name", "sha256").rows():
        appearance, regions = measured[sha256]
        score = scores_if_new[sha256] if sha256 in scores_if_new else known.outlier_score(appearance.histograms)
        if found := checks.judge(appearance, score, regions).reasons:
            referrals[name] = found
    return FittedChecks(checks, referrals)


def upper_limit(values: ArrayLike, rate: float) -> float:
    """The value that a share `rate` of new images exceeds, if the highest of `values` follow an exponential tail.

    The highest value itself would be too low on a small set, and a single stray image would decide it.
    """
    values = np.asarray(values)
    tail = min(0.5, max(0.05, 15 / len(values)))
    start, middle, far = np.quantile(values, [1 - tail, 1 - tail / 2, 1 - tail / 4])
    halving = max(middle - start, far - middle)  # Over this distance, the share of images beyond falls by half.
    return float(far + halving * math.log2(tail / 4 / rate))


def _familiar_range(values: Sequence[float], least_margin: float) -> tuple[float, float]:
    def highest(values: np.ndarray) -> float:
        limit = upper_limit(values, QUALITY_RATE)
        # Qualities have natural bounds, which a fitted tail overshoots. A large set shows where they lie.
        if len(values) >= LARGE_SET:
            limit = min(limit, float(values.max()))
        return max(limit, float(np.quantile(values, 0.95)) + least_margin)

    return -highest(np.negative(values)), highest(np.asarray(values))


def _images_to_know(dataset: Dataset) -> pl.DataFrame:
    """Validation images, in the order of their hashes. Each slice's first come first, so a rare scanner is known."""
    validation, training = (dataset.in_split(split).images.sort("sha256") for split in ("val", "train"))
    slices = [SLICE + name for name in dataset.slices]
    for column in slices:  # A scanner that validation lacks has no validated threshold.
        training = training.filter(pl.col(column).is_in(validation[column].implode(), nulls_equal=True))
    place_in_slice = pl.min_horizontal(pl.int_range(pl.len()).over(column) for column in slices or ["split"])
    images = validation.sort(place_in_slice >= MOST_KNOWN // 20, maintain_order=True)
    if validation["cluster"].n_unique() < ENOUGH_GROUPS:
        room = max(MOST_KNOWN - len(images), MOST_KNOWN // 2)
        images = pl.concat([images.head(MOST_KNOWN - min(room, len(training))), training.head(room)])
    images = images.head(MOST_KNOWN)
    return images if len(images) > 1 else pl.concat([images, images])  # An image needs a neighbour.


def _measure(rgb: Pixels) -> _Measured:
    regions = find_dense_regions(rgb, dict.fromkeys(DENSITIES, 0))
    largest = [
        max((region for region in regions if region.kind == kind), default=DenseRegion(kind, 0, (0, 0, 0, 0)))
        for kind in DENSITIES
    ]
    return _Measured(measure_appearance(rgb), largest)


def _dense_sides(images: Sequence[_Measured]) -> np.ndarray:
    """(images, kinds of density)."""
    return np.array([[region.side for region in image.largest_regions] for image in images])


def _are_xrays(images: Sequence[_Measured]) -> bool:
    """The usual X-ray of a bag reaches white, and little of it is dark. Body scans and photos are darker."""
    brightness = math.exp(np.median([image.appearance.qualities["brightness"] for image in images]))
    dark_share = np.median([image.appearance.dark_share for image in images])
    return bool(brightness >= XRAY_BRIGHTNESS and dark_share < XRAY_DARK_SHARE)
