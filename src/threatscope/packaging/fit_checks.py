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

MAX_KNOWN_IMAGES = 1000  # Each scanned image is compared with all of them.
KNOWN_PER_SLICE = 50  # Each slice's first images are known before any slice's later ones.
LARGE_SET = 500  # Images.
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
    """The checks for a bundle, and what they would cost on validation data."""

    checks: ImageChecks
    # By name, the validation images that would be referred if they were new. The checks know them, so would not.
    referrals: dict[str, Sequence[Reason]]


class _Measurements(NamedTuple):
    appearance: Appearance
    largest_regions: list[DenseRegion]  # One for each kind of density.


def fit_checks(dataset: Dataset, read_rgb: Callable[[str], Pixels], reasons: Sequence[Reason] | None) -> FittedChecks:
    """Fit the checks' limits to a dataset. `read_rgb` gives an image at the network's scale, by its hash.

    `reasons` are the checks to turn on. Without it all are on, but `opaque` only if the images are X-rays. Test images
    are never read.
    """
    known_images = _choose_known_images(dataset)
    validation = dataset.in_split("val").images
    hashes = pl.concat([known_images["sha256"], validation["sha256"]]).unique(maintain_order=True).to_list()
    measured = dict(zip(hashes, map_in_threads(lambda sha256: _measure(read_rgb(sha256)), hashes), strict=True))
    known_measures = [measured[sha256] for sha256 in known_images["sha256"]]

    histograms = np.stack([image.appearance.histograms for image in known_measures])
    known, outlier_scores = KnownImages.fit(histograms, known_images["cluster"].to_numpy())
    if reasons is None:
        reasons = ["blank", "opaque", "unfamiliar"] if _are_xrays(known_measures) else ["blank", "unfamiliar"]
    checks = ImageChecks(_fit_limits(reasons, outlier_scores, list(measured.values())), known)

    scores_if_new = dict(zip(known_images["sha256"], outlier_scores.tolist(), strict=True))
    referrals = {}
    for name, sha256 in validation.select("name", "sha256").rows():
        appearance, regions = measured[sha256]
        score = scores_if_new[sha256] if sha256 in scores_if_new else known.outlier_score(appearance.histograms)
        image_reasons = checks.judge(appearance, score, regions).reasons
        if image_reasons:
            referrals[name] = image_reasons
    return FittedChecks(checks, referrals)


def upper_limit(values: ArrayLike, rate: float) -> float:
    """Return the value that a share `rate` of new images exceeds, if the highest `values` have an exponential tail.

    The highest value itself would be too low on a small set, and a single stray image would decide it.
    """
    values = np.asarray(values)
    # The tail is the highest 5% of the values, but at least 15 of them and at most half.
    tail = min(0.5, max(0.05, 15 / len(values)))
    start, middle, far = np.quantile(values, [1 - tail, 1 - tail / 2, 1 - tail / 4])
    halving_distance = max(middle - start, far - middle)  # Over it, the share of images beyond falls by half.
    return float(far + halving_distance * math.log2(tail / 4 / rate))


def _fit_limits(reasons: Sequence[Reason], outlier_scores: ArrayLike, images: Sequence[_Measurements]) -> Limits:
    return Limits(
        reasons=list(reasons),
        outlier_score=max(upper_limit(outlier_scores, OUTLIER_RATE), LEAST_OUTLIER_LIMIT),
        qualities={
            name: _familiar_range([image.appearance.qualities[name] for image in images], margin)
            for name, margin in LEAST_MARGINS.items()
        },
        dense_sides={
            kind: max(upper_limit(sides, DENSE_RATE), LEAST_DENSE_SIDE)
            for kind, sides in zip(DENSITIES, _dense_sides(images).T, strict=True)
        },
    )


def _familiar_range(values: Sequence[float], least_margin: float) -> tuple[float, float]:
    """Return the lowest and the highest familiar value of a quality, at least `least_margin` beyond the middle 90%."""

    def highest_familiar(values: np.ndarray) -> float:
        limit = upper_limit(values, QUALITY_RATE)
        # Qualities have natural bounds, which a fitted tail overshoots. A large set shows where they lie.
        if len(values) >= LARGE_SET:
            limit = min(limit, float(values.max()))
        return max(limit, float(np.quantile(values, 0.95)) + least_margin)

    return -highest_familiar(np.negative(values)), highest_familiar(np.asarray(values))


def _choose_known_images(dataset: Dataset) -> pl.DataFrame:
    """Return the images that new ones are compared with: validation images, and training images if those are few."""
    validation = dataset.in_split("val").images.sort("sha256")
    training = dataset.in_split("train").images.sort("sha256")
    slices = [SLICE + name for name in dataset.slices]
    for column in slices:  # A scanner that validation lacks has no validated threshold.
        training = training.filter(pl.col(column).is_in(validation[column].implode(), nulls_equal=True))
    rank_in_slice = pl.min_horizontal(pl.int_range(pl.len()).over(column) for column in slices or ["split"])
    images = validation.sort(rank_in_slice >= KNOWN_PER_SLICE, maintain_order=True)
    if validation["cluster"].n_unique() < ENOUGH_GROUPS:
        # Training images take the places that are left, and may take up to half of all places.
        training = training.head(max(MAX_KNOWN_IMAGES - len(images), MAX_KNOWN_IMAGES // 2))
        images = pl.concat([images.head(MAX_KNOWN_IMAGES - len(training)), training])
    images = images.head(MAX_KNOWN_IMAGES)
    return images if len(images) > 1 else pl.concat([images, images])  # An image needs a neighbour.


def _measure(rgb: Pixels) -> _Measurements:
    regions = find_dense_regions(rgb, dict.fromkeys(DENSITIES, 0))
    largest = []
    for kind in DENSITIES:
        of_kind = [region for region in regions if region.kind == kind]
        largest.append(max(of_kind, key=lambda region: region.side, default=DenseRegion(kind, 0, (0, 0, 0, 0))))
    return _Measurements(measure_appearance(rgb), largest)


def _dense_sides(images: Sequence[_Measurements]) -> np.ndarray:
    """Return the side of each image's largest dense region of each kind, as (images, kinds)."""
    return np.array([[region.side for region in image.largest_regions] for image in images])


def _are_xrays(images: Sequence[_Measurements]) -> bool:
    """Return whether the usual image reaches white and is seldom dark, unlike body scans and photos."""
    brightness = math.exp(np.median([image.appearance.qualities["brightness"] for image in images]))
    dark_share = np.median([image.appearance.dark_share for image in images])
    return bool(brightness >= XRAY_BRIGHTNESS and dark_share < XRAY_DARK_SHARE)
