"""What a record's entries add up to."""

import pytest

from threatscope.runtime.record import history
from threatscope.runtime.record.entries import Entry

from chains import chain


def bundles(entries):
    return "".join(entry.bundle_sha256 for entry in entries if entry)


@pytest.mark.parametrize(
    ("steps", "champion", "rollback_target", "compared", "ungated"),
    [
        ("refused a, requested a", "", "", "", False),
        ("promote a, refused b, requested b", "a", "", "a", False),
        ("promote a, promote b, promote c", "c", "b", "cba", False),
        ("promote a, promote b, promote c, rollback b", "b", "a", "ba", False),
        ("promote a, promote b, rollback a, promote c", "c", "a", "ca", False),
        ("promote a, promote b, promote a", "a", "b", "ab", False),
        ("promote a, override b, promote c", "c", "b", "cb", False),
        ("promote a, override b, rollback a", "a", "", "a", False),
        ("promote a, moved b", "b", "a", "ba", True),
        ("promote a, moved b, promote c", "c", "a", "cba", False),
        ("moved a, promote b", "b", "", "ba", False),
        ("promote a, moved b, promote b", "b", "a", "ba", False),
        # Rollbacks of format 1: to a version that an alias had put into service, and to one registered anew.
        ("moved a, promote b, rollback a", "a", "", "a", True),
        ("promote a, promote b, rollback c", "c", "a", "ca", True),
    ],
)
def test_what_a_record_adds_up_to(steps, champion, rollback_target, compared, ungated):
    entries = chain(*steps.split(", "))
    assert bundles([history.champion(entries)]) == champion
    assert bundles([history.rollback_target(entries)]) == rollback_target
    assert bundles(history.champions_to_compare(entries, "z")) == compared
    assert bundles(history.champions_to_compare(entries, champion)) == compared[1:]
    assert history.is_ungated(entries) == ungated


def test_a_champion_by_override_is_still_compared_with_those_that_it_was_overridden_against():
    entries = chain("promote a", "promote b", "override c")
    assert (
        bundles(history.champions_to_compare(entries, "c")),
        bundles(history.champions_to_compare(entries, "z")),
    ) == ("ba", "c")


def test_a_withdrawal_lasts_until_the_version_returns_and_is_remembered_after():
    entries = chain("promote a", "promote b", "rollback a", "refused b", "promote c")
    assert [history.current_withdrawal(entries, bundle) for bundle in "abc"] == [None, entries[2], None]
    entries = chain("promote b", "promote d", start=entries)
    assert (history.current_withdrawal(entries, "b"), history.withdrawals(entries, "b")) == (None, [entries[2]])


def test_every_scored_verdict_is_a_use_of_the_test_set_whatever_its_hash_and_no_other_displaces_one():
    entries = []
    for facts in ({"format": 1}, {"figures": {}, "test_sha256": "old"}, {"figures": {}, "test_sha256": "grown"}, {}):
        entries.append(
            Entry(model="m", action="refused", bundle_sha256="a", who="test", **facts).chained_after(entries)
        )
    assert (history.uses_of_test_set(entries), history.last_verdict(entries, "a")) == (3, entries[2])


@pytest.mark.parametrize(
    ("steps", "request_"),
    [
        ("requested a", "a"),
        ("requested a, refused b", "a"),
        ("requested a, requested b", "b"),
        ("requested a, refused a", ""),
        ("refused a, requested a", "a"),
        ("promote b, promote c, requested a, rollback b", ""),
    ],
)
def test_a_request_is_open_until_it_is_judged_or_overtaken(steps, request_):
    assert bundles([history.open_request(chain(*steps.split(", ")))]) == request_
