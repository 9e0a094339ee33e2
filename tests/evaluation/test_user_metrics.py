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
PRECISION = "predictions['on_threat'].mean()"
NO_FALSE_ALARM = "(images.filter('clean')['decision'] == 'clear').mean()"
LARGE_KNIFE = "pl.col('class') == 'knife', pl.col('x2') > 5, pl.col('score') < 0.95"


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
        (NO_FALSE_ALARM, 0, 20, 20),
        (PRECISION, 0, 60, 60),
        (f"1 - len(predictions.filter(~pl.col('on_threat'), {LARGE_KNIFE})) / 80", 0, 80, 80),
    ],
)
def test_the_bound_on_a_rate_is_near_the_exact_one_also_on_a_few_cases(tmp_path, expression, missed, count, total):
    (metric,) = measure(tmp_path, expression, evaluation_of(missed=missed, knives=8))
    exact = stats.beta.ppf(0.05, count, total - count + 1)
    assert metric.value == pytest.approx(count / total)
    assert exact - 0.04 < metric.estimate.lower(0.95) < exact + 0.01


@pytest.mark.parametrize(
    ("selection", "count"),
    [(LARGE_KNIFE, 14), ("pl.col('image') < 4", 4), ("pl.col('class') == 'knife', pl.col('score') > 0.7", 14)],
)
def test_a_precision_rests_on_the_boxes_that_it_selects_also_without_clean_images(tmp_path, selection, count):
    evaluation = evaluation_of(knives=14, clean=0)
    metrics = measure(tmp_path, f"predictions.filter({selection})['on_threat'].mean()", evaluation)
    exact = 0.05 ** (1 / count)
    assert exact - 0.1 < metrics[0].estimate.lower(0.95) < exact + 0.005
    assert judge(evaluation, metrics, 0.95)[0].result == "inconclusive"


def test_the_lowest_recall_of_any_class_allows_for_a_rare_class_that_is_not_the_lowest(tmp_path):
    lowest = "truth.group_by('class').agg((pl.col('decision') == 'alarm').mean())['decision'].min()"
    (metric,) = measure(tmp_path, lowest, evaluation_of(100, missed=30, knives=5, clean=0))
    assert metric.estimate.lower(0.95) < 0.05 ** (1 / 5)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        (f"1 - {PD}", "misses every threat would score higher"),
        (f"1 - {NO_FALSE_ALARM}", "every clean image would score higher"),
        ("(images['decision'] == 'clear').mean()", "misses every threat would score higher"),
        ("1 - len(truth.filter(pl.col('class') == 'knive', pl.col('decision') == 'clear')) / 9", "score no lower"),
        ("1.0", "score no lower"),
        ("float((images.filter('clean')['decision'] == 'clear').median())", "no one wrong image"),
    ],
)
def test_a_metric_that_errors_do_not_lower_never_passes(tmp_path, expression, reason):
    evaluation = evaluation_of(missed=20)
    check, _ = judge(evaluation, measure(tmp_path, expression, evaluation), 0.0)
    assert check.result == "inconclusive"
    assert reason in check.reason


def test_a_model_that_is_wholly_wrong_already_fails(tmp_path):
    evaluation = evaluation_of(missed=60)
    assert judge(evaluation, measure(tmp_path, PD, evaluation), 0.5)[0].result == "fail"


def evaluation_with_wrong_groups(expression, groups, wrong, group_size):
    """Return a test set on which the metric rests on `groups` groups, of which `wrong` fail as a whole.

    Thirty more images with a caught gun stand alone, and the metric does not count them.
    """
    images = [{"name": f"gun{n}", "group": f"gun{n}"} for n in range(30)]
    labels = [(image["name"], "gun", 0, 0, 9, 9) for image in images]
    boxes = [(image["name"], "gun", 0.9, 0, 0, 9, 9) for image in images]
    for n in range(groups * group_size):
        images.append({"name": str(n), "group": str(n // group_size)})
        is_wrong = n // group_size < wrong
        if expression != NO_FALSE_ALARM:
            labels.append((str(n), "knife", 0, 0, 9, 9))
        if is_wrong:
            boxes.append((str(n), "knife", 0.9, 20, 20, 29, 29))
        elif expression != NO_FALSE_ALARM:
            boxes.append((str(n), "knife", 0.9, 0, 0, 9, 9))
    return EvaluationResult(in_memory(images, labels, CLASSES), predicted(boxes), RULE)


SHARES = {
    "recall": "(truth.filter(pl.col('class') == 'knife')['decision'] == 'alarm').mean()",
    "precision": f"predictions.filter({LARGE_KNIFE})['on_threat'].mean()",
    "false alarms": NO_FALSE_ALARM,
}


@pytest.mark.parametrize("kind", SHARES)
@pytest.mark.parametrize(("groups", "group_size", "floor"), [(8, 5, 0.6), (50, 1, 0.9)])
def test_a_model_just_under_the_floor_rarely_passes(tmp_path, kind, groups, group_size, floor):
    # Only the number of wrong groups matters, so the chance of a pass is a binomial sum and needs no trials.
    for wrong in range(groups):
        evaluation = evaluation_with_wrong_groups(SHARES[kind], groups, wrong, group_size)
        (metric,) = measure(tmp_path, SHARES[kind], evaluation)
        if metric.estimate.lower(0.95) < floor:
            break
    assert 0 < stats.binom.cdf(wrong - 1, groups, 1 - floor) <= 0.05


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
