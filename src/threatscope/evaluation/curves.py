"""ROC, precision-recall and score curves, for the report and for `dvc plots`."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from threatscope.core.arrays import Floats
from threatscope.core.detections import SCORE_FLOOR
from threatscope.evaluation.average_precision import RECALLS
from threatscope.evaluation.result import EvaluationResult

Points = list[dict[str, Any]]
MAX_ROC_POINTS = 300
CONFIDENCES = np.linspace(0, 1, 101)


def roc(evaluation: EvaluationResult) -> Points:
    """Return the ROC curve: Pd and false alarms, as one threshold for all classes falls from 1.

    Each point has `threshold`, `false_boxes_per_image`, `pd`, `pd_images`, `pd_units`, `pfa` and `pfa_images`. Pfa is
    None if there are no clean images.
    """
    matches = evaluation.matches
    threat_scores = matches.max_per_threat(matches.scores)
    image_scores = matches.max_per_image(matches.scores)
    threat_image_scores, threat_unit_scores = matches.max_per_threat_image_and_unit(threat_scores)
    scores_by_metric = {
        "pd": threat_scores,
        "pd_images": threat_image_scores,
        "pd_units": threat_unit_scores,
        "pfa": matches.max_per_unit(image_scores)[matches.clean_units],
        "pfa_images": image_scores[matches.clean],
    }
    thresholds = _roc_thresholds(list(scores_by_metric.values()))
    rates = {
        metric: _count_reaching(scores, thresholds) / len(scores) if len(scores) else None
        for metric, scores in scores_by_metric.items()
    }
    false_boxes = _count_reaching(matches.scores[matches.is_false_box], thresholds) / len(image_scores)
    table = pl.DataFrame({"threshold": thresholds, "false_boxes_per_image": false_boxes})
    return table.with_columns(**rates).to_dicts()


def precision_by_class(evaluation: EvaluationResult) -> dict[str, Floats]:
    """Return each class's (101,) interpolated precision at RECALLS, at an IoU of 0.5."""
    weights = np.ones((evaluation.coco_matches.image_count, 1))
    return {
        name: matches.precision_curves(weights, iou_steps=1)[0, 0]
        for name, matches in evaluation.coco_matches.classes.items()
    }


def precision_recall(evaluation: EvaluationResult) -> Points:
    """Return the precision-recall curve at an IoU of 0.5, averaged over the classes."""
    mean_precisions = np.mean(list(precision_by_class(evaluation).values()), 0)
    return [
        {"recall": recall, "precision": precision}
        for recall, precision in zip(RECALLS.tolist(), mean_precisions.tolist(), strict=True)
    ]


def box_metrics_by_confidence(evaluation: EvaluationResult) -> dict[str, Floats]:
    """Return the (101,) precision, recall and F1 of all classes' boxes at CONFIDENCES, at an IoU of 0.5."""
    classes = evaluation.coco_matches.classes.values()
    hit_scores = np.concatenate([matches.scores[matches.hits[0]] for matches in classes])
    ignored_scores = np.concatenate([matches.scores[matches.ignored[0]] for matches in classes])
    hits = _count_reaching(hit_scores, CONFIDENCES)
    boxes = _count_reaching(evaluation.matches.scores, CONFIDENCES) - _count_reaching(ignored_scores, CONFIDENCES)
    objects = sum(matches.objects_per_image.sum() for matches in classes)
    precision = np.where(boxes > 0, hits / np.maximum(boxes, 1), np.nan)
    return {"precision": precision, "recall": hits / objects, "F1": 2 * hits / (boxes + objects)}


def score_histograms(evaluation: EvaluationResult, bin_edges: Floats) -> dict[str, Floats]:
    """Return histograms, as shares, of the best score on each threat, and of the best score on what is no threat."""
    matches = evaluation.matches
    scores = {"threats": matches.max_per_threat(matches.scores)}
    if matches.clean.any():
        scores["clean images"] = matches.max_per_image(matches.scores)[matches.clean]
    else:
        scores["best false box of each image"] = matches.max_per_image(matches.scores * matches.is_false_box)
    return {name: np.histogram(values, bin_edges)[0] / len(values) for name, values in scores.items()}


def _roc_thresholds(score_arrays: list[Floats]) -> Floats:
    """Pick up to MAX_ROC_POINTS of the scores at which a curve turns, evenly by rank, highest first."""
    all_scores = np.concatenate([*score_arrays, [SCORE_FLOOR, 1.0]]).clip(SCORE_FLOOR)
    distinct = np.unique(all_scores)[::-1]
    ranks = np.linspace(0, len(distinct) - 1, MAX_ROC_POINTS).round().astype(int)
    return distinct[np.unique(ranks)]


def _count_reaching(scores: Floats, thresholds: Floats) -> NDArray[Any]:
    """Count the scores that are at or above each threshold."""
    return len(scores) - np.sort(scores).searchsorted(thresholds)
