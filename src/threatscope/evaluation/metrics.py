"""Computes all metrics of one model on one test set, as `metrics.json` holds them.

The headline metrics are top-level numbers. The detail is in lists, which `dvc metrics show` passes over.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from threatscope.config.evaluation import Evaluate
from threatscope.core.arrays import Floats
from threatscope.core.boxes import areas
from threatscope.core.decision import ALARM, REASONS, DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import CORNERS
from threatscope.evaluation.average_precision import COCO_SIZES, match_coco, mean_over_classes
from threatscope.evaluation.caveats import list_caveats
from threatscope.evaluation.coco_matching import OBJECT_AREA
from threatscope.evaluation.intervals import bootstrap_interval, exact_interval
from threatscope.evaluation.matches import Flags
from threatscope.evaluation.result import EvaluationResult, MetricKey

PAPER_CONFIDENCE = 0.25  # The score threshold at which papers report precision and recall.
# The HiXray benchmark's sizes of object, as shares of the image's area.
RELATIVE_SIZES = {"under 0.1% of the image": (0, 0.001), "over 0.2% of the image": (0.002, math.inf)}

Metrics = dict[str, Any]  # The content of `metrics.json`, or a part of it.
Draws = Mapping[MetricKey, Floats]  # The (resamples,) bootstrap values of each metric.


def compute_metrics(evaluation: EvaluationResult, points: Mapping[str, OperatingPoint], settings: Evaluate) -> Metrics:
    """Return the content of `metrics.json`, with 95% intervals: Clopper-Pearson for rates, and a bootstrap for mAP.

    `points` has the operating point `alarm`, and may have `review`. Their thresholds are those of `evaluation.rule`.
    """
    draws = evaluation.bootstrap(settings.resamples)
    decisions = {
        decision: _decision_metrics(evaluation, decision, point, settings.prevalence)
        for decision, point in points.items()
    }
    alarm = decisions["alarm"]
    return {
        "map50": evaluation.observed[MetricKey("map50")],
        "map50_95": evaluation.observed[MetricKey("map50_95")],
        "pd": alarm["pd"]["value"],
        "pfa": alarm["pfa"]["value"],
        "images": len(evaluation.truth.images),
        "synthetic": evaluation.truth.info.synthetic,
        "intervals": {
            "map50": bootstrap_interval(draws[MetricKey("map50")]),
            "map50_95": bootstrap_interval(draws[MetricKey("map50_95")]),
            "pd": alarm["pd"]["interval"],
            "pfa": alarm["pfa"]["interval"],
        },
        "decisions": list(decisions.values()),
        "referrals": _referral_rates(evaluation),
        "at_confidence": [_metrics_at_paper_confidence(evaluation)],
        "classes": _metrics_by_class(evaluation, draws),
        "slices": _metrics_by_slice(evaluation, draws),
        "sizes": _metrics_by_size(evaluation),
        "notes": list_caveats(evaluation, points),
        **_mask_metrics(evaluation),
    }


def rate_with_interval(flags: Flags) -> Metrics:
    """Return the share of `flags` that are true, as `value`, `count`, `of` and a Clopper-Pearson `interval`."""
    count = int(flags.sum())
    total = len(flags)
    return {
        "value": count / total if total else None,
        "count": count,
        "of": total,
        "interval": exact_interval(count, total) if total else None,
    }


def _decision_metrics(evaluation: EvaluationResult, decision: str, point: OperatingPoint, prevalence: float) -> Metrics:
    """Return the rates of detection and false alarm at the thresholds of `alarm` or `review`."""
    matches = evaluation.matches
    raised = evaluation.alarm if decision == "alarm" else evaluation.review
    caught_in_image, caught_in_unit = matches.max_per_threat_image_and_unit(raised.threats)
    pd_units = rate_with_interval(caught_in_unit > 0)
    unit_is_raised = matches.max_per_unit(raised.images) > 0
    pfa = rate_with_interval(unit_is_raised[matches.clean_units])
    return {
        "decision": decision,
        **point.model_dump(exclude={"notes"}),
        "images_raised": int(raised.images.sum()),
        "pd": rate_with_interval(raised.threats),
        "pd_images": rate_with_interval(caught_in_image > 0),
        "pd_units": pd_units,
        "pfa": pfa,
        "pfa_images": rate_with_interval(raised.images[matches.clean]),
        "false_boxes_per_image": matches.count_false_boxes(raised) / len(raised.images),
        "expected_precision": expected_precision(pd_units, pfa, prevalence),
        **_precision_recall_f1(evaluation, point.thresholds),
    }


def expected_precision(pd_units: Metrics, pfa: Metrics, prevalence: float) -> Metrics | None:
    """Return, by Bayes' rule, the share of alarms that would be real if a share `prevalence` of units held a threat."""
    if not pfa["of"]:
        return None

    def precision(detection_rate: float, false_alarm_rate: float) -> float | None:
        true_alarms = detection_rate * prevalence
        all_alarms = true_alarms + false_alarm_rate * (1 - prevalence)
        return true_alarms / all_alarms if all_alarms else None

    return {
        "prevalence": prevalence,
        "value": precision(pd_units["value"], pfa["value"]),
        # With no false alarm seen the estimate is 100%, so the cautious end matters more.
        "at_least": precision(pd_units["interval"][0], pfa["interval"][1]),
    }


