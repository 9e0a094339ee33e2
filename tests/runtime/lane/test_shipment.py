"""The file that takes a champion to a lane: how a project writes it, and what a lane refuses of it."""

import hashlib
import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from threatscope import Detector, Project, ThreatscopeError, UsageError
from threatscope.runtime.bundle import WEIGHTS, Bundle
from threatscope.runtime.lane import shipment
from threatscope.runtime.lane.installing import install_shipment
from threatscope.runtime.lane.shipment import Contents, unpack
from threatscope.runtime.lane.state import is_lane
from threatscope.runtime.record.entries import Entry


@pytest.fixture
def project(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "project"))
    return Project.open()


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)


def test_a_lane_decides_as_the_project_does_and_follows_its_rollback(project, lane, image, cli, tmp_path):
    rollback_file = project.root / "releases" / "gema" / "000005.json"
    rollback = rollback_file.read_bytes()
    rollback_file.unlink()
    before = project.ship("gema", tmp_path / "before.zip")
    rollback_file.write_bytes(rollback)
    after = json.loads(cli("ship", "gema", "after.zip", "--json").out)

    assert (before.version, after["version"], after["gate"], after["synthetic"]) == (2, 1, "overridden", True)
    assert after["sha256"] == hashlib.sha256(Path("after.zip").read_bytes()).hexdigest()
    assert after["bundle_sha256"] == project.history("gema").bundle_sha256
    assert all(words in str(before) for words in (before.sha256, before.bundle_sha256, "override", "synthetic"))
    assert project.ship("gema", "after.zip").sha256 == after["sha256"]
    assert {name.partition("/")[0] for name in members_of("after.zip")} == {"shipment.json", "record", "bundle"}

    assert cli("lane", "install", before.file, lane, "--sha256", before.sha256.upper()).status == 0
    at_lane = Detector.load(str(lane))
    assert at_lane.version == "gema/2"
    assert json.loads(cli("lane", "install", "after.zip", lane, "--json").out)["changed"] is True
    in_project = project.detector("gema")
    assert (at_lane.latest().version, at_lane.latest().bundle.sha256) == ("gema/1", in_project.bundle.sha256)
    assert at_lane.latest().scan(image)[0].as_json() == in_project.scan(image)[0].as_json()
    assert "gema/2 was withdrawn from service" in cli("lane", "rollback", lane).err


def test_ship_takes_only_a_champion_and_overwrites_no_other_file(project):
    with pytest.raises(UsageError, match="Give the model's name alone"):
        project.ship("gema/2", "gema.zip")
    with pytest.raises(UsageError, match=r"params\.yaml exists, and is no shipment"):
        project.ship("gema", "params.yaml")
    for path in sorted(project.root.glob("**/gema/00000[2-5].json")):
        path.unlink()
    with pytest.raises(UsageError, match="gema has no champion"):
        project.ship("gema", "gema.zip")
    assert not Path("gema.zip").exists()


def test_ship_does_not_trust_a_clone_whose_shared_store_is_not_named(project):
    entry = Entry(model="gema", action="refused", who="ann", shared_store=True)
    entry = entry.chained_after(project.history("gema").entries)
    (project.root / "releases" / "gema" / "000006.json").write_bytes(entry.encode())
    with pytest.raises(ThreatscopeError, match="may have a newer champion"):
        project.ship("gema", "gema.zip")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"shipment.json": None}, "did not write it"),
        ({"shipment.json": b"["}, "shipment.json is damaged"),
        ({"shipment.json": b'{"format": 2}', "new/thing": b""}, "has format 2.*Upgrade"),
        ({"../outside.json": b""}, "does not belong"),
        ({"bundle/../../outside.json": b""}, "does not belong"),
        ({"bundle/run.py": b""}, "bundle/run.py is not one of the bundle's files"),
        ({"bundle/model.bin": b"other"}, "bundle/model.bin is not the file that was packaged"),
        ({"bundle/checks.json": None}, "bundle/checks.json is not the file that was packaged"),
        ({"bundle/bundle.json": None}, "is missing or damaged"),
        ({"record/000001.json": None}, "entry 1 does not follow"),
        ({"record/000003.json": None}, "does not end with the entry"),
        ({"record/000002.json": b'{"sha256": "0"}'}, "has been edited"),
    ],
)
def test_an_altered_file_is_refused(shipped, lane, changes, said):
    path = shipped("promote 1", "promote 2", "refused 3")
    write_zip(path, members_of(path) | changes)
    with pytest.raises(ThreatscopeError, match=said) as refusal:
        install_shipment(path, lane)
    assert str(path) in str(refusal.value) and str(lane) not in str(refusal.value)
    assert [path.name for path in lane.iterdir() if path.name != ".lock"] == []


@pytest.mark.parametrize("version", [1, 3], ids=["a former champion", "a refused version"])
def test_a_whole_bundle_that_is_not_the_champions_is_refused(shipped, bundle_of, lane, version):
    path = shipped("promote 1", "promote 2", "refused 3")
    other = {f"bundle/{file.name}": file.read_bytes() for file in bundle_of(version).folder.iterdir()}
    write_zip(path, members_of(path) | other)
    with pytest.raises(ThreatscopeError, match="not that of gema/2, which entry 2"):
        install_shipment(path, lane)


def test_a_wrong_hash_a_cut_file_and_a_compressed_one_are_refused(shipped, lane):
    path = shipped("promote 1")
    with pytest.raises(ThreatscopeError, match="not the one given"):
        install_shipment(path, lane, "0" * 64)
    for no_hash in ("", "abc"):  # As from a script whose variable is not set.
        with pytest.raises(UsageError, match="64 hex digits"):
            install_shipment(path, lane, no_hash)
    assert not lane.exists()

    members = members_of(path)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ThreatscopeError, match="cut short"):
        install_shipment(path, lane)
    write_zip(path, members | {"bundle/model.bin": None}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ThreatscopeError, match="is compressed"):
        install_shipment(path, lane)
    assert not is_lane(lane)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_FILES", "MAX_JSON_BYTES"])
def test_both_ends_keep_the_limits(shipped, lane, monkeypatch, limit):
    path = shipped("promote 1")
    monkeypatch.setattr(shipment, limit, 5)
    with pytest.raises(ThreatscopeError, match="at most 5"):
        install_shipment(path, lane)
    with pytest.raises(ThreatscopeError, match="at most 5"):
        shipped("promote 1")


@pytest.fixture(scope="module")
def tiny(bundle_of, tmp_path_factory):
    """A shipment without a graph, in which most bytes are headers."""
    bundle = Bundle(Path(), bundle_of(1).manifest, {WEIGHTS: b"1"}).save(tmp_path_factory.mktemp("tiny"))
    entry = Entry(model="gema", action="promote", version=1, bundle_sha256=bundle.sha256, who="ann").chained_after([])
    return Contents.match([entry], bundle)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.integers(-330, 130), bits=st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(tiny, tmp_path, place, bits):
    packed = bytearray(tiny.pack())
    packed[place] ^= bits
    shutil.rmtree(tmp_path / "unpacked", ignore_errors=True)
    try:
        contents = unpack(io.BytesIO(packed), Path("gema.zip"), tmp_path / "unpacked")
    except ThreatscopeError as error:
        assert str(error).startswith("gema.zip")
    else:
        assert contents.pack() == tiny.pack()
