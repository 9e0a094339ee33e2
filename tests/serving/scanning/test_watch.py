import csv
import io
import json
import logging
import os
import shutil
import signal
import threading
from itertools import count

import boto3
import pytest
from pycocotools.coco import COCO

from threatscope.core.errors import ImageError, ThreatscopeError, UsageError
from threatscope.serving.decision_log.files import default_folder
from threatscope.serving.decision_log.search import Query, find_entries
from threatscope.serving.scanning import watching
from threatscope.serving.scanning.change_tracking import ChangeTracker, close_held_file
from threatscope.serving.scanning.sources import list_source
from threatscope.serving.scanning.watching import Watch

from builders import encoded, picture
from projects import started, wait_for

FIRST, SECOND = (encoded(picture(seed), "BMP") for seed in (0, 1))  # Of one size.


class Listings:
    """Lists a real source, with a clock that the test moves."""

    def __init__(self, source, slots=8):
        self.ready, self.now, self.slots = [], 0, threading.Semaphore(slots)
        self.tracker = ChangeTracker(str(source), self.ready.append, self.slots)

    def after(self, *pauses):
        for seconds in pauses:
            self.now += seconds
            self.tracker.update(list_source(self.tracker.source), self.now)
        return self

    def taken(self):
        """Each item's name, with its content or the word "error"."""
        contents = []
        while self.ready:
            item = self.ready.pop(0)
            try:
                contents.append((item.name, item.read()))
            except ImageError:
                contents.append((item.name, "error"))
            close_held_file(item, self.slots)
        return contents


@pytest.fixture
def log(caplog):
    """The library's log, with its progress messages."""
    caplog.set_level(logging.INFO, logger="threatscope")
    return caplog


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def overwrite(path, content, in_place):
    """Leaves its size and its time as they were."""
    before = path.stat()
    written = path if in_place else path.with_name("new")
    # The kernel's clock for files moves in ticks of some milliseconds.
    wait_for(lambda: written.write_bytes(content) and written.stat().st_ctime != before.st_ctime, pause=0.002)
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
    written.replace(path)


def test_a_file_that_is_written_slowly_is_taken_once_and_whole(inbox, log):
    listings = Listings(inbox)
    with (inbox / "a.bmp").open("wb", buffering=0) as file:
        for start in range(0, len(FIRST), 500):
            file.write(FIRST[start : start + 500])
            assert listings.after(0.9).taken() == []
    assert listings.after(1, 1, 1).taken() == [("a.bmp", FIRST)]
    assert log.text.count("keeps changing") == 1


def test_a_file_that_is_filled_in_after_a_pause_is_taken_again(inbox):
    half = FIRST[:15000].ljust(len(FIRST), b"\0")
    (inbox / "a.bmp").write_bytes(FIRST[:14000].ljust(len(FIRST), b"\0"))
    listings = Listings(inbox).after(0)
    overwrite(inbox / "a.bmp", half, in_place=True)
    assert listings.after(0.5, 1).taken() == [("a.bmp", half)]
    overwrite(inbox / "a.bmp", FIRST, in_place=True)
    assert listings.after(1, 1).taken() == [("a.bmp", FIRST)]


@pytest.mark.parametrize(("slots", "outcome"), [(8, FIRST), (0, "error")], ids=["held", "not held"])
@pytest.mark.parametrize("seconds", [0, 1], ids=["before it settles", "while it waits its turn"])
def test_a_file_that_is_removed_is_scanned_or_reported(inbox, slots, outcome, seconds):
    (inbox / "a").write_bytes(FIRST)
    listings = Listings(inbox, slots).after(0, seconds)
    (inbox / "a").unlink()
    assert listings.after(0.1, 1, 1).taken() == [("a", outcome)]


def test_a_file_that_is_completed_and_removed_between_two_looks_is_scanned_whole(inbox):
    (inbox / "a.bmp").write_bytes(FIRST[:100])
    listings = Listings(inbox).after(0)
    (inbox / "a.bmp").write_bytes(FIRST)
    (inbox / "a.bmp").unlink()
    assert listings.after(0.1, 1).taken() == [("a.bmp", FIRST)]


