"""What the gate must refuse, and what it must let through, on predictions made to order."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from benchmarks import gate as simulation
from benchmarks.simulated import SimulatedTestSet
from threatscope.config.gate import Gate
from threatscope.config.package import Package
from threatscope.core.errors import ThreatscopeError
from threatscope.evaluation.result import EvaluationResult
from threatscope.release.gate import preconditions
from threatscope.release.gate.gate import Champion, run_gate
from threatscope.release.gate.result import Check, GateResult

from builders import in_memory

CAUGHT, REVIEWED, MISSED = 0.9, 0.4, 0.0


def world(clean=100, ties=None, **classes):
    return SimulatedTestSet(np.repeat(list(classes), list(classes.values())), clean, **(ties or {}))


def scores(test, missed=(), reviewed=()):
    """Every threat is caught, but for those at these places."""
    result = np.full(len(test.classes), CAUGHT)
    result[list(reviewed)] = REVIEWED
    result[list(missed)] = MISSED
    return result


def model(test, missed=(), reviewed=(), **more):
    return test.evaluate(scores(test, missed, reviewed), **more)


def judged(test, candidate, champion=None, earlier=(), criteria=None, points=None, **more):
    return run_gate(
        candidate,
        points or test.points(),
        Gate.parse(criteria or {}, "test"),
        champion=champion and Champion("champion", champion),
        earlier=[Champion(f"m/{number}", evaluation) for number, evaluation in enumerate(earlier, 1)],
        resamples=200,
        **more,
    )


def blockers(judgement):
    return {check.name: check.result for check in judgement.checks if check.blocks}


def check_named(judgement, name):
    (check,) = [check for check in judgement.checks if check.name == name]
    return check


@pytest.mark.parametrize(
    ("guns", "lost", "result"), [(19, 19, "fail"), (30, 7, "fail"), (19, 1, "inconclusive"), (1, 1, "inconclusive")]
)
def test_a_class_that_falls_by_more_than_its_margin_never_passes_however_thin(guns, lost, result):
    test = world(gun=guns, knife=600)
    no_floors = {"floors": {"map50": 0, "pd": 0}}
    judgement = judged(test, model(test, reviewed=range(lost)), model(test), criteria=no_floors)
    assert (judgement.verdict, blockers(judgement)) == (result, {"Pd on class gun": result})


@pytest.mark.parametrize("guns", [1, 19, 30])
def test_a_thin_class_that_does_not_fall_lets_the_model_pass(guns):
    test = world(gun=guns, knife=200)
    judgement = judged(test, model(test), model(test))
    assert judgement.verdict == "pass"
    assert check_named(judgement, "Pd on class gun").result == ("pass" if guns >= 20 else "unjudged")
    assert "Too rare to count in the bounds of mAP50: gun." in judgement.notes[0]


def test_a_rare_class_lowers_the_bound_of_map50_and_never_raises_it():
    test = world(gun=1, knife=100)
    gun_lost = judged(test, model(test, missed=[0]), criteria={"floors": {"map50": 0.1}})
    assert check_named(gun_lost, "floor on mAP50").reason.startswith("0.500 on 101 threats (at least 0.485)")
    assert check_named(gun_lost, "floor on Pd for class gun").reason.startswith("0.0% on 1 threat,")
    gun_gained = judged(test, model(test, missed=range(1, 11)), model(test, missed=[0]))
    assert blockers(gun_gained)["mAP50 against the champion"] == "inconclusive"


def test_a_fall_of_exactly_the_margin_is_within_it():
    test = world(gun=20, knife=300)
    assert judged(test, model(test, reviewed=[0]), model(test)).verdict == "pass"


def test_a_slice_that_falls_blocks_a_model_that_is_better_overall():
    test = world(gun=400, ties={"scanners": 4})
    champion = model(test, reviewed=[place for place in range(80) if place % 4])
    judgement = judged(test, model(test, reviewed=range(0, 48, 4)), champion)
    assert blockers(judgement) == {"Pd on slice scanner=s0": "fail"}


def test_a_first_model_must_reach_the_floors_on_every_class_and_slice():
    test = world(gun=19, knife=300, scissors=300)
    assert blockers(judged(test, model(test, reviewed=range(19)))) == {"floor on Pd for class gun": "fail"}
    test = world(gun=200, ties={"scanners": 4})
    judgement = judged(test, model(test, reviewed=range(16, 200, 4)))
    assert blockers(judgement) == {"floor on Pd for slice scanner=s0": "fail"}
    assert check_named(judgement, "floor on Pd for slice scanner=s0").reason.startswith("8.0% on 50 threats")


def test_a_thin_class_under_its_floor_blocks_on_pd_and_on_map50_only_beyond_chance():
    test = world(gun=2, knife=150, scissors=150)
    assert blockers(judged(test, model(test, missed=[0, 1]))) == {"floor on Pd for class gun": "inconclusive"}
    test = world(gun=10, knife=150, scissors=150)
    called_knives = np.where(test.classes == "gun", "knife", test.classes)
    assert blockers(judged(test, model(test, named=called_knives))) == {"floor on mAP50 for class gun": "fail"}


@pytest.mark.parametrize(
    ("floors", "expected"),
    [
        ({}, {}),
        ({"classes": {"pd": 0.85}}, {"floor on Pd for class gun": "inconclusive"}),
        ({"slices": 0.99}, {"floor on Pd for slice scanner=s0": "fail"}),
        ({"named": {"GUN": 0.95}}, {"floor on Pd for class gun": "fail"}),
        ({"named": {"gun": 0.75}}, {"floor on Pd for class gun": "inconclusive"}),  # Reached, but not proven.
        ({"named": {"gun": {"pd_review": 0.9}}}, {}),
        ({"named": {"Scanner = S0": {"pd": 0.99}}}, {"floor on Pd for slice scanner=s0": "fail"}),
        ({"pd": 0.85, "named": {"gun": 0.8}}, {}),
    ],
    ids=str,
)
def test_floors_by_kind_and_by_name(floors, expected):
    test = world(gun=50, knife=150, ties={"scanners": 2})
    assert blockers(judged(test, model(test, reviewed=range(0, 20, 2)), criteria={"floors": floors})) == expected


def test_floors_on_units():
    test = world(gun=400, ties={"per_unit": 4})
    candidate = model(test, reviewed=range(80))
    assert check_named(judged(test, candidate), "floor on Pd by unit").reason.startswith("80.0% on 100 units")
    criteria = {"floors": {"units": {"pd": 0.9, "pd_review": 0.9}}}
    assert blockers(judged(test, candidate, criteria=criteria)) == {"floor on Pd by unit": "fail"}


def test_an_overall_floor_must_be_proven():
    test = world(gun=20)
    assert blockers(judged(test, model(test, reviewed=range(9)))) == {"floor on Pd": "inconclusive"}
    test = world(gun=19)
    judgement = judged(test, model(test))
    assert (blockers(judgement), judgement.more_threats_needed) == ({"size of the test set": "inconclusive"}, 1)


@pytest.mark.parametrize("setting", ["floors", "margins"])
@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"Pistol": 0.1}, "named has Pistol.* gun, scanner=s0, scanner=s1"),
        ({"scanner=S9": 0.1}, "named has scanner=s9"),
        ({"gun": 0.1, "Gun": 0.2}, "both 'gun' and 'Gun'"),
    ],
)
def test_a_name_that_means_nothing_is_an_error_even_without_a_champion(setting, named, message):
    test = world(gun=30, ties={"scanners": 2})
    with pytest.raises(ThreatscopeError, match=message):
        judged(test, model(test), criteria={setting: {"named": named}})


def test_a_margin_by_name_applies_whatever_its_letter_case():
    test = world(gun=400, ties={"scanners": 2})
    candidate, champion = model(test, reviewed=range(0, 12, 2)), model(test)
    assert judged(test, candidate, champion).verdict == "pass"
    judgement = judged(test, candidate, champion, criteria={"margins": {"named": {"scanner=S0": 0.01}}})
    assert blockers(judgement) == {"Pd on slice scanner=s0": "fail"}


def test_a_class_with_no_test_threat_is_listed_and_blocks_if_it_has_a_floor_by_name():
    test = world(gun=50)
    truth = replace(test.truth, info=test.truth.info.model_copy(update={"classes": ["gun", "bomb"]}))
    candidate = EvaluationResult(truth, test.predictions(scores(test)), model(test).rule)
    assert check_named(judged(test, candidate), "class bomb").result == "unjudged"
    judgement = judged(test, candidate, criteria={"floors": {"named": {"bomb": 0.5}}})
    assert blockers(judgement) == {"class bomb": "inconclusive"}


def test_a_model_that_clears_what_the_champion_sent_to_review_fails():
    test = world(gun=300)
    candidate = test.evaluate(np.where(np.arange(300) < 40, 0.2, scores(test, reviewed=range(100))))
    judgement = judged(test, candidate, model(test, reviewed=range(100)))
    assert blockers(judgement) == dict.fromkeys(
        ["Pd at review against the champion", "share stopped against the champion", "Pd at review on class gun"], "fail"
    )


@pytest.mark.parametrize("tie", ["per_image", "per_unit"])
def test_the_same_pd_spent_on_fewer_bags_fails(tie):
    test = world(gun=1000, ties={tie: 2})
    one_of_each_pair, whole_pairs = model(test, missed=range(0, 100, 2)), model(test, missed=range(50))
    judgement = judged(test, whole_pairs, one_of_each_pair, criteria={"margins": {"overall": 0.04}})
    assert blockers(judgement) == {"share stopped against the champion": "fail"}


def test_referrals_catch_threats_at_review_and_use_up_its_budget():
    test = world(gun=200)
    champion = model(test, reviewed=range(30))
    threats_referred = {f"{row}.png": ["opaque"] for row in range(30)}
    low_scores = np.where(np.arange(200) < 30, 0.1, CAUGHT)
    assert judged(test, test.evaluate(low_scores, referrals=threats_referred), champion).verdict == "pass"
    all_referred = {name: ["unfamiliar"] for name in test.truth.images["name"]}
    judgement = judged(test, test.evaluate(low_scores, referrals=all_referred), champion)
    assert blockers(judgement) == {"review budget": "fail"}


@pytest.mark.parametrize(("threats", "verdict"), [(20, "inconclusive"), (58, "inconclusive"), (59, "pass")])
def test_catching_the_same_few_threats_proves_nothing(threats, verdict):
    test = world(gun=threats)
    judgement = judged(test, model(test), model(test))
    assert judgement.verdict == verdict
    if verdict == "inconclusive":
        assert {"Pd against the champion", "mAP50 against the champion"} <= set(blockers(judgement))
        assert threats + judgement.more_threats_needed == 59  # 0.95 ** 59 is just under 5%.


def test_the_threats_that_it_asks_for_do_settle_the_verdict():
    def with_copies(copies):
        test = world(gun=50 * copies, clean=100)
        return judged(test, model(test, reviewed=range(0, 50 * copies, 50)), model(test))

    copies = 1 + -(-with_copies(1).more_threats_needed // 50)
    assert (with_copies(copies - 1).verdict, with_copies(copies).verdict) == ("inconclusive", "pass")


def test_the_threats_that_it_asks_for_must_settle_every_check_that_blocks():
    def needed(threats, clean):
        test = world(gun=threats, clean=clean)
        judgement = judged(test, model(test), model(test))
        return judgement.verdict, judgement.more_threats_needed

    assert needed(50, 3) == ("inconclusive", 284), "in this mix, 17 more clean images come with 284 threats"
    assert needed(334, 20) == ("pass", None)
    assert needed(50, 0) == ("inconclusive", None), "no number of threats brings a clean image"


def test_threats_lost_by_whole_groups_weigh_more_than_as_many_scattered_ones():
    test = world(gun=1000, ties={"per_group": 10})
    assert judged(test, model(test, reviewed=range(0, 1000, 50)), model(test)).verdict == "pass"
    judgement = judged(test, model(test, reviewed=range(20)), model(test))
    assert blockers(judgement) == {"Pd against the champion": "inconclusive"}


def test_a_few_large_groups_can_pass_and_the_judgement_says_what_that_leaves_open():
    test = world(gun=750, ties={"per_group": 25})
    judgement = judged(test, model(test), model(test))
    assert judgement.verdict == "pass"
    assert "come from 30 groups" in judgement.notes[0]
    assert "under 10% of them" in judgement.notes[0]


def test_twelve_small_steps_down_cannot_add_up():
    test = world(gun=1000)
    champions = [model(test, reviewed=range(50))]
    for step in range(1, 13):
        candidate = model(test, reviewed=range(50 + 35 * step))
        if step == 2:
            assert judged(test, candidate, champions[-1]).verdict == "pass", "each is within the margin of the last"
        last = judged(test, candidate, champions[-1], champions[:-1])
        if last.verdict == "pass":
            champions.append(candidate)
        if step == 2:
            assert blockers(last)["Pd against the earlier champion m/1"] == "fail"
    assert [champion.alarm.threats.mean() for champion in champions] == [0.95, 0.915]


def test_each_class_is_held_to_the_earlier_champion_that_was_best_on_it():
    test = world(gun=100, knife=500)
    best_on_guns, best_overall = model(test, reviewed=range(100, 115)), model(test, reviewed=range(3))
    judgement = judged(
        test, model(test, reviewed=range(7)), model(test, reviewed=range(4)), [best_on_guns, best_overall]
    )
    assert blockers(judgement) == {"Pd on class gun against the earlier champion m/1": "fail"}


@pytest.mark.parametrize(
    ("clean", "false_scores", "expected"),
    [
        (60, [CAUGHT] * 3, {}),
        (60, [CAUGHT] * 4, {"false-alarm budget": "inconclusive"}),
        (60, [CAUGHT] * 6, {"false-alarm budget": "inconclusive"}),
        (60, [CAUGHT] * 12, {"false-alarm budget": "fail"}),
        (60, [REVIEWED] * 13, {"review budget": "inconclusive"}),
        (5, [], {"false-alarm budget": "inconclusive", "review budget": "inconclusive"}),
        (0, [], {"false-alarm budget": "inconclusive", "review budget": "inconclusive"}),
    ],
)
def test_a_pfa_over_its_budget_or_unmeasured_never_passes(clean, false_scores, expected):
    test = world(gun=100, clean=clean)
    assert blockers(judged(test, model(test, clean_scores=false_scores))) == expected


def test_the_bound_that_is_shown_for_pfa_is_its_ceiling():
    test = world(gun=100, clean=60)
    reason = check_named(judged(test, model(test, clean_scores=[CAUGHT] * 6)), "false-alarm budget").reason
    assert reason.startswith("Pfa is 10.0% on 60 clean images (at most 18.8%), against a budget of 5.0%")


@pytest.mark.parametrize(("false", "expected"), [(10, {}), (11, {"false-alarm budget": "inconclusive"})])
def test_without_clean_images_the_budget_is_in_false_boxes(false, expected):
    test = world(gun=100, clean=0)
    boxes = test.predictions(scores(test))
    elsewhere = boxes.head(false).with_columns(pl.col("y1", "y2") + 500, score=0.6)
    candidate = EvaluationResult(test.truth, pl.concat([boxes, elsewhere]), model(test).rule)
    assert blockers(judged(test, candidate, points=test.points("false-boxes", (0.1, 0.5)))) == expected


def test_a_class_with_a_budget_of_its_own_must_keep_it():
    test = world(gun=50, knife=50, clean=200)
    candidate = model(test, clean_scores=[CAUGHT] * 8)  # Four guns and four knives.
    budgets = Package.parse({"alarm": {"pfa": 0.045, "pfa_by_class": {"gun": 0.005}}}, "test")
    assert blockers(judged(test, candidate, budgets=budgets)) == {"false-alarm budget of gun": "fail"}


def test_wrong_classes_fail_on_map50_though_pd_is_the_same():
    test = world(gun=150, knife=150)
    confused = np.where(np.arange(300) % 8, test.classes, test.classes[::-1])
    blocking = blockers(judged(test, model(test, named=confused), model(test)))
    assert blocking["mAP50 against the champion"] == "fail"
    assert all(name.startswith("mAP50") for name in blocking)


def test_a_judgement_is_plain_json_with_its_criteria_and_counts_other_checks():
    test = world(gun=100, ties={"scanners": 2})
    stale = Check("data validation", "fail", "it has changed")
    arguments = test, model(test, reviewed=[0]), model(test), [model(test)], {"floors": {"named": {"gun": 0.6}}}
    judgement = judged(*arguments, other_checks=[stale], test_set_uses=2)
    stored = json.loads(json.dumps(judgement.model_dump(mode="json"), allow_nan=False))
    assert GateResult.model_validate(stored) == judgement == judged(*arguments, other_checks=[stale], test_set_uses=2)
    assert (judgement.verdict, judgement.checks[0]) == ("fail", stale)
    assert Gate.parse(stored["criteria"], "stored").floors.named["gun"].pd == 0.6
    assert [(entry["name"], entry["role"]) for entry in stored["comparisons"]] == [
        ("champion", "champion"),
        ("m/1", "earlier"),
    ]
    pd = stored["comparisons"][0]["figures"][1]
    assert (pd["metric"], pd["champion"], pd["candidate"], pd["change"]) == ("pd", 1, 0.99, -0.01)
    assert "judgement number 3 on this test set" in judgement.notes[0]


def test_thresholds_chosen_for_a_looser_budget_than_todays_fail_at_either_decision():
    points = world(gun=1).points(budgets=(0.05, 0.3))
    assert [check.result for check in preconditions.check_budgets_are_current(points, Package())] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("tie", "result"),
    [({}, "pass"), ({"content": "old"}, "fail"), ({"copies": "c"}, "fail"), ({"group": "ann"}, "fail")],
)
def test_a_model_that_has_seen_a_test_image_is_found_out(tie, result):
    dataset = in_memory(
        [
            {"name": "old", "copies": "c", "group": "ann"},
            {"name": "new", "split": "test", "uses": 1, "copies": "c" if "content" in tie else "d"} | tie,
        ]
    )
    assert preconditions.check_no_leak("it", dataset.images.filter(pl.col("name") == "old"), dataset).result == result


@pytest.mark.long
def test_the_simulation_meets_its_targets():
    result = simulation.run()
    assert result["met"], result
