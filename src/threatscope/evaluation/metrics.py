"""All figures of one model on one test set, as `metrics.json` holds them.

Headlines are top-level numbers. Detail is in lists, which `dvc metrics show` passes over.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from threatscope.config.evaluation import Evaluate
from threatscope.core.boxes import areas
from threatscope.core.decision import ALARM, REASONS, DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.datasets.dataset import CORNERS
from threatscope.datasets.slices import DIFFICULTY_RULE
from threatscope.evaluation.average_precision import OBJECT_AREA, SIZES, match_coco, mean_over_classes
from threatscope.evaluation.caveats import label_notes
from threatscope.evaluation.intervals import bootstrap_interval, exact_interval
from threatscope.evaluation.matches import Flags
from threatscope.evaluation.result import EvaluationResult, MetricKey

PAPER_CONFIDENCE = 0.25
# HiXray's sizes, as shares of the image.
SHARES = {"under 0.1% of the image": (0, 0.001), "over 0.2% of the image": (0.002, math.inf)}
Metrics = dict[str, Any]


def compute_metrics(evaluation: EvaluationResult, points: Mapping[str, OperatingPoint], settings: Evaluate) -> Metrics:
    """`points` has `alarm`, and may have `review`. Their thresholds are those of `evidence.rule`."""
    truth, matches, observed = evaluation.truth, evaluation.matches, evaluation.observed
    resampled = evaluation.resampled(settings.resamples)
    decisions = [_decision(name, point, evaluation, settings.prevalence) for name, point in points.items()]
    alarm = decisions[list(points).index("alarm")]

    def detail(key: MetricKey) -> Metrics:
        return {
            "name": key.name,
            "map50": _number(observed[key]),
            "map50_interval": bootstrap_interval(resampled[key]),
            "pd": rate(evaluation.alarm.threats[evaluation.threats_in(key)]),
        }

    precisions = evaluation.coco_matches.average_precisions()[0]
    classes = [
        detail(MetricKey("map50", "class", name))
        | {"map50_95": float(precisions[column].mean())}
        | _box_counts(evaluation, {name: evaluation.rule.alarm.get(name, math.inf)}, [name])
        for column, name in enumerate(evaluation.coco_matches.classes)
    ]
    slices = [
        detail(MetricKey("map50", "slice", name))
        | {"map50_95": _number(mean_over_classes(evaluation.coco_matches.average_precisions(members[None])).mean())}
        | {"images": int(members.sum()), "pfa": rate(evaluation.alarm.images[members & matches.clean])}
        for name, members in evaluation.slices.items()
    ]
    figures = {
        "map50": observed[MetricKey("map50")],
        "map50_95": observed[MetricKey("map50_95")],
        "pd": alarm["pd"]["value"],
        "pfa": alarm["pfa"]["value"],
        "images": len(truth.images),
        "synthetic": truth.info.synthetic,
        "intervals": {
            **{name: bootstrap_interval(resampled[MetricKey(name)]) for name in ("map50", "map50_95")},
            **{name: alarm[name]["interval"] for name in ("pd", "pfa")},
        },
        "decisions": decisions,
        "referrals": _referrals(evaluation) if evaluation.matches.checked else [],
        "at_confidence": [_as_the_papers_do(evaluation)],
        "classes": classes,
        "slices": slices,
        "sizes": _sizes(evaluation),
        "notes": _notes(evaluation, points),
    }
    has_masks = evaluation.predictions["mask"].count() and not matches.threats["mask"].has_nulls()
    if has_masks and not truth.images["width"].has_nulls():
        figures["mask_map50"], figures["mask_map50_95"] = match_coco(truth, evaluation.predictions, "segm").mean_ap()
    return figures


def rate(flags: Flags) -> Metrics:
    count, total = int(flags.sum()), len(flags)
    return {
        "value": count / total if total else None,
        "count": count,
        "of": total,
        "interval": exact_interval(count, total) if total else None,
    }


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _decision(name: str, point: OperatingPoint, evaluation: EvaluationResult, prevalence: float) -> Metrics:
    matches = evaluation.matches
    raised = evaluation.alarm if name == "alarm" else evaluation.review
    caught, alarmed = raised.threats, raised.images
    pd_images, pd_units = (rate(own > 0) for own in matches.over_images_and_units(caught))
    pfa = rate((matches.max_per_unit(alarmed) > 0)[matches.clean_units])

    def precision(pd: float, pfa: float) -> float | None:
        return pd * prevalence / raises if (raises := pd * prevalence + pfa * (1 - prevalence)) else None

    expected = None
    if pfa["of"]:
        # With no false alarm seen the estimate is 100%, so the cautious end matters more.
        at_least = precision(pd_units["interval"][0], pfa["interval"][1])
        expected = {"prevalence": prevalence, "value": precision(pd_units["value"], pfa["value"]), "at_least": at_least}
    return {
        "decision": name,
        **point.model_dump(exclude={"notes"}),
        "images_raised": int(alarmed.sum()),
        "pd": rate(caught),
        "pd_images": pd_images,
        "pd_units": pd_units,
        "pfa": pfa,
        "pfa_images": rate(alarmed[matches.clean]),
        "false_boxes_per_image": matches.count_false_boxes(raised) / len(alarmed),
        "expected_precision": expected,
        **_box_counts(evaluation, point.thresholds),
    }


def _referrals(evaluation: EvaluationResult) -> list[Metrics]:
    """For each reason, and then for any: the share of all images, and of the clean ones, that have it."""
    matches = evaluation.matches
    names = evaluation.truth.images["name"]
    referred: dict[str, Flags] = {
        reason: names.is_in([name for name, reasons in matches.referrals.items() if reason in reasons]).to_numpy()
        for reason in REASONS
    }
    return [
        {"reason": reason, "images": rate(flags), "clean": rate(flags[matches.clean])}
        for reason, flags in (referred | {"any": matches.referred}).items()
    ]


def _box_counts(evaluation: EvaluationResult, thresholds: Mapping[str, float], classes: Iterable[str] = ()) -> Metrics:
    """Precision, recall and F1 of boxes, which must have the right class and an IoU of 0.5."""
    # Counted apart from the matches, which leave out a class that no test image shows.
    boxes = int(evaluation.matches.apply_rule(DecisionRule(thresholds, thresholds), ALARM).boxes.sum())
    hits = objects = 0
    for name in classes or evaluation.coco_matches.classes:
        own = evaluation.coco_matches.classes[name]
        raised = own.scores >= thresholds.get(name, math.inf)
        hits += int((raised & own.hits[0]).sum())
        boxes -= int((raised & own.ignored[0]).sum())
        objects += int(own.truths.sum())
    return {"precision": hits / boxes if boxes else None, "recall": hits / objects, "f1": 2 * hits / (boxes + objects)}


def _as_the_papers_do(evaluation: EvaluationResult) -> Metrics:
    matches = evaluation.matches
    counts = _box_counts(evaluation, dict.fromkeys(matches.boxes["class"].unique(), PAPER_CONFIDENCE))
    type1 = rate(matches.max_per_image(matches.scores)[matches.clean] >= PAPER_CONFIDENCE)["value"]
    return {"confidence": PAPER_CONFIDENCE, **counts, "type1_error": type1, "type2_error": 1 - counts["recall"]}


def _sizes(evaluation: EvaluationResult) -> list[Metrics]:
    matches = evaluation.matches
    pixels = areas(matches.threats.select(CORNERS).to_numpy())
    image_pixels = (
        evaluation.truth.images.select(pl.col("width").cast(pl.Float64) * pl.col("height")).to_series().to_numpy()
    )
    shares = pixels / image_pixels[matches.threat_rows]
    object_areas = matches.threats.select(OBJECT_AREA).to_series().to_numpy()
    rows = [(name, object_areas, limits) for name, limits in SIZES.items()] + [
        (name, shares, limits) for name, limits in SHARES.items()
    ]
    by_size = evaluation.coco_matches.by_size()
    return [
        {
            "name": name,
            **by_size.get(name, {"map50": None, "map50_95": None}),
            "pd": rate(evaluation.alarm.threats[members]),
        }
        for name, values, (low, high) in rows
        if (members := (values >= low) & (values < high)).any()
    ]


def _notes(evaluation: EvaluationResult, points: Mapping[str, OperatingPoint]) -> list[str]:
    about = evaluation.truth.info
    absent = [name for name in about.threats if name not in evaluation.coco_matches.classes]
    notes = [
        about.synthetic and "The images are synthetic. These figures say nothing about real scans.",
        *(note for point in points.values() for note in point.notes),
        not evaluation.matches.clean.any() and "The test images include no clean ones, so there is no Pfa to report.",
        evaluation.resampling.note,
        about.difficulty_is_derived and f"Normal and hard are derived, not labelled. {DIFFICULTY_RULE}",
        absent and f"No test image shows {', '.join(absent)}; mAP is the mean of the other classes.",
        *label_notes(evaluation),
    ]
    return list(dict.fromkeys(note for note in notes if isinstance(note, str)))
