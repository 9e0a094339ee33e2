"""Curves for the report and for `dvc plots`, as lists of points."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.core.detections import SCORE_FLOOR
from threatscope.evaluation.average_precision import RECALLS
from threatscope.evaluation.result import EvaluationResult

Points = list[dict[str, Any]]
MOST_POINTS = 300


def _reaching(scores: Floats, thresholds: Floats) -> NDArray[Any]:
    return len(scores) - np.sort(scores).searchsorted(thresholds)


def roc(evaluation: EvaluationResult) -> Points:
    """Pd and false alarms, as one threshold for all classes falls. Without clean images, Pfa is None."""
    matches = evaluation.matches
    threats, images = matches.max_per_threat(matches.scores), matches.max_per_image(matches.scores)
    on_images, on_units = matches.over_images_and_units(threats)
    scores = {
        "pd": threats,
        "pd_images": on_images,
        "pd_units": on_units,
        "pfa": matches.max_per_unit(images)[matches.clean_units],
        "pfa_images": images[matches.clean],
    }
    turns = np.unique(np.concatenate([*scores.values(), [SCORE_FLOOR, 1.0]]).clip(SCORE_FLOOR))[::-1]
    thresholds = turns[np.unique(np.linspace(0, len(turns) - 1, MOST_POINTS).round().astype(int))]
    columns = {name: _reaching(own, thresholds) / len(own) if len(own) else None for name, own in scores.items()}
    false = _reaching(matches.scores[matches.is_false_box], thresholds) / len(images)
    return pl.DataFrame({"threshold": thresholds, "false_boxes_per_image": false}).with_columns(**columns).to_dicts()


def precision_by_class(evaluation: EvaluationResult) -> dict[str, Floats]:
    """At RECALLS and an IoU of 0.5."""
    everything = np.ones((evaluation.coco_matches.images, 1))
    return {name: own.precisions(everything, 1)[0, 0] for name, own in evaluation.coco_matches.classes.items()}


def precision_recall(evaluation: EvaluationResult) -> Points:
    mean = np.mean(list(precision_by_class(evaluation).values()), 0)
    return [
        {"recall": recall, "precision": precision}
        for recall, precision in zip(RECALLS.tolist(), mean.tolist(), strict=True)
    ]


def by_confidence(evaluation: EvaluationResult) -> dict[str, Floats]:
    """Precision, recall and F1 of all classes' boxes, at the confidences 0, 0.01, ... 1."""
    classes = evaluation.coco_matches.classes.values()
    hits = _reaching(np.concatenate([own.scores[own.hits[0]] for own in classes]), RECALLS)
    ignored = np.concatenate([own.scores[own.ignored[0]] for own in classes])
    boxes = _reaching(evaluation.matches.scores, RECALLS) - _reaching(ignored, RECALLS)
    objects = sum(own.truths.sum() for own in classes)
    precision = np.where(boxes > 0, hits / np.maximum(boxes, 1), np.nan)
    return {"precision": precision, "recall": hits / objects, "F1": 2 * hits / (boxes + objects)}


def score_shares(evaluation: EvaluationResult, edges: Floats) -> dict[str, Floats]:
    """Histograms of the best score on each threat, and on what is no threat."""
    matches = evaluation.matches
    scores = {"threats": matches.max_per_threat(matches.scores)}
    if matches.clean.any():
        scores["clean images"] = matches.max_per_image(matches.scores)[matches.clean]
    else:
        scores["best false box of each image"] = matches.max_per_image(matches.scores * matches.is_false_box)
    return {name: np.histogram(values, edges)[0] / len(values) for name, values in scores.items()}
