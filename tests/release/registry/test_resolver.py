"""What a model's name means beside a folder of the same name."""

import shutil
from pathlib import Path

import pytest

from threatscope import Detector
from threatscope.core.errors import UsageError


def test_a_folder_named_like_a_model_does_not_stand_in_for_its_champion(trained, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for folder in ("gema", "exported"):
        shutil.copytree(trained.model("gema").bundle, folder)
    assert Detector.load("gema").version == "gema", "outside a project, and with no store, it can only be the folder"

    (tmp_path / ".dvc").mkdir()
    shutil.copy(trained.params, tmp_path)
    for command in (("serve", "gema"), ("scan", "gema", trained.raw("xray") / "images")):
        done = cli(*command)
        assert (done.status, "./gema" in done.err, "gema@champion" in done.err) == (2, True, True)
    assert [Detector.load(model).version for model in ("./gema", Path("gema"), "exported")] == [
        "gema",
        "gema",
        "exported",
    ]
    with pytest.raises(UsageError, match="No model gema is registered"):
        Detector.load("gema@champion")
