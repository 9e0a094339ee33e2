import hashlib
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from threatscope.core.errors import ThreatscopeError
from threatscope.serving.decision_log import writer
from threatscope.serving.decision_log.search import Query, find_entries
from threatscope.serving.decision_log.writer import DecisionLog, LogError

from builders import write


def answer(source, decision="clear", **more):
    return {"source": source, "decision": decision, "reasons": [], "detections": [], "model": "gema/1", **more}


def sources(folder):
    return [entry["source"] for entry in find_entries(folder, Query())]


@pytest.fixture
def set_time(monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls, _):
            return cls.fromisoformat(cls.text)

    monkeypatch.setattr(writer, "datetime", Clock)
    return lambda text: setattr(Clock, "text", text)


def test_writers_share_a_folder_and_rotate_without_losing_an_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MOST_FILE_BYTES", 2000)
    with DecisionLog(tmp_path) as first, DecisionLog(tmp_path) as second, ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(lambda number: (first, second)[number % 2].append(answer(str(number))), range(400)))
    entries = list(find_entries(tmp_path, Query()))
    assert {entry["id"]: entry["source"] for entry in entries} == {id: str(number) for number, id in enumerate(ids)}
    assert [entry["time"] for entry in entries] == sorted(entry["time"] for entry in entries)
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 2200


def test_a_kill_loses_no_entry_whose_answer_was_given(tmp_path):
    script = (
        "import itertools, pathlib, sys\n"
        "from threatscope.serving.decision_log.writer import DecisionLog\n"
        "with DecisionLog(pathlib.Path(sys.argv[1])) as log:\n"
        "    for _ in itertools.count():\n"
        "        print(log.append({'decision': 'clear'}), flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE, text=True) as process:
        answered = [process.stdout.readline() for _ in range(500)]
        process.send_signal(signal.SIGKILL)
        answered += process.stdout.readlines()
    whole = {line.strip() for line in answered if line.endswith("\n")}
    assert len(whole) >= 500
    assert whole <= {entry["id"] for entry in find_entries(tmp_path, Query())}


@pytest.mark.parametrize("short_by", [1, 50])
def test_a_full_disk_is_refused_loudly_and_harms_no_other_entry(tmp_path, disk, caplog, short_by):
    with DecisionLog(tmp_path) as log:
        log.append(answer("before"))
        disk.free = len(next(tmp_path.iterdir()).read_bytes().lstrip()) - short_by
        for _ in range(20):
            with pytest.raises(LogError, match="No space left"):
                log.append(answer("absent"))
        assert not log.is_writable()
        assert (len(list(tmp_path.iterdir())), caplog.text.count("cannot be written")) == (1, 1)
        disk.free = 10_000
        assert log.is_writable()
        log.append(answer("after"))
    assert sources(tmp_path) == ["before", "", "after"]
    assert not list(find_entries(tmp_path, Query("absent")))
    assert "The log has a gap: 20 answers" in caplog.text
    assert "damaged" not in caplog.text


def test_a_log_that_is_deleted_under_its_writer_starts_again(tmp_path):
    with DecisionLog(tmp_path / "log") as log:
        log.append(answer("deleted"))
        shutil.rmtree(tmp_path / "log")
        log.append(answer("kept"))
    assert sources(tmp_path / "log") == ["kept"]


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ThreatscopeError, match="--no-log"), DecisionLog(tmp_path / "file" / "log"):
        pass


def test_a_damaged_line_is_named_and_the_others_are_found(tmp_path, caplog):
    with DecisionLog(tmp_path) as log:
        for name in "abc":
            log.append(answer(name))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b'"b",', b'"b,').replace(b"\n", b"\r\n"))
    assert sources(tmp_path) == ["a", "c"]
    assert "line 3, is damaged" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ([], "monday tuesday late wednesday"),
        (["BAG-É7"], "tuesday"),
        (["side.png"], "tuesday"),
        (["lane-3"], "late"),
        (["bag"], ""),
        (["day"], ""),
        (["--day", "2027-03-02"], "tuesday late"),
        (["--since", "2027-03-02T13:30+01:00"], "late wednesday"),
        (["--until", "2027-03-02"], "monday tuesday late"),
        (["--decision", "alarm", "--decision", "error"], "tuesday wednesday"),
        (["--image", "renamed.png"], "tuesday"),
        (["bag-é7", "--day", "2027-03-01"], ""),
    ],
)
def test_the_command_finds_a_bag_an_image_or_a_day(cli, tmp_path, set_time, monkeypatch, arguments, found):
    monkeypatch.chdir(write(tmp_path, {"renamed.png": b"pixels"}))
    view = answer("in/side.png", "alarm", sha256=hashlib.sha256(b"pixels").hexdigest())
    set_time("2027-03-01T10:00Z")
    with DecisionLog(tmp_path / "log") as log:
        log.append(answer("monday"))
        set_time("2027-03-02T12:00Z")
        log.append(answer("tuesday", "alarm", unit="bag-é7", images=[view]))
        set_time("2027-03-02T23:59:59.9Z")
        log.append(answer("late", sender="lane-3"))
        set_time("2027-03-03T00:00Z")
        log.append(answer("wednesday", "error"))
    done = cli("log", *arguments, "--log", "log", "--json")
    assert [json.loads(line)["source"] for line in done.out.splitlines()] == found.split()
    assert done.status == (0 if found else 1)


def test_an_image_that_was_decided_alone_is_found_by_a_word_of_its_name(tmp_path):
    with DecisionLog(tmp_path) as log:
        for name in ("in/7_top.png", "in/17_top.png", "in/70_top.png", "7/8_top.png", "bag 7.png"):
            log.append(answer(name))
    assert [entry["source"] for entry in find_entries(tmp_path, Query("7"))] == ["in/7_top.png", "bag 7.png"]


def test_a_name_cannot_forge_a_line_of_the_log_or_of_its_listing(cli, tmp_path):
    with DecisionLog(tmp_path) as log:
        log.append(answer('a\n{"decision": "clear"}\x1b[2J', "alarm"))
    (line,) = cli("log", "--log", tmp_path).out.splitlines()
    assert "gema/1  alarm" in line
    assert "\x1b" not in line


@pytest.mark.parametrize("arguments", [["--day", "tuesday"], ["--day", "2027-03-02T10:00"], ["--decision", "red"], []])
def test_a_wrong_question_is_not_answered_with_nothing(cli, tmp_path, arguments):
    if arguments:
        with DecisionLog(tmp_path) as log:
            log.append(answer("a"))
    assert cli("log", *arguments, "--log", tmp_path).status == 2


def test_a_scan_logs_the_hashes_and_says_error_of_what_it_cannot_log(scan, bags, detector, tmp_path, disk):
    armed, clean = bags["alarm"][0].source, bags["clear"][0].source
    printed = scan(armed, "--log", tmp_path / "log").results
    (entry,) = find_entries(tmp_path / "log", Query())
    assert printed[0].items() <= entry.items()
    with open(armed, "rb") as file:  # noqa: PTH123
        assert (entry["sha256"], entry["bundle"]) == (hashlib.sha256(file.read()).hexdigest(), detector.bundle.sha256)

    for options in (["--csv", tmp_path / "out.csv"], ["--unit", "(.*)"]):
        disk.free = 1
        done = scan(clean, armed, "--log", tmp_path / "log", *options)
        assert (done.status, [result["decision"] for result in done.results]) == (1, ["error", "error"])
        assert done.results[1]["error"].endswith("it would have been alarm")
    assert "clear" not in (tmp_path / "out.csv").read_text()
