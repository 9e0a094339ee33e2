"""What a lane installs, where it rolls back to, and what it says of itself."""

import json
import shutil
import sys

import pytest

from threatscope import Detector, ThreatscopeError, UsageError
from threatscope.release.lineage.training_data import load_seen_images
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.full_install import TORCH_BACKEND
from threatscope.runtime.lane.installing import install_shipment
from threatscope.runtime.lane.resolver import LaneResolver
from threatscope.runtime.lane.rollback import roll_back
from threatscope.runtime.lane.shipment import Contents
from threatscope.runtime.lane.state import Event
from threatscope.runtime.lane.status import read_status
from threatscope.runtime.record.entries import Entry
from threatscope.runtime.variant import Variant


def in_service(lane):
    return LaneResolver(lane).resolve().version


def files_in(lane):
    return {path: path.stat().st_mtime_ns for path in lane.rglob("*") if path.is_file() and path.name != ".lock"}


def test_installs_and_a_rollback_are_kept_in_the_history(shipped, lane, cli, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "bob")
    steps = ["promote 1", "promote 2", "promote 3"]
    for count in (1, 2, 3):
        assert cli("lane", "install", shipped(*steps[:count]), lane).status == 0
    assert sorted(path.name for path in (lane / "installs").iterdir()) == ["000002", "000003"]
    before = json.loads(cli("lane", "status", lane, "--json").out)
    assert (before["version"], before["rollback_to"], before["gate"]) == (3, 2, "passed")

    after = json.loads(cli("lane", "rollback", lane, "--reason", "Slow\x1b[2J", "--json").out)
    assert (after["version"], after["rollback_to"], after["rolled_back"]) == (2, None, True)
    assert after["history"][:3] == before["history"]
    shown = cli("lane", "status", lane).out
    assert all(words in shown for words in ("In service: gema/2", "gema/3 as the champion", "bob@", r"Slow\x1b[2J"))

    twice = cli("lane", "rollback", lane)
    assert (twice.status, "no previous release" in twice.err, in_service(lane)) == (1, True, "gema/2")


def test_the_same_file_again_changes_nothing_but_mends_damage(shipped, lane, cli):
    path = shipped("promote 1")
    install_shipment(path, lane)
    files = files_in(lane)
    assert (install_shipment(path, lane), files_in(lane)) == (False, files)

    (lane / "installs" / "000001" / "bundle" / "model.bin").write_bytes(b"")
    damaged = cli("lane", "status", lane)
    assert (damaged.status, "are damaged" in damaged.out) == (1, True)
    with pytest.raises(ThreatscopeError, match="not the file that was packaged"):
        Detector.load(lane)
    assert (install_shipment(path, lane), in_service(lane)) == (True, "gema/1")


def test_another_bundle_put_into_the_folder_is_not_served(shipped, bundle_of, lane):
    install_shipment(shipped("promote 1"), lane)
    bundle_of(2).save(lane / "installs" / "000001" / "bundle")
    with pytest.raises(ThreatscopeError, match="not the bundle that was installed as gema/1"):
        Detector.load(lane)


def test_a_stale_or_forked_record_or_another_model_is_refused_and_a_merge_is_not(shipped, record, lane):
    seen = ["promote 1", "promote 2", "rollback 1"]
    install_shipment(shipped(*seen), lane)
    files = files_in(lane)
    fork = ["promote 1", "promote 2", "promote 3"]
    for path, said in [
        (shipped(*seen[:2]), "is older than"),
        (shipped(*fork), "in service, has forked from"),
        (shipped(*fork, "promote 4"), "in service, has forked from"),
        (shipped(*seen, model="fer"), "holds fer/1, but this lane runs gema"),
    ]:
        with pytest.raises(ThreatscopeError, match=said):
            install_shipment(path, lane)
    assert files_in(lane) == files

    merge = Entry(model="gema", action="merged", who="ann", set_aside=[record(*seen)[-1].as_json()])
    install_shipment(shipped(start=[*record(*fork), merge.chained_after(record(*fork))]), lane)
    assert in_service(lane) == "gema/3"


def test_a_file_undoes_the_lanes_own_rollback_only_on_request(shipped, lane, cli):
    install_shipment(shipped("promote 1"), lane)
    install_shipment(shipped("promote 1", "promote 2"), lane)
    roll_back(lane)
    for path in (shipped("promote 1", "promote 2"), shipped("promote 1", "promote 2", "refused 3")):
        with pytest.raises(ThreatscopeError, match=r"rolled back at this lane.*--again"):
            install_shipment(path, lane)
    assert (cli("lane", "install", path, lane, "--again").status, in_service(lane)) == (0, "gema/2")

    roll_back(lane)
    install_shipment(shipped("promote 1", "promote 2", "refused 3", "rollback 1"), lane)
    assert (in_service(lane), read_status(lane).as_json()["rolled_back"]) == ("gema/1", False)


@pytest.mark.parametrize(
    ("first", "later", "said"),
    [
        (["promote 1", "promote 2"], ["rollback 1", "promote 3"], "gema/2 was withdrawn from service on 2027-03-01"),
        (["moved 1"], ["promote 2"], "not have as a former champion that met the gate"),
    ],
)
def test_a_rollback_goes_only_where_the_projects_could(shipped, lane, first, later, said):
    install_shipment(shipped(*first), lane)
    install_shipment(shipped(*first, *later), lane)
    with pytest.raises(ThreatscopeError, match=said):
        roll_back(lane)
    assert said in read_status(lane).describe()[-1]


