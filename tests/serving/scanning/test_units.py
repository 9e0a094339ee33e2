import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from threatscope.core.results import Result
from threatscope.core.units import ViewCount
from threatscope.serving.decision_log.entries import Origin
from threatscope.serving.scanning.units import UnitGatherer, UnitNames, UnitOptions, View

from projects import started, wait_for

PATTERN = r"(.+)_(?P<view>top|side)"


def view(name, decision="clear", content=None):
    return View(name, Result(name, decision, []), Origin(content or name, "gema/1", "hash"))


def said(units):
    return [(unit.result.unit, unit.result.decision, *unit.result.reasons) for unit in units]


def watching(views=2):
    return UnitGatherer(UnitOptions(UnitNames(PATTERN), wait_seconds=5), views and ViewCount.exactly(views))


def test_a_unit_is_not_cleared_while_a_further_file_of_it_may_be_in_the_queue():
    gatherer = UnitGatherer(UnitOptions(UnitNames("(.)_")), ViewCount.exactly(2))
    for name in ("a_1", "a_2", "b_1", "b_2"):
        assert gatherer.add(view(name), 0) + gatherer.take_overdue(1) == []
    gatherer.add(view("a_3", "alarm"), 1)
    assert said(gatherer.take_overdue(3)) == [("a", "alarm", "extra-view"), ("b", "clear")]


def test_a_late_view_does_not_complete_the_next_bag_of_its_name():
    gatherer = watching()
    gatherer.add(view("a_top"), 0)
    gatherer.take_overdue(5)
    gatherer.add(view("a_side"), 6)
    gatherer.add(view("a_top", content="the next bag"), 7)
    assert said(gatherer.take_overdue(7, is_idle=True)) == [("a", "review", "late-view")]


@pytest.mark.parametrize(("pattern", "second"), [(PATTERN, "a_top (1).jpg"), ("(.)_", "a_top.png")])
def test_a_view_that_is_saved_twice_is_one(pattern, second):
    gatherer = UnitGatherer(UnitOptions(UnitNames(pattern)), ViewCount.exactly(2), ["a_top.jpg", second])
    assert said(gatherer.add(view("a_top.jpg"), 0) + gatherer.add(view(second), 0)) == [("a", "review", "missing-view")]


def test_a_watch_decides_a_whole_unit_at_once_and_another_after_its_wait():
    gatherer = watching()
    assert gatherer.add(view("a_top"), 0) == gatherer.add(view("b_top"), 1) == []
    assert said(gatherer.add(view("b_side"), 2) + gatherer.take_overdue(2, is_idle=True)) == [("b", "clear")]
    assert gatherer.take_overdue(4.9) == []
    assert said(gatherer.take_overdue(5)) == [("a", "review", "missing-view")]


@pytest.mark.parametrize("views", [2, None])
@pytest.mark.parametrize(("first", "then"), [("alarm", "alarm"), ("clear", "review")])
def test_a_late_view_never_clears_its_unit(views, first, then):
    gatherer = watching(views)
    gatherer.add(view("a_top", first), 0)
    gatherer.take_overdue(5)
    assert said(gatherer.add(view("a_side"), 60) + gatherer.take_overdue(65)) == [("a", then, "late-view")]


def test_a_name_that_is_used_again_needs_all_its_views_again():
    gatherer = watching()
    decided = []
    for now, views in [(0, ["a_top alarm", "a_side"]), (9, ["a_top", "a_side"]), (20, ["a_top"])]:
        for each in views:
            gatherer.add(view(*each.split()), now)
        decided += gatherer.take_overdue(now + 5)
    assert said(decided) == [("a", "alarm"), ("a", "clear"), ("a", "review", "late-view")]


def test_a_copy_or_a_new_version_of_a_view_is_no_second_view_and_hides_no_threat():
    gatherer = watching()
    for each in (
        view("a_top", "alarm", "1"),
        view("a_top", "clear", "2"),
        view("b_top"),
        view("b_side", content="b_top"),
    ):
        assert gatherer.add(each, 0) == []
    assert said(gatherer.take_overdue(5)) == [("a", "alarm", "missing-view"), ("b", "review", "missing-view")]


