import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.results import Result
from threatscope.core.units import ViewCount, ViewMarks, decide_unit

TWO = ViewCount.exactly(2)


def image(decision, **fields):
    return Result("view", decision, [], "unreadable" if decision == "error" else None, **fields)


@pytest.mark.parametrize(
    ("decisions", "expected", "decision", "reasons"),
    [
        ("clear clear", TWO, "clear", []),
        ("clear review", TWO, "review", []),
        ("alarm clear", TWO, "alarm", []),
        ("clear error", TWO, "review", ["unreadable-view"]),
        ("error alarm", TWO, "alarm", ["unreadable-view"]),
        ("error error", TWO, "error", ["unreadable-view"]),
        ("clear", TWO, "review", ["missing-view"]),
        ("alarm", TWO, "alarm", ["missing-view"]),
        ("clear clear clear", TWO, "review", ["extra-view"]),
        ("clear clear clear", ViewCount(least=2, most=4), "clear", []),
        ("clear", None, "clear", []),
        ("", None, "error", ["missing-view"]),
    ],
)
def test_a_unit_has_its_worst_views_decision_and_is_referred_unless_whole(decisions, expected, decision, reasons):
    images = list(map(image, decisions.split()))
    result = decide_unit("bag", images, [ViewMarks()] * len(images), expected)
    assert (result.decision, result.reasons, bool(result.error)) == (decision, reasons, decision == "error")


@given(st.lists(st.sampled_from(["clear", "review", "alarm", "error"]), max_size=4), st.integers(0, 4))
def test_only_the_expected_views_all_clear_make_a_clear_unit(decisions, view_count):
    result = decide_unit("bag", list(map(image, decisions)), [ViewMarks()] * view_count, TWO)
    assert (result.decision == "clear") == (set(decisions) == {"clear"} and view_count == 2)
    assert (result.decision == "alarm") == ("alarm" in decisions)


def test_a_unit_carries_its_images_reasons_and_best_score():
    images = [image("review", reasons=["opaque"], score=0.1), image("clear", score=0.2), image("error")]
    said = decide_unit("bag", images, [ViewMarks()] * 3, None).as_json()
    assert (said["unit"], said["reasons"], said["score"]) == ("bag", ["opaque", "unreadable-view"], 0.2)
    assert said["images"] == [each.as_json() for each in images]


@pytest.mark.parametrize(
    ("first", "second", "reasons"),
    [
        (ViewMarks("a", "1", "7_top", "top", "7"), ViewMarks("b", "2", "7_side", "side", "7"), []),
        (ViewMarks("a", "", bag="7"), ViewMarks("b", "", bag=""), []),
        (ViewMarks("a"), ViewMarks("a"), ["missing-view"]),
        (ViewMarks("a", instance="1"), ViewMarks("b", instance="1"), ["missing-view"]),
        (ViewMarks("a", file="7_top"), ViewMarks("b", file="7_top"), ["missing-view"]),
        (ViewMarks("a", position="top"), ViewMarks("b", position="top"), ["missing-view"]),
        (ViewMarks("a", bag="7"), ViewMarks("b", bag="8"), ["mixed-views"]),
    ],
)
def test_two_images_are_a_whole_unit_only_if_they_are_two_views_of_one_bag(first, second, reasons):
    assert decide_unit("7", [image("clear")] * 2, [first, second], TWO).reasons == reasons
