"""Applies a bundle's thresholds to an image's detections, and builds the `Result` that users get."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from threatscope.core.decision import CLEAR, decide
from threatscope.core.detections import SCORE_FLOOR, Detections
from threatscope.core.results import Detection, Result
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.drift import image_statistics
from threatscope.runtime.inputs import PreparedImage
from threatscope.runtime.postprocessing import Candidates

CONTEXT_THRESHOLD = 0.25  # A box of a context class is listed from this score.
FLOAT32_MARGIN = 0.999  # Scores are single precision, so one that reaches a threshold could be cut off at exactly that.


class ResultBuilder:
    """Turns detections into decisions, by the rule of one bundle that has thresholds."""

    def __init__(self, bundle: Bundle) -> None:
        self._rule = bundle.rule
        self._classes = tuple(bundle.manifest.classes)
        self._is_threat = np.array([name not in bundle.manifest.context for name in self._classes])
        review_thresholds = bundle.operating_points["review"].thresholds.values()
        self._lowest_threshold = min(CONTEXT_THRESHOLD, *review_thresholds)

    def min_score(self, faint: bool) -> float:
        """Return the score under which no box can be in a result, so that postprocessing need not look at it."""
        min_score = FLOAT32_MARGIN * self._lowest_threshold
        return min(min_score, SCORE_FLOOR) if faint else min_score

    def make_result(
        self, source: str, image: PreparedImage, detections: Detections, candidates: Sequence[Candidates], faint: bool
    ) -> Result:
        """Return the result for an image, from its `detections` down to `min_score` and its tiles' `candidates`.

        With `faint`, the result also holds the threats that are under the review threshold.
        """
        levels = self._rule.box_levels(self._classes, detections.class_ids, detections.scores)
        decision = decide(levels, detections.reasons)
        is_threat = self._is_threat[detections.class_ids]
        is_listed = np.where(is_threat, levels > CLEAR, detections.scores >= CONTEXT_THRESHOLD)

        if is_threat.any():
            score = float(detections.scores[is_threat][0])
        else:
            score = self._best_threat_score_below(self.min_score(faint), candidates)
        statistics = image_statistics(image.rgb, image.original_wh)
        statistics["score"] = score
        statistics["alarm"] = float(decision == "alarm")
        return Result(
            source,
            decision,
            self._select(detections, is_listed),
            size_wh=image.original_wh,
            statistics=statistics,
            reasons=list(detections.reasons),
            score=score,
            faint=self._select(detections, is_threat & ~is_listed) if faint else None,
            opaque_boxes_xyxy=_opaque_boxes_in_original(image),
            classes=self._classes,
        )

    def _best_threat_score_below(self, min_score: float, candidates: Sequence[Candidates]) -> float:
        """Return the best score of a threat among the candidates that postprocessing did not look at.

        A candidate that it did look at and dropped, such as one in the padding, is no threat and must not count.
        """
        best = 0.0
        for tile in candidates:
            counts = self._is_threat[tile.classes] & (tile.scores < min_score)
            best = max(best, float(tile.scores.max(initial=0, where=counts)))
        return best

    def _select(self, detections: Detections, is_wanted: NDArray[np.bool_]) -> list[Detection]:
        return [
            Detection(
                name=self._classes[detections.class_ids[index]],
                score=float(detections.scores[index]),
                box_xyxy=detections.boxes_xyxy[index].round(2).tolist(),
                polygons=detections.polygons[index] if detections.polygons else None,
            )
            for index in np.flatnonzero(is_wanted).tolist()
        ]


def _opaque_boxes_in_original(image: PreparedImage) -> list[list[float]]:
    boxes = image.check_result.opaque_boxes_xyxy
    return [np.multiply(box, np.tile(image.scale_xy, 2)).round(2).tolist() for box in boxes]
