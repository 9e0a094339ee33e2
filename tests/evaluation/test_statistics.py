"""The statistical promises, checked by simulation."""

import numpy as np
import pytest
from scipy import stats

from threatscope.config.package import Package
from threatscope.core.decision import ALARM, DecisionRule
from threatscope.evaluation.average_precision import match_coco
from threatscope.evaluation.comparison import Comparison
from threatscope.evaluation.intervals import Resampling, bootstrap_interval, exact_interval
from threatscope.evaluation.matches import Matches
from threatscope.evaluation.result import EvaluationResult, MetricKey
from threatscope.packaging.calibration import choose_thresholds, threshold_for_pfa

from simulation import CLASSES, detect, scene

RULE = DecisionRule.shared(CLASSES, 0.5)


@pytest.mark.parametrize("total", [5, 40, 400])
def test_exact_intervals_cover_at_least_95_percent(total):
    low, high = np.array([exact_interval(count, total) for count in range(total + 1)]).T
    assert [low[2], high[2]] == pytest.approx(stats.binomtest(2, total).proportion_ci())
    for rate in np.linspace(0.001, 0.999, 97):
        assert stats.binom.pmf(range(total + 1), total, rate)[(low <= rate) & (rate <= high)].sum() >= 0.95


@pytest.mark.long
def test_bootstrap_intervals_cover_92_to_98_percent_with_100_groups():
    rng, covered = np.random.default_rng(0), []
    population, eases = scene(rng, 30_000, 5)
    true = match_coco(population, detect(rng, population, eases, skill=0.5)).mean_ap()[0]
    for _ in range(400):
        truth, eases = scene(rng, 100, 5)
        low, high = bootstrap_interval(
            EvaluationResult(truth, detect(rng, truth, eases, skill=0.5), RULE).bootstrap(300)[MetricKey("map50")]
        )
        covered.append(low <= true <= high)
    print(f"covered {np.mean(covered):.1%}")
    assert 0.92 <= np.mean(covered) <= 0.98


def test_groups_are_drawn_whole_unless_they_are_too_few():
    many, few = (Resampling.from_images(scene(np.random.default_rng(0), groups, 4)[0].images) for groups in (30, 8))
    for resampling, whole in ((many, True), (few, False)):
        weights = next(resampling.weights(50)).reshape(50, -1, 4)
        assert (weights == weights[..., :1]).all() == whole
    assert many.note is None
    assert "those 8 groups" in few.note


@pytest.mark.parametrize(("clean", "budget"), [(59, 0.05), (400, 0.05), (1000, 0.01)])
def test_a_threshold_keeps_to_its_budget_on_new_data(clean, budget):
    rng = np.random.default_rng(0)
    # Clean scores are uniform, so a threshold's true Pfa is 1 minus itself.
    rates = np.array(
        [1 - threshold_for_pfa(rng.random(clean), rng.uniform(0.8, 1, 2000), budget, 0.95) for _ in range(2000)]
    )
    assert (rates > budget).mean() <= 0.05 + 0.01
    assert rates.mean() > budget / 4, "it must not waste the budget either"


def thresholds_for(truth, predictions, **settings):
    return choose_thresholds(Matches(truth, predictions), Package.parse(settings, "test"))


def test_budgets_by_class_too_few_clean_images_and_none():
    rng = np.random.default_rng(0)
    truth, eases = scene(rng, 500, 1)
    predictions = detect(rng, truth, eases)
    alarm, review = thresholds_for(truth, predictions, alarm={"pfa": 0.2, "pfa_by_class": {"gun": 0.02}})
    assert alarm.thresholds["gun"] > alarm.thresholds["knife"] == alarm.thresholds["scissors"]
    assert all(review.thresholds[name] <= alarm.thresholds[name] for name in CLASSES)
    assert (alarm.budget, alarm.notes) == (pytest.approx(0.22), [])
    assert "needs 2,995 clean validation images" in thresholds_for(truth, predictions, alarm={"pfa": 0.001})[0].notes[0]

    no_clean = truth.where(truth.has_threat())
    alarm, _ = thresholds_for(no_clean, predictions)
    matches = Matches(no_clean, predictions)
    assert (alarm.basis, alarm.notes[0][:22]) == ("false-boxes", "Pfa cannot be measured")
    assert (
        0.05
        < matches.count_false_boxes(matches.apply_rule(DecisionRule(alarm.thresholds, {}), ALARM))
        / len(no_clean.images)
        < 0.1
    )


@pytest.mark.long
def test_an_equal_model_is_rarely_called_better():
    rng, better = np.random.default_rng(0), []
    for _ in range(200):
        truth, eases = scene(rng, 1000, 1)
        first, second = (EvaluationResult(truth, detect(rng, truth, eases), RULE) for _ in range(2))
        better.append(Comparison.from_results(first, second, 200).better == "second")
    print(f"called better {np.mean(better):.1%}")
    assert np.mean(better) <= 0.05
