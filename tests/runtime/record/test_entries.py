"""The chain of entries: its hashes, its files, and copies that differ."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from threatscope.core.errors import ThreatscopeError
from threatscope.release.audit_log.folder_copy import RecordFolder
from threatscope.runtime.record.entries import DamagedRecord, Entry, covers, most_complete

from chains import chain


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
