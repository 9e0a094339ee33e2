from pathlib import Path

import pytest

from threatscope import ThreatscopeError
from threatscope.datasets.sample.folders import write_sample
from threatscope.flows import Inbox, Pipeline, take_in
from threatscope.orchestration.processes import CommandRunner
from threatscope.orchestration.stage_runner import StageRunner
from threatscope.pipeline.project.best_start import BEST_START
from threatscope.pipeline.project.inbox import inbox_fingerprint

from builders import write
from projects import small_project


def test_an_inbox_is_known_by_its_listing(tmp_path):
    assert inbox_fingerprint(str(tmp_path)) is None
    first = inbox_fingerprint(str(write(tmp_path, {"a.jpg": 1})))
    assert inbox_fingerprint(str(tmp_path)) == first
    assert inbox_fingerprint(str(write(tmp_path, {"a.txt": ""}))) != first
    with pytest.raises(ThreatscopeError, match="no folder"):
        inbox_fingerprint(str(tmp_path / "unmounted"))


def test_an_inbox_is_added_once_and_only_when_it_has_files_with_the_projects_table(tmp_path, monkeypatch):
    monkeypatch.setitem(BEST_START, "xray", {"network": "yolov8"})
    project = small_project(tmp_path / "project")
    monkeypatch.chdir(tmp_path)  # A deployment's current folder is not the worker's clone.
    pipeline = Pipeline(StageRunner(project, None, CommandRunner(project.root)))
    folder = tmp_path / "inbox"
    folder.mkdir()
    inbox = Inbox(dataset="xray", source=str(folder), table="lanes.csv")
    assert take_in(pipeline, inbox) is None

    write_sample("xray", folder, 12)
    (folder / "SYNTHETIC.md").unlink()
    table = "image,lane\n" + "".join(f"{path.name},north\n" for path in (folder / "images").iterdir())
    (project.root / "lanes.csv").write_text(table)
    assert "Added 12 images to xray" in str(take_in(pipeline, inbox))
    assert len(list((project.raw("xray") / "images").iterdir())) == 12
    assert (project.raw("xray") / "side-lanes.csv").read_text() == table
    assert list(pipeline.project.params.models) == ["gema"]  # No model is added while nobody watches.
    assert Path.cwd() == tmp_path
    assert take_in(pipeline, inbox) is None
