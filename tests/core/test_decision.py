import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from threatscope.config.package import Package
from threatscope.core.decision import ALARM, REVIEW, DecisionRule, decide
from threatscope.evaluation.matches import Matches
from threatscope.packaging.calibration import choose_thresholds

from builders import in_memory, predicted

CLASSES = ["person", "gun", "knife"]
RULE = DecisionRule(alarm={"gun": 0.5, "knife": 0.75}, review={"gun": 0.25, "knife": 0.5})
boxes = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0.1, 0.25, 0.4, 0.5, 0.75, 1.0])), max_size=4)


def naive(detections, referred):
    threats = [(CLASSES[class_id], score) for class_id, score in detections if class_id]
    if any(score >= RULE.alarm[name] for name, score in threats):
        return "alarm"
    return "review" if referred or any(score >= RULE.review[name] for name, score in threats) else "clear"


@given(st.lists(st.tuples(boxes, st.booleans()), min_size=1, max_size=6))
def test_scanning_and_evaluation_decide_as_a_plain_loop_does(images):
    wanted = [naive(*image) for image in images]
    for (detections, referred), decision in zip(images, wanted, strict=True):
        class_ids, scores = np.reshape(detections, (-1, 2)).T
        assert decide(RULE.box_levels(CLASSES, class_ids.astype(int), scores), ["blank"] * referred) == decision

    truth = in_memory([{"name": str(place)} for place in range(len(images))], classes=CLASSES, context=["person"])
    rows = [
        (str(place), CLASSES[class_id], score, 0, 0, 9, 9)
        for place, (detections, _) in enumerate(images)
        for class_id, score in detections
    ]
    referrals = {str(place): ["blank"] for place, (_, referred) in enumerate(images) if referred}
    matches = Matches(truth, predicted(rows), referrals)
    assert matches.apply_rule(RULE, ALARM).images.tolist() == [decision == "alarm" for decision in wanted]
    assert matches.apply_rule(RULE, REVIEW).images.tolist() == [decision != "clear" for decision in wanted]


def calibrated(referred, clean=True):
    """200 images with a false box each, at scores from 0.002 to 0.4. The referred ones have the lowest."""
    names = [str(place) for place in range(200)]
    labels = [(name, "gun", 500, 500, 600, 600) for name in (["armed"] if clean else [*names, "armed"])]
    truth = in_memory([{"name": name} for name in [*names, "armed"]], labels)
    predictions = predicted([(name, "gun", (1 + int(name)) / 500, 0, 0, 9, 9) for name in names])
    matches = Matches(truth, predictions, dict.fromkeys(names[:referred], ("unfamiliar",)))
    alarm, review = choose_thresholds(matches, Package())
    # The threshold goes halfway up to the next threat, so count what it could have allowed.
    highest_passed = 2 * review.thresholds["gun"] - 1
    return alarm, review, int((matches.scores > highest_passed + 1e-9).sum())


def test_referrals_are_paid_for_from_the_review_budget_alone():
    for clean in (True, False):
        (alarm, _, allowed), (same_alarm, review, fewer) = calibrated(0, clean), calibrated(12, clean)
        assert (same_alarm, fewer) == (alarm, allowed - 12)
        assert not any("checks" in note for note in review.notes)


def test_referrals_beyond_the_budget_are_said_and_what_alarms_is_still_reviewed():
    alarm, review, _ = calibrated(60)
    assert "refer 60 of 200 validation cases" in review.notes[0]
    assert review.thresholds["gun"] <= alarm.thresholds["gun"]


def test_a_threat_in_a_referred_image_is_caught_at_review_only():
    truth = in_memory([{"name": "a"}, {"name": "b"}], [(name, "gun", 0, 0, 9, 9) for name in "ab"])
    matches = Matches(truth, predicted([]), {"a": ["opaque"]})
    assert matches.apply_rule(RULE, REVIEW).threats.tolist() == [True, False]
    assert not matches.apply_rule(RULE, ALARM).threats.any()
    assert matches.count_false_boxes(matches.apply_rule(RULE, REVIEW)) == 1
