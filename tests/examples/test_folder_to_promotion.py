"""The example that goes from a folder to a promotion, run as it is."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from threatscope import Project
from threatscope.datasets.sample.folders import write_sample
from threatscope.datasets.sample.marker import MARKER

from projects import command, reproduce_in_process

EXAMPLE = Path(__file__).parents[2] / "examples" / "folder_to_promotion.py"
SMALL = {
    "models.gema.train.network": "yolov8",
    "models.gema.train.steps": 2,
    "models.gema.train.batch": 4,
    "models.gema.train.image_size": 64,
    "models.gema.package.runtime": "torch",
}


@pytest.fixture
def arguments(tmp_path):
    write_sample("xray", tmp_path / "scans", 60, seed=1)
    (tmp_path / "scans" / MARKER).unlink()
    return [str(EXAMPLE), str(tmp_path / "scans"), str(tmp_path / "project"), json.dumps(SMALL)]


def assert_refused_and_said_so(output, folder):
    history = Project.open(folder).history("gema")
    assert (history.champion, [entry.action for entry in history.entries]) == (None, ["refused"])
    assert f"Nothing is in service: the verdict is {history.entries[0].verdict}." in output
    assert "Added 60 images to xray" in output
    assert "gema/1 says " in output
    assert "gema/1 says error" not in output


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_an_untrained_model_is_refused_and_only_tried_out(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", arguments)
    # The same stages run, but in this process, which saves each one's imports.
    monkeypatch.setattr("threatscope.pipeline.dvc.dvc", lambda project, *_: reproduce_in_process(project, "dvc.yaml"))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert_refused_and_said_so(capsys.readouterr().out, tmp_path / "project")


@pytest.mark.long
def test_it_runs_from_a_shell(arguments, tmp_path):
    assert_refused_and_said_so(command(tmp_path, sys.executable, *arguments).stdout, tmp_path / "project")
