"""What a lane can do without the packages above it, and what it says of the rest."""

import shutil
import sys

import pytest

from threatscope import Detector
from threatscope.runtime.backends.known import is_available
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.full_install import HEAT_MAPS, MODEL_RESOLVER, TORCH_BACKEND, NotInstalledError
from threatscope.runtime.variant import Variant

PARTS = [HEAT_MAPS, MODEL_RESOLVER, TORCH_BACKEND]


@pytest.fixture
def lane_install(monkeypatch, trained):
    for part in PARTS:
        monkeypatch.setitem(sys.modules, part.module_name, None)  # Python then finds no such module.


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.module_name)
def test_each_part_names_a_module_that_exists(part):
    assert part.load().__name__ == part.module_name


def test_a_lane_loads_a_folder_and_refuses_a_name(trained, lane_install, monkeypatch, tmp_path):
    shutil.copytree(trained.model("gema").bundle, tmp_path / "champion")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    assert Detector.load("champion").version == "champion"
    with pytest.raises(NotInstalledError, match=r"Finding a model by its name needs .* Install the full"):
        Detector.load("gema")


def test_a_lane_refuses_a_bundle_that_needs_pytorch(trained, lane_install):
    bundle = Bundle.load(trained.model("gema").bundle).with_changes({}, variant=Variant())
    assert not is_available(bundle.manifest.variant.target)
    with pytest.raises(NotInstalledError, match="Running a bundle in PyTorch needs"):
        Detector(bundle)
