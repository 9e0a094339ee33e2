"""One HTML page on a model: the verdict, then the figures, curves and cases behind it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from threatscope.core.arrays import Pixels
from threatscope.core.decision import REASONS
from threatscope.core.pages import render
from threatscope.datasets.dataset import CORNERS
from threatscope.evaluation import curves
from threatscope.evaluation.average_precision import RECALLS
from threatscope.evaluation.matches import LANDS_IOU
from threatscope.evaluation.metrics import Metrics
from threatscope.evaluation.mistakes import RIGHT_IOU, Case, find_mistakes, missed_threats
from threatscope.evaluation.result import EvaluationResult
from threatscope.io.drawing import LABELLED, PREDICTED, data_uri, draw_boxes

MOST_PICTURES = 8  # Of each kind of case. Every miss and every referral is named all the same.


class VerdictSections(NamedTuple):
    """What the gate adds to the page, as HTML."""

    answer: Markup
    grounds: Markup


def model_report(
    title: str,
    evaluation: EvaluationResult,
    figures: Metrics,
    facts: Mapping[str, str],
    pixels_of: Callable[[str], Pixels] | None,
    blur: bool = True,
    verdict: VerdictSections | None = None,
) -> str:
    """`pixels_of` decodes an image by its hash. Without it, the page names its cases and holds no pixels.

    Without a `verdict`, the page says that the model has not been judged.
    """
    mistakes = find_mistakes(evaluation)
    cases = {
        "Misses": mistakes.misses,
        "False alarms": mistakes.false_alarms,
        "Likely label mistakes": mistakes.doubtful_labels,
    }
    decisions = {entry["decision"]: entry for entry in figures["decisions"]}
    return render(
        __file__,
        title=title,
        figures=figures,
        alarm=decisions["alarm"],
        decisions=decisions,
        units=evaluation.unit_noun == "units",
        verdict=verdict,
        facts=facts,
        lands_iou=LANDS_IOU,
        right_iou=RIGHT_IOU,
        charts=_charts(evaluation, decisions),
        mistakes=mistakes,
        missed=missed_threats(evaluation, mistakes),
        referrals=evaluation.matches.referrals,
        reasons=REASONS,
        confused=[name for name in evaluation.truth.info.threats if any(name in pair for pair in mistakes.confusion)],
        galleries={
            heading: (
                len(own),
                [_shown(case, evaluation, pixels_of, heading != "Misses") for case in own[:MOST_PICTURES]],
            )
            for heading, own in cases.items()
        },
        pixels=pixels_of is not None,
        blur=blur,
    )


def _shown(
    case: Case, evaluation: EvaluationResult, pixels_of: Callable[[str], Pixels] | None, predicted: bool
) -> dict[str, str]:
    image = evaluation.truth.images.row(case.row, named=True)
    shown = {"name": image["name"], "caption": case.caption}
    if pixels_of is None:
        return shown
    labels = evaluation.matches.threats.filter(row=case.row).select(CORNERS).rows() if predicted else [case.box_xyxy]
    outlines = [(box, LABELLED) for box in labels] + [(case.box_xyxy, PREDICTED)] * predicted
    return shown | {"uri": data_uri(draw_boxes(pixels_of(image["sha256"]), 360, outlines))}


def _charts(evaluation: EvaluationResult, decisions: Mapping[str, Metrics]) -> list[dict[str, Any]]:
    """Each has axes that start at 0, named lines, and named marks."""

    def chart(title: str, x: str, y: str, xs: Any, lines: Mapping[str, Any], **more: Any) -> dict[str, Any]:
        x_max = more.get("x_max", 1.0)
        points = {
            name: [(float(a), float(b)) for a, b in zip(xs, ys, strict=True) if np.isfinite(b) and a <= x_max]
            for name, ys in lines.items()
        }
        return {"title": title, "x": x, "y": y, "x_max": x_max, "lines": points, "marks": more.get("marks", {})}

    roc = curves.roc(evaluation)

    def against_false_alarms(title: str, across: str, label: str, lines: Mapping[str, str]) -> dict[str, Any]:
        def at(entry: Metrics, key: str) -> float:
            return entry[key]["value"] if isinstance(entry[key], dict) else entry[key]

        marks = {name: (at(entry, across), at(entry, next(iter(lines.values())))) for name, entry in decisions.items()}
        x_max = max(1.0, *(float(np.ceil(x)) for x, _ in marks.values()))
        ys = {name: [point[key] for point in roc] for name, key in lines.items()}
        return chart(title, label, "Pd", [point[across] for point in roc], ys, marks=marks, x_max=x_max)

    across = (
        ("pfa_images", "Pfa an image")
        if evaluation.matches.clean.any()
        else ("false_boxes_per_image", "false boxes an image")
    )
    rocs = [
        against_false_alarms("Detection against false alarms (ROC)", *across, {"threats": "pd", "images": "pd_images"})
    ]
    if evaluation.truth.images["unit"].count() and evaluation.matches.clean_units.any():
        rocs.append(against_false_alarms("The same, by unit", "pfa", "Pfa a unit", {"units": "pd_units"}))
    edges = np.linspace(0, 1, 21)
    steps = {name: np.repeat(shares, 2) for name, shares in curves.score_shares(evaluation, edges).items()}
    return [
        *rocs,
        chart(
            "Precision against recall, at IoU 0.5",
            "recall",
            "precision",
            RECALLS,
            curves.precision_by_class(evaluation),
        ),
        chart("Boxes by confidence", "confidence", "", RECALLS, curves.by_confidence(evaluation)),
        chart("Score distributions", "best score", "share", np.repeat(edges, 2)[1:-1], steps),
    ]
