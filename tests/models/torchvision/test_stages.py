"""The detectors on torchvision go through the pipeline's own stages."""

import pytest

from threatscope import Detector
from threatscope.core.files import read_json

from projects import DATA_STAGES, editing, run_stages, small_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = small_project(tmp_path_factory.mktemp("stages"), images=40)
    run_stages(project, "xray", *DATA_STAGES)
    return project


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "runtime", "image_size"),
    [
        pytest.param({"network": "faster-rcnn", "size": "n", "recipe": "tuned"}, "int8", 64, id="faster-rcnn"),
        pytest.param({"network": "ssd", "recipe": "tuned", "image_size": None}, "torch", 300, id="ssd"),
        pytest.param(
            {"network": "fcos", "size": "n", "recipe": "quick", "switches": {"doam": True}}, "int8", 64, id="fcos"
        ),
        pytest.param({"network": "qaga", "recipe": "paper"}, "torch", 64, id="qaga"),
    ],
)
def test_it_is_trained_packaged_and_evaluated(project, settings, runtime, image_size):
    with editing(project) as params:
        common = {"dataset": "xray", "data": "split", "pixels": "original", "steps": 1, "batch": 2, "image_size": 64}
        params["models"]["gema"]["train"] = common | settings
        params["models"]["gema"]["package"]["runtime"] = runtime
    run_stages(project, "gema", "train", "package", "evaluate")

    folders = project.model("gema")
    manifest = Detector.load(folders.bundle).manifest
    assert (manifest.network.base, manifest.preprocessing.image_size) == (settings["network"], image_size)
    assert read_json(folders.run / "history.json")[0]["cls_loss"] > 0
    assert (folders.report / "report.html").is_file()
