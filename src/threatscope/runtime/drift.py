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

from threatscope.core.arrays import Pixels
from threatscope.core.errors import ThreatscopeError
from threatscope.runtime.bundle import DRIFT, Bundle

WINDOW = 1000  # The recent images of a source.
LEAST_IMAGES = 50
LEAST_DISTANCE = 0.25  # A smaller shift may be significant, and still not matter.
RISK = 0.001  # Of calling chance a drift, for each statistic.
MOST_STORED = 500
MOST_SOURCES = 100  # Further ones are counted together.
OTHER_SOURCES = "other"


def image_statistics(rgb: Pixels, original_wh: tuple[int, int]) -> dict[str, float]:
    rows = np.ascontiguousarray(rgb[::8])
    means, deviations = (values.ravel().tolist() for values in cv2.meanStdDev(rows))
    # Rounded, so that a difference which no one could see is no difference.
    return {
        "brightness": round(sum(means) / 3),
        "contrast": round(sum(deviations) / 3),
        "colour": round(means[0] - means[2]),
        "sharpness": round(cv2.norm(rows[:, 1:], rows[:, :-1], cv2.NORM_L1) / rows.size, 1),
        "megapixels": float(f"{math.prod(original_wh) / 1e6:.2g}"),
    }


def drift_reference(seen: Sequence[Mapping[str, float]], clean: Sequence[bool]) -> bytes:
    """The content of a bundle's drift file, from the statistics of each validation image."""
    stored = {}
    for name in seen[0]:
        values = np.array([one[name] for one in seen])
        # Without clean images, nothing is known of their scores: any that are lower are expected.
        unknown = np.zeros_like(values) if name in ("score", "alarm") else values
        parts = {"all": values, "clean": values[np.array(clean)] if any(clean) else unknown}
        stored[name] = {
            part: np.quantile(own, np.linspace(0, 1, min(len(own), MOST_STORED)), method="nearest").tolist()
            for part, own in parts.items()
        }
    return orjson.dumps(stored)


class Drift:
    def __init__(self, bundle: Bundle) -> None:
        if DRIFT not in bundle.files:
            raise ThreatscopeError(f"{bundle.folder} has no {DRIFT}. Use the bundle that `package` makes of it.")
        self._reference: dict[str, dict[str, list[float]]] = orjson.loads(bundle.files[DRIFT])
        self._recent: dict[str, deque[Mapping[str, float]]] = {}

    def add(self, source: str, statistics: Mapping[str, float]) -> None:
        if source not in self._recent and len(self._recent) >= MOST_SOURCES:
            source = OTHER_SOURCES
        self._recent.setdefault(source, deque(maxlen=WINDOW)).append(statistics)

    def report(self) -> dict[str, Any]:
        sources = {source: self._judged(list(recent)) for source, recent in sorted(self._recent.items())}
        return {"drifted": [source for source, own in sources.items() if own["drifted"]], "sources": sources}

    def _judged(self, recent: list[Mapping[str, float]]) -> dict[str, Any]:
        judged = {}
        for name, stored in self._reference.items():
            values = sorted(one[name] for one in recent)
            levels = np.concatenate([values, *stored.values()])
            now, *band = (np.searchsorted(own, levels, "right") / len(own) for own in (values, *stored.values()))
            distance = max(0.0, (now - np.maximum(*band)).max(), (np.minimum(*band) - now).max())
            by_chance = math.sqrt(math.log(2 / RISK) / 2 * (1 / len(values) + 1 / len(stored["clean"])))
            judged[name] = {
                "mean": float(np.mean(values)),
                "expected": sorted(float(np.mean(own)) for own in stored.values()),
                "distance": float(distance),
                "drifted": len(values) >= LEAST_IMAGES and bool(distance > max(LEAST_DISTANCE, by_chance)),
            }
        drifted = [name for name, own in judged.items() if own["drifted"]]
        return {"images": len(recent), "judged": len(recent) >= LEAST_IMAGES, "drifted": drifted, "statistics": judged}


def report_rows(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A report as a table for people."""
    return [
        {
            "Source": source,
            "Images": own["images"],
            "Statistic": name,
            "Mean": round(judged["mean"], 3),
            "Expected": " to ".join(f"{value:.3f}" for value in dict.fromkeys(judged["expected"])),
            "Distance": round(judged["distance"], 3),
            "Verdict": "drifted" if judged["drifted"] else "as expected" if own["judged"] else "too few images",
        }
        for source, own in report["sources"].items()
        for name, judged in own["statistics"].items()
    ]
