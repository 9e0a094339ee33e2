"""Whether recent images, scores and alarms still look like those of the validation set.

Service sees far fewer threats than a validation set does. So each statistic has two distributions, of the clean
images and of all, and anything between them is expected. The distance is Kolmogorov's, from that band.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import orjson

from threatscope.core.arrays import Floats, Pixels
from threatscope.core.errors import ThreatscopeError
from threatscope.runtime.bundle import DRIFT, Bundle

WINDOW = 1000  # How many recent images of each source are judged.
MIN_IMAGES = 50  # A source with fewer is not judged yet.
MIN_DISTANCE = 0.25  # A smaller shift may be significant, and still not matter.
RISK = 0.001  # Of calling chance a drift, for each statistic.
MAX_STORED_QUANTILES = 500
MAX_SOURCES = 100  # Further ones are counted together, as OTHER_SOURCES.
OTHER_SOURCES = "other"
ROW_STEP = 8  # An image's statistics are taken on every eighth row, for speed.

Statistics = Mapping[str, float]  # Of one image: `image_statistics`, its `score`, and 1 or 0 for `alarm`.


def image_statistics(rgb: Pixels, original_wh: tuple[int, int]) -> dict[str, float]:
    """Return the figures on which drift is judged, for an (H, W, 3) image at the network's scale."""
    rows = np.ascontiguousarray(rgb[::ROW_STEP])
    means, deviations = (by_channel.ravel().tolist() for by_channel in cv2.meanStdDev(rows))
    # Rounded, so that a difference which no one could see is no difference.
    return {
        "brightness": round(sum(means) / 3),
        "contrast": round(sum(deviations) / 3),
        "colour": round(means[0] - means[2]),  # Red less blue.
        "sharpness": round(cv2.norm(rows[:, 1:], rows[:, :-1], cv2.NORM_L1) / rows.size, 1),
        "megapixels": float(f"{math.prod(original_wh) / 1e6:.2g}"),
    }


def drift_reference(statistics: Sequence[Statistics], is_clean: Sequence[bool]) -> bytes:
    """Return the content of a bundle's drift file, from each validation image's statistics and whether it is clean."""
    reference = {}
    for name in statistics[0]:
        values = np.array([image[name] for image in statistics])
        if any(is_clean):
            clean_values = values[np.array(is_clean)]
        elif name in ("score", "alarm"):
            # Without clean images, nothing is known of their scores: any that are lower are expected.
            clean_values = np.zeros_like(values)
        else:
            clean_values = values
        reference[name] = {"all": _quantiles(values), "clean": _quantiles(clean_values)}
    return orjson.dumps(reference)


class Drift:
    """Keeps the statistics of each source's recent images, and compares them with a bundle's validation images."""

    def __init__(self, bundle: Bundle) -> None:
        if DRIFT not in bundle.files:
            raise ThreatscopeError(f"{bundle.folder} has no {DRIFT}. Use the bundle that `package` makes of it.")
        self._reference: dict[str, dict[str, list[float]]] = orjson.loads(bundle.files[DRIFT])
        self._recent: dict[str, deque[Statistics]] = {}

    def add(self, source: str, statistics: Statistics) -> None:
        """Count one image's `Result.statistics` towards a source, such as a scanner or a folder."""
        if source not in self._recent and len(self._recent) >= MAX_SOURCES:
            source = OTHER_SOURCES
        self._recent.setdefault(source, deque(maxlen=WINDOW)).append(statistics)

    def report(self) -> dict[str, Any]:
        """Return the verdict on each source and statistic, as `drift --json` prints it."""
        sources = {source: self._judge_source(list(recent)) for source, recent in sorted(self._recent.items())}
        drifted = [source for source, verdict in sources.items() if verdict["drifted"]]
        return {"drifted": drifted, "sources": sources}

    def _judge_source(self, recent: list[Statistics]) -> dict[str, Any]:
        verdicts = {
            name: _judge_statistic([image[name] for image in recent], reference["all"], reference["clean"])
            for name, reference in self._reference.items()
        }
        drifted = [name for name, verdict in verdicts.items() if verdict["drifted"]]
        return {"images": len(recent), "judged": len(recent) >= MIN_IMAGES, "drifted": drifted, "statistics": verdicts}


def report_rows(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return `Drift.report` as the rows of a table for people: one for each source and statistic."""
    rows = []
    for source, source_verdict in report["sources"].items():
        not_drifted = "as expected" if source_verdict["judged"] else "too few images"
        for name, verdict in source_verdict["statistics"].items():
            row = {
                "Source": source,
                "Images": source_verdict["images"],
                "Statistic": name,
                "Mean": round(verdict["mean"], 3),
                "Expected": " to ".join(f"{value:.3f}" for value in dict.fromkeys(verdict["expected"])),
                "Distance": round(verdict["distance"], 3),
                "Verdict": "drifted" if verdict["drifted"] else not_drifted,
            }
            rows.append(row)
    return rows


def _quantiles(values: Floats) -> list[float]:
    """Return evenly spaced quantiles, lowest first, which stand for the whole distribution."""
    shares = np.linspace(0, 1, min(len(values), MAX_STORED_QUANTILES))
    return np.quantile(values, shares, method="nearest").tolist()


def _judge_statistic(recent: list[float], of_all: list[float], of_clean: list[float]) -> dict[str, Any]:
    """Compare recent values with the stored quantiles of all validation images, and of the clean ones."""
    recent = sorted(recent)
    points = np.concatenate([recent, of_all, of_clean])

    def cdf(sorted_values: list[float]) -> Floats:
        return np.searchsorted(sorted_values, points, "right") / len(sorted_values)

    recent_cdf = cdf(recent)
    band = cdf(of_all), cdf(of_clean)
    above_band = (recent_cdf - np.maximum(*band)).max()
    below_band = (np.minimum(*band) - recent_cdf).max()
    distance = float(max(0.0, above_band, below_band))
    # The critical value of the two-sample Kolmogorov-Smirnov test.
    by_chance = math.sqrt(math.log(2 / RISK) / 2 * (1 / len(recent) + 1 / len(of_clean)))
    return {
        "mean": float(np.mean(recent)),
        "expected": sorted([float(np.mean(of_all)), float(np.mean(of_clean))]),
        "distance": distance,
        "drifted": len(recent) >= MIN_IMAGES and distance > max(MIN_DISTANCE, by_chance),
    }