def test_a_newer_record_of_the_same_champion_keeps_the_previous_release(shipped, lane):
    steps = ["promote 1", "promote 2", "refused 3"]
    for count in (1, 2, 3):
        install_shipment(shipped(*steps[:count]), lane)
    assert read_status(lane).rollback_to.name == "gema/1"
    (lane / "installs" / "000001" / "bundle" / "model.xml").unlink()
    with pytest.raises(ThreatscopeError, match="gema/1, whose files are damaged"):
        roll_back(lane)
    assert in_service(lane) == "gema/2"


@pytest.mark.parametrize(
    ("steps", "gate", "said"),
    [
        (["override 1", "promote 2"], "passed", []),
        (["override 1", "promote 2", "rollback 1"], "overridden", ["did not pass the gate"]),
        (["promote 1", "moved 2"], "ungated", ["is ungated"]),
    ],
)
def test_a_champion_that_did_not_pass_is_shown_as_such(record, bundle_of, steps, gate, said):
    entries = record(*steps)
    release = Contents.match(entries, bundle_of(entries[-1].version)).release
    assert release.gate == gate
    assert all(words in caveat for words, caveat in zip([*said, "synthetic"], release.caveats, strict=True))


@pytest.mark.parametrize("fault", ["needs PyTorch", "has a broken graph"])
def test_a_bundle_that_does_not_run_here_is_refused(shipped, record, bundle_of, lane, tmp_path, monkeypatch, fault):
    monkeypatch.setitem(sys.modules, TORCH_BACKEND.module_name, None)  # Python then finds no such module.
    install_shipment(shipped("promote 1"), lane)
    if fault == "needs PyTorch":
        bundle, said = bundle_of(2).with_changes({}, variant=Variant()), "Running a bundle in PyTorch needs"
    else:
        bundle, said = bundle_of(2).with_changes({**bundle_of(2).files, "model.xml": b"<net/>"}), ""
    bundle = bundle.save(tmp_path / "bundle")
    entries = record("promote 1")
    entry = Entry(model="gema", action="promote", version=2, bundle_sha256=bundle.sha256, who="ann")
    (tmp_path / "gema.zip").write_bytes(Contents.match([*entries, entry.chained_after(entries)], bundle).pack())
    with pytest.raises(ThreatscopeError, match=f"on this machine. gema/2 does not run: {said}"):
        install_shipment(tmp_path / "gema.zip", lane)
    assert in_service(lane) == "gema/1"


def test_a_folder_with_other_files_is_left_alone(shipped, lane, cli):
    lane.mkdir()
    (lane / "notes.txt").touch()
    with pytest.raises(UsageError, match="neither empty nor a lane's folder"):
        install_shipment(shipped("promote 1"), lane)
    assert [cli("lane", command, lane).status for command in ("status", "rollback")] == [2, 2]
    assert [path.name for path in lane.iterdir()] == ["notes.txt"]


def test_a_damaged_or_newer_state_is_refused_and_never_replaced(shipped, lane):
    path = shipped("promote 1")
    install_shipment(path, lane)
    state = json.loads((lane / "lane.json").read_text())
    rollback_first = {"history": [state["history"][0] | {"action": "rollback"}]}
    for content, said in [
        ("{", "is damaged"),
        ('{"history": []}', "nothing in service"),
        (json.dumps(rollback_first), "nothing in service"),
        (json.dumps({"history": state["history"] * 2}), "not numbered"),
        (json.dumps(state | {"format": 2}), r"format 2.*Upgrade"),
    ]:
        (lane / "lane.json").write_text(content)
        for call in (Detector.load, roll_back, read_status, lambda folder: install_shipment(path, folder)):
            with pytest.raises(ThreatscopeError, match=said):
                call(lane)
        assert (lane / "lane.json").read_text() == content


def test_a_detector_polls_one_file_and_never_steps_back_in_time(shipped, lane, tmp_path, monkeypatch):
    install_shipment(shipped("promote 1"), lane)
    backup = shutil.copytree(lane, tmp_path / "backup")
    install_shipment(shipped("promote 1", "promote 2"), lane)
    monkeypatch.chdir(tmp_path)
    detector = Detector.load("lane")
    assert load_seen_images(detector.version, detector.bundle, detector.project) is None
    monkeypatch.chdir(backup)
    shutil.rmtree(lane / "installs")
    assert detector.latest() is detector

    shutil.copytree(backup, lane, dirs_exist_ok=True)
    with pytest.raises(ThreatscopeError, match="has lost events"):
        detector.latest()


def test_a_reader_whose_files_are_deleted_under_it_takes_the_newer_release(shipped, lane, monkeypatch):
    install_shipment(shipped("promote 1"), lane)

    def overtaken(event, folder):
        monkeypatch.undo()
        install_shipment(shipped("promote 1", "promote 2"), lane)
        install_shipment(shipped("promote 1", "promote 2", "promote 3"), lane)
        return Bundle.load(event.install_folder(folder) / "bundle")

    monkeypatch.setattr(Event, "load_bundle", overtaken)
    assert in_service(lane) == "gema/3"