def test_a_watch_that_ends_clears_no_waiting_unit():
    gatherer = watching(None)
    gatherer.add(view("a_top"), 0)
    assert said(gatherer.take_rest()) == [("a", "review", "missing-view")]


@pytest.mark.parametrize(
    ("pattern", "path", "unit"),
    [(PATTERN, "day/a_top.png", "a"), (r"(.+)/", "day/a/top.png", "day/a"), (r"(x)?a", "a.png", None)],
)
def test_a_pattern_sees_the_folders_only_if_it_has_a_slash(pattern, path, unit):
    assert UnitNames(pattern).of_path(path) == unit


@pytest.fixture
def inbox(bags, tmp_path):
    (tmp_path / "inbox").mkdir()
    clear = [result.source for result in bags["clear"]]
    files = {"a_side": clear[0], "a_top": clear[1], "b_side": clear[2], "b_top": bags["alarm"][0].source}
    for name, source in (files | {"c_top": clear[0], "d_top": clear[0], "stray": clear[0]}).items():
        shutil.copyfile(source, tmp_path / "inbox" / f"{name}.jpg")
    (tmp_path / "inbox" / "d_side.jpg").write_bytes(b"\xff\xd8\xff cut short")
    return tmp_path / "inbox"


EXPECTED = {
    "a": ["clear", 2],
    "b": ["alarm", 2],
    "c": ["review", 1, "missing-view"],
    "d": ["review", 2, "unreadable-view"],
    "stray.jpg": ["review", 1, "no-unit"],
}


def by_unit(lines):
    return {line["unit"].split("/")[-1]: [line["decision"], len(line["images"]), *line["reasons"]] for line in lines}


def test_scan_gives_a_line_for_each_unit_as_python_does(scan, cli, bundle, detector, inbox):
    done = scan(inbox, "--unit", PATTERN, "--views", 2)
    assert (done.status, len(done.results), by_unit(done.results)) == (1, 5, EXPECTED)
    in_python = [detector.scan_unit(sorted(inbox.glob(f"{name}_*")), name, views=2).as_json() for name in "abcd"]
    assert by_unit(in_python).items() <= EXPECTED.items()
    lines = cli("scan", bundle, inbox / "b_side.jpg", inbox / "b_top.jpg", "--unit", PATTERN).out.splitlines()
    assert [line[:9] for line in lines] == ["alarm   b", "  clear  ", "  alarm  "]


def test_a_watch_gives_the_same_lines(bundle, inbox, tmp_path):
    def lines():
        printed = (tmp_path / "process.log").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in printed if line.startswith("{") and line.endswith("\n")]

    options = ["--watch", "--json", "--unit", PATTERN, "--views", 2, "--unit-wait", 0.5]
    with started(tmp_path, "threatscope", "scan", bundle, inbox, *options) as process:
        wait_for(lambda: len(lines()) == 5)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 1
    assert by_unit(lines()) == EXPECTED


def test_python_takes_any_form_of_view_and_knows_one_that_comes_twice(detector, bags):
    paths = [result.source for result in bags["clear"][:2]]
    arrays = [np.array(Image.open(path)) for path in paths]
    for whole in (paths, arrays, np.stack(arrays), iter(arrays)):
        assert detector.scan_unit(whole, views=2).decision == "clear"
    for partial in (paths[0], arrays[0], [paths[0]] * 2, [arrays[0], arrays[0].copy()]):
        assert detector.scan_unit(partial, views=2).reasons == ["missing-view"]
    assert detector.scan_unit([]).decision == "error"


@pytest.mark.parametrize(
    "options", [["--unit", "("], ["--unit", "bag"], ["--views", 2], ["--unit-wait", 0], ["--unit", "dicos"]]
)
def test_options_that_cannot_form_units_are_refused(scan, inbox, options):
    assert scan(inbox, *options).status == 2


@pytest.mark.parametrize(
    ("files", "statuses"), [("a_*", [0, 0, 0]), ("c_*", [0, 0, 1]), ("b_*", [0, 1, 1]), ("d_*", [1, 1, 1])]
)
def test_fail_on_sets_the_exit_status(scan, inbox, files, statuses):
    arguments = [*inbox.glob(files), "--unit", PATTERN, "--views", 2, "--fail-on"]
    assert [scan(*arguments, level).status for level in ("error", "alarm", "review")] == statuses
