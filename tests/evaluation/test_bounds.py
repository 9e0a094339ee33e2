"""The confidence bounds, against SciPy, plain random draws and exact sums over all outcomes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks.gate import worst_false_pass_rate
from benchmarks.simulated import SimulatedTestSet
from threatscope.evaluation.bounded_metrics import BoundedMetrics
from threatscope.evaluation.bounds import BootstrapEstimate, EventRate, Rate, Ties
from threatscope.evaluation.comparison import Comparison
from threatscope.evaluation.result import MetricKey


def untied(count):
    return Ties(np.arange(count), np.arange(count))


@settings(max_examples=40)
@given(st.integers(1, 3000), st.floats(0, 1), st.sampled_from([0.5, 0.9, 0.95, 0.999]))
def test_one_rate_of_independent_trials_gets_clopper_and_pearsons_bounds(total, share, confidence):
    count = round(share * total)
    rate = Rate((np.arange(total) < count).astype(float), untied(total))
    low = stats.binomtest(count, total, alternative="greater").proportion_ci(confidence).low
    high = stats.binomtest(count, total, alternative="less").proportion_ci(confidence).high
    assert (rate.lower(confidence), rate.upper(confidence)) == pytest.approx((low, high), abs=1e-5)


def test_a_tied_change_agrees_with_plain_random_weights():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 8, 40)
    groups = np.arange(40).repeat(sizes)
    changes = rng.choice([-1.0, 0.0, 1.0], len(groups), p=[0.15, 0.75, 0.1])
    unseen = (sizes**2).sum() / sizes.sum()
    weights = rng.dirichlet(np.ones(41), 100_000)
    draws = weights @ [*np.bincount(groups, changes), -unseen] / (weights @ [*sizes, unseen])
    change = Rate(changes, Ties(groups, groups), lowest=-1)
    assert change.lower(0.95) == pytest.approx(np.quantile(draws, 0.05), abs=1e-3)


@pytest.mark.parametrize("threats", [20, 100])
def test_bounds_do_not_collapse_when_two_models_never_disagree(threats):
    unseen_loss = 1 - 0.05 ** (1 / threats)  # The largest loss that leaves no trace in 5% of test sets.
    for change in (
        Rate(np.zeros(threats), untied(threats), lowest=-1),
        BootstrapEstimate(0.0, lambda: np.zeros(200), untied(threats), 1 / threats, lowest=-1),
    ):
        assert (change.lower(0.95), change.upper(0.95)) == pytest.approx((-unseen_loss, unseen_loss), abs=1e-6)


def test_compare_does_not_claim_that_two_models_are_exactly_alike():
    evaluation = SimulatedTestSet(np.repeat("gun", 20)).evaluate(np.full(20, 0.9))
    for key in (MetricKey("pd"), MetricKey("map50"), MetricKey("pd", "class", "gun")):
        interval = Comparison.from_results(evaluation, evaluation, 200).differences[key].interval()
        assert interval == pytest.approx([-0.168, 0.168], abs=1e-3)


@pytest.mark.parametrize("ties", [{"per_image": 5}, {"per_unit": 5}, {"per_group": 5}], ids=str)
def test_five_tied_threats_that_are_all_caught_count_as_one(ties):
    evaluation = SimulatedTestSet(np.repeat("gun", 150), **ties).evaluate(np.full(150, 0.9))
    for metric in ("pd", "map50"):
        assert BoundedMetrics(evaluation, 200).estimate(MetricKey(metric)).lower(0.95) == pytest.approx(
            0.05 ** (1 / 30), abs=1e-6
        )


def test_the_bounds_of_map50_do_not_let_interpolation_hide_a_confident_false_box():
    evaluation = SimulatedTestSet(np.repeat("gun", 2)).evaluate(np.array([0.8, 0.7]), clean_scores=[0.9])
    map50 = BoundedMetrics(evaluation, 200).estimate(MetricKey("map50"))
    # Precision is 1/2 at the first hit and 2/3 at the second. Interpolation makes both 2/3.
    assert (map50.value, map50.value - map50.offset) == pytest.approx((2 / 3, (51 / 2 + 50 * 2 / 3) / 101))


def test_with_several_classes_the_unseen_error_is_a_wrong_class_which_costs_twice():
    evaluation = SimulatedTestSet(np.resize(["gun", "knife"], 100)).evaluate(np.full(100, 0.9))
    assert BoundedMetrics(evaluation, 200).estimate(MetricKey("map50")).lower(0.95) == pytest.approx(
        0.05 ** (1 / 50), abs=1e-6
    )


def test_a_scale_gives_the_bound_of_a_larger_test_set():
    changes = np.repeat([-1.0, 1.0, 0.0], [4, 3, 43])
    tripled = Rate(np.tile(changes, 3), untied(150), lowest=-1)
    assert Rate(changes, untied(50), lowest=-1).lower(0.95, scale=3) == pytest.approx(tripled.lower(0.95), abs=1e-7)


def test_false_boxes_get_poissons_bounds():
    rate = EventRate(12, 100)
    assert stats.poisson.sf(11, 100 * rate.lower(0.95)) == pytest.approx(0.05)
    assert stats.poisson.cdf(12, 100 * rate.upper(0.95)) == pytest.approx(0.05)


@pytest.mark.parametrize(("threats", "tied"), [(20, 1), (50, 1), (100, 1), (300, 1), (1000, 1), (100, 5), (300, 5)])
def test_a_model_worse_than_the_margin_passes_in_at_most_5_percent_whatever_its_pd_and_correlation(threats, tied):
    assert 0.03 < worst_false_pass_rate(threats, tied) <= 0.05


@pytest.mark.long
def test_that_holds_at_every_size_up_to_200():
    assert max(map(worst_false_pass_rate, range(20, 201))) <= 0.05
