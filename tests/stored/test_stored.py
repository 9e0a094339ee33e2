"""What each release stored, from generated data, must open whole. An archive is never made again."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from threatscope import Detector
from threatscope.config.paths import ProjectPaths
from threatscope.core.errors import ThreatscopeError
from threatscope.core.files import read_json, write_json
from threatscope.datasets.dataset import Dataset
from threatscope.datasets.storage import Shards
from threatscope.datasets.summary import summarise
from threatscope.runtime.variant import Variant

from projects import command

STORED = Path(__file__).parent
every_release = pytest.mark.parametrize("project", sorted(path.name for path in STORED.glob("*.tar.xz")), indirect=True)


@pytest.fixture
def project(request, tmp_path, monkeypatch):
    """A stored project as the current folder. Unless a test names a release, it is the one with the first formats."""
    with tarfile.open(STORED / getattr(request, "param", "0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / ".dvc").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return ProjectPaths(tmp_path)


@every_release
def test_its_dataset_record_and_champion_are_what_they_were(project, cli):
    expected, dataset = read_json(project.root / "expected.json"), Dataset.load(project.derived("xray", "split"))
    assert summarise(dataset).items() >= expected["dataset"].items()
    shards = Shards(project.derived("xray", "original"))
    assert all(shards.pixels(sha256).shape[1] == width for sha256, width in dataset.images["sha256", "width"].rows())

    history = json.loads(cli("history", "gema", "--json").out)
    assert [entry["action"] for entry in history["entries"]] == ["refused", "override"] * 2 + ["rollback"]
    assert history["champion"] == expected["history"]["champion"]
    for entry, stored in zip(history["entries"], expected["history"]["entries"], strict=True):
        assert entry.items() >= stored.items()

    served = Detector.load("gema")
    assert served.manifest.variant.target == ("openvino", "cpu", "fp32")
    assert any(scan["detections"] for scan in expected["scans"])
    for detector in (served, Detector(served.bundle.with_changes({}, variant=Variant()))):
        for scan in expected["scans"]:
            now = detector.scan(scan["source"])[0].as_json()
            assert now["decision"] == scan["decision"]
            for detection, stored in zip(now["detections"], scan["detections"], strict=True):
                assert (detection["class"], detection["box_xyxy"]) == (
                    stored["class"],
                    pytest.approx(stored["box_xyxy"], abs=1),
                )


def run_sql(project, statement):
    with closing(sqlite3.connect(project.database)) as store, store:
        return store.execute(statement).fetchall()


def test_sync_migrates_the_record_so_that_it_outlives_the_store(project, cli):
    command(project.root, "git", "init", "--quiet")
    backup = shutil.copy(project.database, project.root / "backup.db")
    assert cli("sync").status == 0
    migrated = json.loads(cli("history", "gema", "--json").out)
    assert (len(list(project.releases.glob("gema/*.json"))), migrated["ungated"]) == (5, False)
    assert len(list(project.releases.glob("gema/versions/*.dvc"))) == 2
    assert json.loads(cli("history", "gema", "--at", "2027-01-01", "--json").out)["certain"] is False
    # What the release reads as its next entry makes it ask for an upgrade, so that it moves no alias.
    assert run_sql(project, "SELECT value FROM params WHERE key = 'gema/000006'") == [('{"format": 2}',)]

    shutil.copy(backup, project.database)  # From before the upgrade. It migrates to the same chain.
    assert json.loads(cli("history", "gema", "--json").out) == migrated
    project.database.unlink()
    shutil.rmtree(project.root / "mlruns")
    shutil.rmtree(project.machine_releases)
    assert json.loads(cli("history", "gema", "--json").out) == migrated
    assert Detector.load("gema").bundle.sha256 == migrated["bundle_sha256"]
    assert cli("audit", "gema", "audit").status == 0
    assert "kept neither the criteria" in (project.root / "audit" / "index.html").read_text()


@pytest.mark.parametrize("noticed", [True, False], ids=["entered as moved", "never entered"])
def test_a_version_that_an_alias_alone_put_into_service_stays_there_and_is_ungated(project, cli, noticed):
    run_sql(project, "UPDATE registered_model_aliases SET version = 2 WHERE alias = 'champion'")
    if noticed:  # As the release wrote such an entry.
        last = read_json(project.root / "expected.json")["history"]["entries"][-1]
        moved = dict.fromkeys(last) | {"format": 1, "action": "moved", "version": 2, "previous": 1, "blocked_by": []}
        moved |= {"when": "2027-01-01T11:00:00.000000+00:00", "who": "unknown"}
        copy = f"SELECT 'gema/000006', '{json.dumps(moved)}', run_uuid FROM params WHERE key = 'gema/000001'"
        run_sql(project, f"INSERT INTO params (key, value, run_uuid) {copy}")
    assert Detector.load("gema").version == "gema/2"
    history = json.loads(cli("history", "gema", "--json").out)
    assert ([entry["action"] for entry in history["entries"]][4:], history["ungated"]) == (["rollback", "moved"], True)
    assert "gema/2 is ungated" in cli("history", "gema").out
    assert run_sql(project, "SELECT value FROM model_version_tags WHERE key = 'service' ORDER BY version") == [
        ("withdrawn",),
        ("champion, ungated",),
    ]

    # From here on an alias is only a request.
    run_sql(project, "UPDATE registered_model_aliases SET version = 1 WHERE alias = 'champion'")
    assert Detector.load("gema").latest().version == "gema/2"
    assert (cli("rollback", "gema").status, Detector.load("gema").version) == (0, "gema/1")


def test_a_newer_format_is_refused(project, cli):
    bundle, tables = next(project.root.glob("mlruns/**/bundle.json")), project.derived("xray", "split")
    for path, load in ((bundle, Detector.load), (tables / "dataset.json", Dataset.load)):
        write_json(path, read_json(path) | {"format": 999, "unheard_of": 1})
        with pytest.raises(ThreatscopeError, match=r"format 999.*Upgrade"):
            load(path.parent)
    run_sql(project, """UPDATE params SET value = replace(value, '{"format":', '{"format":99')""")
    assert "newer format. Upgrade" in cli("history", "gema").err
    project.params.write_text(project.params.read_text() + "unheard_of: 1\n")
    assert "newer version's, upgrade" in cli("history", "gema").err