def _referral_rates(evaluation: EvaluationResult) -> list[Metrics]:
    """Return, for each reason and then for any, the share of all images and of the clean ones that have it."""
    matches = evaluation.matches
    if not matches.has_image_checks:
        return []
    referred: dict[str, Flags] = {}
    for reason in REASONS:
        names = [name for name, reasons in matches.referrals.items() if reason in reasons]
        referred[reason] = evaluation.truth.images["name"].is_in(names).to_numpy()
    referred["any"] = matches.referred
    return [
        {"reason": reason, "images": rate_with_interval(flags), "clean": rate_with_interval(flags[matches.clean])}
        for reason, flags in referred.items()
    ]


def _precision_recall_f1(
    evaluation: EvaluationResult, thresholds: Mapping[str, float], classes: Iterable[str] = ()
) -> Metrics:
    """Return precision, recall and F1 of the boxes that reach `thresholds`. A hit needs its class and an IoU of 0.5.

    Recall covers `classes`, or all classes if none are named.
    """
    # Boxes are not counted from COCO's matches, which leave out a class that no test image shows.
    boxes = int(evaluation.matches.apply_rule(DecisionRule(thresholds, thresholds), ALARM).boxes.sum())
    hits = 0
    objects = 0
    for name in classes or evaluation.coco_matches.classes:
        class_matches = evaluation.coco_matches.classes[name]
        is_raised = class_matches.scores >= thresholds.get(name, math.inf)
        hits += int((is_raised & class_matches.hits[0]).sum())
        boxes -= int((is_raised & class_matches.ignored[0]).sum())
        objects += int(class_matches.objects_per_image.sum())
    return {"precision": hits / boxes if boxes else None, "recall": hits / objects, "f1": 2 * hits / (boxes + objects)}


def _metrics_at_paper_confidence(evaluation: EvaluationResult) -> Metrics:
    """Return precision, recall, F1 and the type-1 and type-2 errors at PAPER_CONFIDENCE."""
    matches = evaluation.matches
    box_metrics = _precision_recall_f1(evaluation, dict.fromkeys(matches.boxes["class"].unique(), PAPER_CONFIDENCE))
    clean_scores = matches.max_per_image(matches.scores)[matches.clean]
    return {
        "confidence": PAPER_CONFIDENCE,
        **box_metrics,
        "type1_error": rate_with_interval(clean_scores >= PAPER_CONFIDENCE)["value"],
        "type2_error": 1 - box_metrics["recall"],
    }


def _metrics_by_class(evaluation: EvaluationResult, draws: Draws) -> list[Metrics]:
    average_precisions = evaluation.coco_matches.average_precisions()[0]
    return [
        {
            **_map50_and_pd(evaluation, MetricKey("map50", "class", name), draws),
            "map50_95": float(average_precisions[column].mean()),
            **_precision_recall_f1(evaluation, {name: evaluation.rule.alarm.get(name, math.inf)}, [name]),
        }
        for column, name in enumerate(evaluation.coco_matches.classes)
    ]


def _metrics_by_slice(evaluation: EvaluationResult, draws: Draws) -> list[Metrics]:
    rows = []
    for name, in_slice in evaluation.slices.items():
        average_precisions = evaluation.coco_matches.average_precisions(in_slice[None])
        rows.append(
            {
                **_map50_and_pd(evaluation, MetricKey("map50", "slice", name), draws),
                "map50_95": _none_if_nan(mean_over_classes(average_precisions).mean()),
                "images": int(in_slice.sum()),
                "pfa": rate_with_interval(evaluation.alarm.images[in_slice & evaluation.matches.clean]),
            }
        )
    return rows


def _map50_and_pd(evaluation: EvaluationResult, key: MetricKey, draws: Draws) -> Metrics:
    """Return the metrics that classes and slices both have. `key` names the mAP50 of the class or slice."""
    return {
        "name": key.name,
        "map50": _none_if_nan(evaluation.observed[key]),
        "map50_interval": bootstrap_interval(draws[key]),
        "pd": rate_with_interval(evaluation.alarm.threats[evaluation.threats_in(key)]),
    }


def _metrics_by_size(evaluation: EvaluationResult) -> list[Metrics]:
    """Return Pd for each range of size that has a threat. Only COCO's ranges have mAP too."""
    threats = evaluation.matches.threats
    object_areas = threats.select(OBJECT_AREA).to_series().to_numpy()
    image_area = pl.col("width").cast(pl.Float64) * pl.col("height")
    image_areas = evaluation.truth.images.select(image_area).to_series().to_numpy()
    relative_areas = areas(threats.select(CORNERS).to_numpy()) / image_areas[evaluation.matches.threat_rows]

    maps_by_size = evaluation.coco_matches.mean_ap_by_size()
    rows = []
    for sizes, ranges in ((object_areas, COCO_SIZES), (relative_areas, RELATIVE_SIZES)):
        for name, (low, high) in ranges.items():
            in_range = (sizes >= low) & (sizes < high)
            if in_range.any():
                maps = maps_by_size.get(name, {"map50": None, "map50_95": None})
                rows.append({"name": name, **maps, "pd": rate_with_interval(evaluation.alarm.threats[in_range])})
    return rows


def _mask_metrics(evaluation: EvaluationResult) -> Metrics:
    """Return mAP on masks, if the model predicts masks, every threat has one, and the images' sizes are known."""
    has_masks = evaluation.predictions["mask"].count() and not evaluation.matches.threats["mask"].has_nulls()
    if not has_masks or evaluation.truth.images["width"].has_nulls():
        return {}
    map50, map50_95 = match_coco(evaluation.truth, evaluation.predictions, "segm").mean_ap()
    return {"mask_map50": map50, "mask_map50_95": map50_95}


def _none_if_nan(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
