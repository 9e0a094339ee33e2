"""The chain of entries and what it adds up to, without a store."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.errors import ThreatscopeError
from threatscope.release.audit_log import history
from threatscope.release.audit_log.entries import DamagedRecord, Entry, covers, most_complete
from threatscope.release.audit_log.folder_copy import RecordFolder


def chain(*steps, start=()):
    """A step is an action and a letter for its bundle, as `promote a`."""
    entries = list(start)
    for step in steps:
        action, bundle = step.split()
        entry = Entry(model="m", action=action, version=ord(bundle), bundle_sha256=bundle, who="test")
        entries.append(entry.chained_after(entries))
    return entries


def bundles(entries):
    return "".join(entry.bundle_sha256 for entry in entries if entry)


@given(st.text(), st.floats(), st.integers(-(2**53), 2**53))
def test_an_entry_reads_back_with_the_hash_that_the_manual_describes(reason, figure, count):
    figures = {"pd": figure, reason: [count]}
    entry = Entry(model="m", action="refused", who="é", reason=reason, figures=figures).chained_after([])
    assert Entry.decode(entry.encode(), "it") == entry
    fields = json.loads(entry.encode())
    stated = fields.pop("sha256")
    assert stated == hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    for encoding in ("utf-8-sig", "utf-16"):
        assert Entry.decode(json.dumps(entry.as_json(), indent=8).encode(encoding), "it") == entry


@given(st.data())
def test_a_changed_byte_is_noticed_or_changes_nothing(data):
    (entry,) = chain("promote a")
    content = bytearray(entry.encode())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert Entry.decode(bytes(content), "it") == entry
    except ThreatscopeError:
        return


def test_a_folder_refuses_another_models_record_and_a_newer_format(tmp_path):
    RecordFolder(tmp_path, "m").write(chain("promote a"))
    with pytest.raises(DamagedRecord, match="record of m, not of other"):
        RecordFolder(tmp_path, "other").read()
    (tmp_path / "000002.json").write_text('{"format": 3}')
    with pytest.raises(ThreatscopeError, match="Upgrade threatscope"):
        RecordFolder(tmp_path, "m").read()


def test_the_longest_copy_is_the_record_unless_copies_have_forked():
    start = chain("promote a")
    ours, theirs = chain("promote b", "rollback a", start=start), chain("promote c", start=start)
    assert most_complete([[], start, ours, ours[:2]]) == ours
    assert most_complete([start, ours, theirs]) is None
    merge = Entry(model="m", action="merged", who="test", set_aside=[entry.as_json() for entry in ours[1:]])
    merged = [*theirs, merge.chained_after(theirs)]
    assert most_complete([ours, ours[:2], merged]) == merged
    assert not covers(merged, chain("promote d", start=ours))


@pytest.mark.parametrize(
    ("steps", "champion", "way_back", "rivals", "ungated"),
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
def test_what_a_record_adds_up_to(steps, champion, way_back, rivals, ungated):
    entries = chain(*steps.split(", "))
    assert bundles([history.champion(entries)]) == champion
    assert bundles([history.rollback_target(entries)]) == way_back
    assert bundles(history.champions_to_compare(entries, "z")) == rivals
    assert bundles(history.champions_to_compare(entries, champion)) == rivals[1:]
    assert history.is_ungated(entries) == ungated


def test_a_champion_by_override_still_has_the_rivals_that_it_was_overridden_against():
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