@pytest.mark.parametrize("slots", [8, 0])
def test_a_file_that_is_renamed_into_place_is_taken_by_its_last_name(inbox, slots):
    (inbox / ".a.part").write_bytes(FIRST)
    listings = Listings(inbox, slots).after(0)
    (inbox / ".a.part").rename(inbox / "a.bmp")
    assert listings.after(0.1, 1, 1).taken() == [("a.bmp", FIRST)]
    assert sum(listings.slots.acquire(blocking=False) for _ in range(9)) == slots


def test_a_file_that_is_renamed_in_the_middle_of_a_look_is_no_error(inbox, monkeypatch):
    scandir = os.scandir

    def scandir_then_rename(folder):
        entries = list(scandir(folder))
        (inbox / "a.part").rename(inbox / "a.bmp")
        return entries

    (inbox / "a.part").write_bytes(FIRST)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir_then_rename)
        listings = Listings(inbox).after(0)
    assert listings.after(0.1, 1, 1).taken() == [("a.bmp", FIRST)]


@pytest.mark.parametrize("in_place", [False, True], ids=["by a rename", "in place"])
@pytest.mark.parametrize("stage", ["settling", "waiting", "scanned"])
def test_a_replacement_of_equal_size_and_time_is_taken_and_the_first_accounted_for(inbox, in_place, stage):
    (inbox / "a.bmp").write_bytes(FIRST)
    listings = Listings(inbox).after(0, 0 if stage == "settling" else 1)
    taken = listings.taken() if stage == "scanned" else []
    overwrite(inbox / "a.bmp", SECOND, in_place)
    first = "error" if in_place and stage != "scanned" else FIRST
    assert taken + listings.after(0.1, 1, 1).taken() == [("a.bmp", first), ("a.bmp", SECOND)]


@pytest.mark.parametrize("offset", [2000, 200_000, -100])
@pytest.mark.parametrize("growth", [b"", b"more"])
def test_an_image_that_is_overwritten_in_any_part_is_accounted_for(inbox, offset, growth):
    first = encoded(picture(0, (400, 400)), "BMP")
    second = first[:offset] + b"\1" * 30 + first[offset + 30 :] + growth
    (inbox / "a.bmp").write_bytes(first)
    listings = Listings(inbox).after(0)
    overwrite(inbox / "a.bmp", second, in_place=True)
    assert listings.after(0.5, 1).taken() == [("a.bmp", "error"), ("a.bmp", second)]


def test_a_writer_may_go_back_to_complete_a_header(inbox):
    (inbox / "a.bmp").write_bytes(FIRST[:2] + b"\xff" * 4 + FIRST[6:])
    listings = Listings(inbox).after(0)
    overwrite(inbox / "a.bmp", FIRST, in_place=True)
    assert listings.after(0.5, 1).taken() == [("a.bmp", FIRST)]


def test_other_files_are_counted_once_and_bad_links_reported_once(inbox, log):
    (inbox / "loop").symlink_to("loop")
    listings = Listings(inbox)
    for lines in range(1, 4):
        (inbox / "log.txt").write_text("line\n" * lines)
        listings.after(1, 1)
    (inbox / "a.bmp").write_bytes(FIRST)
    assert listings.after(1, 1).taken() == [("loop", "error"), ("a.bmp", FIRST)]
    assert log.text.count("log.txt") == 1


def test_a_folder_that_goes_is_an_error_and_is_watched_again_when_it_is_back(inbox, tmp_path, log):
    (inbox / "a.bmp").write_bytes(FIRST)
    listings = Listings(inbox).after(0, 1)
    assert listings.taken() == [("a.bmp", FIRST)]
    away = inbox.rename(tmp_path / "away")
    assert listings.after(1, 1, 1).taken() == [("", "error")]
    (away.rename(inbox) / "b.bmp").write_bytes(SECOND)
    assert listings.after(1, 1).taken() == [("b.bmp", SECOND)]
    assert "is being watched again" in log.text

    inbox.rename(away)
    shutil.copytree(away, inbox)
    assert listings.after(1, 1).taken() == [("a.bmp", FIRST), ("b.bmp", SECOND)]
    assert "was replaced" in log.text


def test_a_folder_that_falls_back_to_another_file_system_is_an_error(inbox):
    listings, mounted = Listings(inbox), list_source(str(inbox))
    mode, inode, device, *rest = mounted.folders[str(inbox)]
    mounted.folders[str(inbox)] = os.stat_result((mode, inode, device + 1, *rest))
    listings.tracker.update(mounted, 0)
    assert listings.after(1, 1).taken() == [("", "error")]


