"""The HTML report on a model: the gate's verdict, and then the metrics, curves and cases behind it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from markupsafe import Markup

from threatscope.core.arrays import Pixels
from threatscope.core.decision import REASONS
from threatscope.core.pages import render
from threatscope.datasets.dataset import CORNERS
from threatscope.evaluation.charts import build_charts
from threatscope.evaluation.matches import CATCH_IOU
from threatscope.evaluation.metrics import Metrics
from threatscope.evaluation.mistakes import MATCH_IOU, Case, find_mistakes, missed_threats
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.throughput import format_rate
from threatscope.io.drawing import LABELLED, PREDICTED, data_uri, draw_boxes

MAX_PICTURES = 8  # Of each kind of case. Every miss and every referral is named all the same.
PICTURE_SIDE = 360  # In pixels.

ImageLoader = Callable[[str], Pixels]  # Decodes the image that has this SHA-256.


class VerdictSections(NamedTuple):
    """The two pieces of HTML that the gate adds to the page."""

    answer: Markup  # The verdict, at the top.
    grounds: Markup  # The checks and the comparisons.


def model_report(
    title: str,
    evaluation: EvaluationResult,
    figures: Metrics,
    facts: Mapping[str, str],
    pixels_of: ImageLoader | None,
    blur: bool = True,
    verdict: VerdictSections | None = None,
) -> str:
    """Return the report as one HTML page that opens offline.

    `figures` is `compute_metrics` of `evaluation`, and `facts` has the rows of the table "What was scored". Without
    `pixels_of`, the page names its cases and holds no pixels. Without a `verdict`, it says that the model has not been
    judged. If `figures` also has a `throughput`, the page states it.
    """
    mistakes = find_mistakes(evaluation)
    decisions = {entry["decision"]: entry for entry in figures["decisions"]}
    classes_in_matrix = {name for pair in mistakes.confusion for name in pair}

    def gallery(cases: list[Case], are_predictions: bool) -> tuple[int, list[dict[str, str]]]:
        """Return the number of cases, and the entries of the first few."""
        entries = [_gallery_entry(case, evaluation, pixels_of, are_predictions) for case in cases[:MAX_PICTURES]]
        return len(cases), entries

    return render(
        __file__,
        title=title,
        figures=figures,
        alarm=decisions["alarm"],
        decisions=decisions,
        units=evaluation.unit_noun == "units",
        verdict=verdict,
        facts=facts,
        format_rate=format_rate,
        catch_iou=CATCH_IOU,
        match_iou=MATCH_IOU,
        charts=build_charts(evaluation, decisions),
        mistakes=mistakes,
        missed=missed_threats(evaluation, mistakes),
        referrals=evaluation.matches.referrals,
        reasons=REASONS,
        confused=[name for name in evaluation.truth.info.threats if name in classes_in_matrix],
        galleries={
            "Misses": gallery(mistakes.misses, are_predictions=False),
            "False alarms": gallery(mistakes.false_alarms, are_predictions=True),
            "Likely label mistakes": gallery(mistakes.doubtful_labels, are_predictions=True),
        },
        pixels=pixels_of is not None,
        blur=blur,
    )


def _gallery_entry(
    case: Case, evaluation: EvaluationResult, pixels_of: ImageLoader | None, is_prediction: bool
) -> dict[str, str]:
    """Return a case's name and caption, and its picture if there are pixels. A prediction is drawn with all labels."""
    image = evaluation.truth.images.row(case.row, named=True)
    entry = {"name": image["name"], "caption": case.caption}
    if pixels_of is None:
        return entry
    if is_prediction:
        labels = evaluation.matches.threats.filter(row=case.row).select(CORNERS).rows()
        outlines = [(box, LABELLED) for box in labels]
        outlines.append((case.box_xyxy, PREDICTED))
    else:
        outlines = [(case.box_xyxy, LABELLED)]
    entry["uri"] = data_uri(draw_boxes(pixels_of(image["sha256"]), PICTURE_SIDE, outlines))
    return entry
