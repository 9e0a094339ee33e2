"""A user's metric gets true tables and sound bounds, and its floor passes only on proof."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from benchmarks.simulated import SimulatedTestSet
from threatscope.config.evaluation import Evaluate
from threatscope.config.gate import Gate
from threatscope.core.decision import DecisionRule
from threatscope.core.thresholds import OperatingPoint
from threatscope.evaluation.metric_tables import MetricTables
from threatscope.evaluation.metrics import compute_metrics
from threatscope.evaluation.result import EvaluationResult
from threatscope.evaluation.user_metrics import measure_user_metrics
from threatscope.release.gate.gate import run_gate
from threatscope.release.gate.report_intervals import with_gate_bounds

from builders import in_memory, own_part, predicted

CLASSES = ("gun", "knife")
RULE = DecisionRule(dict.fromkeys(CLASSES, 0.5), dict.fromkeys(CLASSES, 0.2))
POINTS: dict[str, OperatingPoint] = SimulatedTestSet(np.array(CLASSES)).points()
PD = "(truth['decision'] == 'alarm').mean()"


def evaluation_of(threats=60, missed=0, knives=0, clean=20, group_size=1):
    images = [{"name": str(n), "group": str(n // group_size)} for n in range(threats + clean)]
    labels = [(str(n), CLASSES[n < knives], 0, 0, 9, 9) for n in range(threats)]
    boxes = [(image, name, 0.9, *box) for image, name, *box in labels[: threats - missed]]
    return EvaluationResult(in_memory(images, labels, CLASSES), predicted(boxes), RULE)


def measure(folder, expression, evaluation):
    code = f"import polars as pl\ndef f(images, truth, predictions):\n    return {expression}\n"
    settings = Evaluate(resamples=200, metrics={"mine": own_part(folder, "mine:f", {"mine.py": code})})
    return measure_user_metrics(evaluation, settings)


def judge(evaluation, metrics, floor):
    result = run_gate(
        evaluation, POINTS, Gate(floors={"metrics": {"mine": floor}}), user_metrics=metrics, resamples=200
    )
    (check,) = [check for check in result.checks if check.name == "floor on the metric mine"]
    assert result.verdict != "pass" or check.result == "pass"
    return check, result


def test_the_tables_and_their_resamples_hold_what_happened():
    images = [{"name": "a", "unit": "bag"}, {"name": "b", "unit": "bag"}, {"name": "c"}]
    truth = in_memory(images, [("b", "gun", 0, 0, 9, 9), ("a", "knife", 0, 0, 9, 9)], CLASSES)
    boxes = [("c", "gun", 0.3, 0, 0, 9, 9), ("a", "gun", 0.9, 0, 0, 9, 9), ("b", "gun", 0.1, 0, 0, 9, 9)]
    tables = MetricTables.from_evaluation(EvaluationResult(truth, predicted(boxes), RULE))
    assert tables.images["decision"].to_list() == ["alarm", "clear", "review"]
    assert tables.truth.select("image", "class", "decision").rows() == [(0, "knife", "alarm"), (1, "gun", "clear")]
    assert tables.predictions.select("image", "decision", "on_threat").rows() == [
        (0, "alarm", True),
        (2, "review", False),
    ]

    twice = tables.resample(np.array([2, 2, 0]))
    assert twice.images.group_by("unit").agg(pl.col("name").sort())["name"].to_list() == [["a", "b"]] * 2
    assert twice.truth.join(twice.images, "image").select("name", "class").sort("name").rows() == (
        [("a", "knife")] * 2 + [("b", "gun")] * 2
    )
    assert twice.predictions["image"].to_list() == [0, 1]


@pytest.mark.parametrize(
    ("expression", "missed", "count", "total"),
    [
        (PD, 6, 54, 60),
        (PD, 0, 60, 60),
        ("(truth.filter(pl.col('class') == 'knife')['decision'] == 'alarm').mean()", 0, 8, 8),
        ("(images.filter('clean')['decision'] == 'clear').mean()", 0, 20, 20),
    ],
)
def test_the_bound_on_a_rate_is_near_the_exact_one_also_on_a_few_cases(tmp_path, expression, missed, count, total):
    (metric,) = measure(tmp_path, expression, evaluation_of(missed=missed, knives=8))
    exact = stats.beta.ppf(0.05, count, total - count + 1)
    assert metric.value == pytest.approx(count / total)
    assert exact - 0.04 < metric.estimate.lower(0.95) < exact + 0.01


def test_misses_that_share_a_group_give_a_lower_bound(tmp_path):
    alone, together = (measure(tmp_path, PD, evaluation_of(100, 10, group_size=size))[0] for size in (1, 5))
    assert together.estimate.lower(0.95) < alone.estimate.lower(0.95) - 0.05


def test_a_floor_must_be_proven_and_the_record_names_the_code(tmp_path):
    evaluation = evaluation_of(missed=6)
    metrics = measure(tmp_path, PD, evaluation)
    assert [judge(evaluation, metrics, floor)[0].result for floor in (0.7, 0.88, 0.91)] == [
        "pass",
        "inconclusive",
        "fail",
    ]
    (recorded,) = judge(evaluation, metrics, 0.7)[1].model_dump(mode="json")["user_metrics"]
    assert (recorded["path"], len(recorded["code_sha256"])) == ("mine:f", 64)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("float('nan')", "no finite number"),
        ("float('inf')", "no finite number"),
        ("None", "no finite number"),
        ("1 / 0", "mine.py, line 3: ZeroDivisionError"),
        ("truth", "it returned a DataFrame"),
        ("len(truth)", "from 0 to 1"),
        (None, "it was not measured"),
    ],
)
def test_a_metric_without_a_bounded_value_never_passes(tmp_path, expression, reason):
    evaluation = evaluation_of()
    check, _ = judge(evaluation, measure(tmp_path, expression, evaluation) if expression else [], 0.0)
    assert check.result == "inconclusive"
    assert reason in check.reason


def test_expected_precision_beside_a_verdict_uses_the_gates_bounds():
    evaluation = evaluation_of(100, 10, clean=100, group_size=5)
    independent = compute_metrics(evaluation, POINTS, Evaluate(resamples=200))
    alarm = with_gate_bounds(independent, evaluation, 200)["decisions"][0]
    true_alarms = 0.01 * alarm["pd_units"]["interval"][0]
    at_least = alarm["expected_precision"]["at_least"]
    assert at_least == pytest.approx(true_alarms / (true_alarms + 0.99 * alarm["pfa"]["interval"][1]))
    assert at_least < 0.5 * independent["decisions"][0]["expected_precision"]["at_least"]
