"""Metrics, curves and kinds of error on six images, against values that were worked out by hand."""

import pytest

from threatscope.config.evaluation import Evaluate
from threatscope.core.decision import DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation import curves
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.mistakes import find_mistakes
from threatscope.evaluation.model_report import model_report
from threatscope.evaluation.result import EvaluationResult

from builders import in_memory, predicted


@pytest.fixture
def by_hand():
    units = {"front": "1", "side": "1", "mistaken": "2", "noisy": "3", "quiet": "3", "empty": "4"}
    on, off = (0, 0, 100, 100), (500, 500, 600, 600)
    truth = in_memory(
        [{"name": name, "unit": unit} for name, unit in units.items()],
        [("front", "gun", *on), ("side", "gun", *on), ("mistaken", "gun", *on), ("empty", "person", *on)],
        ("gun", "knife", "person"),
        ("person",),
    )
    predictions = predicted(
        [
            ("front", "gun", 0.9, *on),
            ("front", "gun", 0.6, 0, 0, 100, 90),
            ("side", "gun", 0.8, *off),  # An alarm on the right bag, for the wrong reason.
            ("mistaken", "knife", 0.7, *on),
            ("noisy", "gun", 0.5, *off),
            ("quiet", "gun", 0.3, *off),
            ("empty", "person", 0.99, *off),
        ]
    )
    return EvaluationResult(truth, predictions, DecisionRule.shared(["gun", "knife"], 0.5))


def test_rates_by_hand(by_hand):
    figures = compute_metrics(
        by_hand, {"alarm": OperatingPoint(thresholds=by_hand.rule.alarm)}, Evaluate(prevalence=0.1, resamples=200)
    )
    (alarm,), (paper,) = figures["decisions"], figures["at_confidence"]
    counts = {
        key: (alarm[key]["count"], alarm[key]["of"]) for key in ("pd", "pd_images", "pd_units", "pfa_images", "pfa")
    }
    assert counts == {"pd": (2, 3), "pd_images": (2, 3), "pd_units": (2, 2), "pfa_images": (1, 3), "pfa": (1, 2)}
    assert (alarm["images_raised"], alarm["false_boxes_per_image"]) == (4, 2 / 6)
    assert (alarm["precision"], alarm["recall"], alarm["f1"]) == (1 / 5, 1 / 3, 2 / 8)
    assert alarm["expected_precision"]["value"] == pytest.approx(0.1 / (0.1 + 0.5 * 0.9))
    assert (paper["type1_error"], paper["type2_error"]) == pytest.approx((2 / 3, 2 / 3))
    assert [entry["name"] for entry in figures["classes"]] == ["gun"]


def test_the_roc_by_image_and_by_unit_by_hand(by_hand):
    (point,) = [point for point in curves.roc(by_hand) if point["threshold"] == 0.5]
    assert [point[key] for key in ("pd", "pd_images", "pd_units", "pfa_images", "pfa")] == pytest.approx(
        [2 / 3, 2 / 3, 1, 1 / 3, 1 / 2]
    )
    points = {"alarm": OperatingPoint(thresholds=by_hand.rule.alarm, basis="pfa", budget=0.05)}
    assert "Pfa per unit" in model_report(
        "m", by_hand, compute_metrics(by_hand, points, Evaluate(resamples=200)), {}, None
    )


def test_kinds_of_error_by_hand(by_hand):
    mistakes = find_mistakes(by_hand)
    assert mistakes.kinds == {
        "Right": 1,
        "Wrong class": 1,
        "Loose box": 0,
        "Duplicate": 1,
        "On the background": 2,
        "Unmatched threat": 1,
    }
    assert mistakes.confusion == {("gun", "gun"): 1, ("gun", "knife"): 1, (None, "gun"): 3, ("gun", None): 1}
    assert [
        [case.row for case in cases] for cases in (mistakes.misses, mistakes.false_alarms, mistakes.doubtful_labels)
    ] == [[1], [1, 3], [1, 2]]
