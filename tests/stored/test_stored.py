"""What each release stored, from generated data, must open whole. An archive is never made again."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from threatscope import Detector
from threatscope.data.dataset import Dataset
from threatscope.data.shards import Shards
from threatscope.data.summary import summarise
from threatscope.errors import ThreatscopeError
from threatscope.files import read_json, write_json
from threatscope.inference.bundle import Variant
from threatscope.project.layout import Project


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def project(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / ".dvc").mkdir()
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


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
    assert served.manifest.variant.engine == "openvino"
    assert any(scan["detections"] for scan in expected["scans"])
    for detector in (served, Detector(served.bundle.changed({}, variant=Variant()), "its weights alone")):
        for scan in expected["scans"]:
            now = detector.scan(scan["source"])[0].as_json()
            assert now["decision"] == scan["decision"]
            for found, stored in zip(now["detections"], scan["detections"], strict=True):
                assert (found["class"], found["box_xyxy"]) == (
                    stored["class"],
                    pytest.approx(stored["box_xyxy"], abs=1),
                )


def test_a_newer_format_is_refused(project, cli):
    bundle, tables = next(project.root.glob("mlruns/**/bundle.json")), project.derived("xray", "split")
    for path, load in ((bundle, Detector.load), (tables / "dataset.json", Dataset.load)):
        write_json(path, read_json(path) | {"format": 999, "unheard_of": 1})
        with pytest.raises(ThreatscopeError, match=r"format 999.*Upgrade"):
            load(path.parent)
    with closing(sqlite3.connect(project.root / "mlflow.db")) as store, store:
        store.execute("""UPDATE params SET value = replace(value, '{"format":', '{"format":99')""")
    assert "newer format. Upgrade" in cli("history", "gema").err
    project.params.write_text(project.params.read_text() + "unheard_of: 1\n")
    assert "newer version's, upgrade" in cli("history", "gema").err