def test_objects_are_taken_as_they_arrive_and_none_stands_in_for_another(s3_server):
    client, listings = boto3.client("s3"), Listings("s3://watched/lane")
    with pytest.raises(ThreatscopeError, match="cannot be watched"), Watch(["s3://watched/lane"]):
        pass
    assert listings.after(1, 1).taken() == [("", "error")]
    client.create_bucket(Bucket="watched")
    for content in (FIRST, SECOND):
        client.put_object(Bucket="watched", Key="lane/a.bmp", Body=content)
        listings.after(1)
    client.put_object(Bucket="watched", Key="lane/b", Body=FIRST)
    assert listings.after(1, 1).taken() == [("a.bmp", "error"), ("a.bmp", SECOND), ("b", FIRST)]


def test_files_are_seen_while_nothing_is_taken_and_reported_at_the_end(inbox, monkeypatch):
    listings = []
    monkeypatch.setattr(watching, "list_source", lambda source: listings.append(source) or list_source(source))
    with pytest.raises(UsageError, match="no folder"):
        Watch([str(inbox / "none")])
    with Watch([str(inbox)]) as watch:
        (inbox / "brief.bmp").write_bytes(FIRST)
        (inbox / "notes.txt").write_text("notes")
        before = len(listings)
        wait_for(lambda: len(listings) >= before + 2)
        (inbox / "brief.bmp").unlink()
        assert [(item.name, item.problem) for item in watch.stop()] == [("brief.bmp", watching.NOT_SCANNED)]


def test_a_source_that_hangs_is_an_error_and_a_fault_in_looking_ends_the_watch(inbox, monkeypatch):
    answer, calls = threading.Event(), count()

    def hanging(source):
        if next(calls):
            answer.wait()
            raise MemoryError
        return list_source(source)

    monkeypatch.setattr(watching, "list_source", hanging)
    monkeypatch.setattr(watching, "SILENT_SECONDS", 0)
    with Watch([str(inbox)]) as watch:
        wait_for(watch.next_batch)
        (item,) = watch.next_batch()
        assert "stopped answering" in item.problem
        watch.finish_oldest()
        answer.set()
        with pytest.raises(MemoryError):
            wait_for(watch.next_batch)


def test_a_kill_loses_nothing_and_a_restart_erases_nothing(bundle, bags, inbox, tmp_path, monkeypatch):
    monkeypatch.setenv("THREATSCOPE_LOG", str(tmp_path / "log"))

    def decisions():
        lines = (tmp_path / "process.log").read_text().splitlines(keepends=True)
        return [json.loads(line)["decision"] for line in lines if line.startswith("{") and line.endswith("\n")]

    def stored():
        rows = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
        coco = COCO(tmp_path / "out.json")
        return {row["source"] for row in rows}, [image["file_name"] for image in coco.imgs.values()], len(coco.anns)

    armed = bags["alarm"][0]
    outputs = ["--csv", "out.csv", "--coco", "out.json", "--review", "review"]
    arguments = ["threatscope", "scan", bundle, "inbox", "--watch", "--json", *outputs]
    shutil.copyfile(armed.source, inbox / "a.jpg")
    shutil.copyfile(armed.source, inbox / "b.jpg")
    with started(tmp_path, *arguments) as process:
        wait_for(lambda: len(decisions()) == 2)
        process.kill()
    names = ["inbox/a.jpg", "inbox/b.jpg"]
    assert stored() == (set(names), names, 2 * len(armed.detections))

    (inbox / "a.jpg").unlink()
    with started(tmp_path, *arguments) as process:
        wait_for(lambda: len(decisions()) == 3)
        shutil.copyfile(bags["clear"][0].source, inbox / "c.jpg")
        wait_for(lambda: len(decisions()) == 4)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    names.append("inbox/c.jpg")
    assert decisions() == ["alarm", "alarm", "alarm", "clear"]
    assert stored() == (set(names), names, 2 * len(armed.detections))
    assert len(list((tmp_path / "review" / "images" / "default").iterdir())) == 2
    logged = [(entry["source"], entry["decision"]) for entry in find_entries(default_folder(), Query())]
    assert logged == list(zip([names[0], names[1], *names[1:]], decisions(), strict=True))
