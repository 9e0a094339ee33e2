"""Drift, on the trained model's own scans."""

import json

import numpy as np
import pytest
from PIL import Image

from threatscope import Detector
from threatscope.datasets.dataset import Dataset
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.drift import Drift


@pytest.fixture(scope="module")
def bundle(trained):
    return Bundle.load(trained.model("gema").bundle)


def test_drift_tells_a_changed_scanner_from_fewer_threats(trained, bundle, cli, tmp_path):
    test = Dataset.load(trained.derived("xray", "split")).in_split("train")
    clean = [trained.raw("xray") / name for name in test.images.filter(~test.has_threat())["name"]]
    mixed = [trained.raw("xray") / name for name in test.images["name"][:100]]
    drift, detector = Drift(bundle), Detector(bundle)
    darker = [(np.asarray(Image.open(path)) * 0.8).astype(np.uint8) for path in mixed]
    for source, images in (("clean", clean), ("mixed", mixed), ("darker", darker), ("few", darker[:20])):
        for result in detector.stream(images):
            drift.add(source, result.statistics)
    report = drift.report()
    assert (report["drifted"], report["sources"]["clean"]["judged"]) == (["darker"], True)
    assert "brightness" in report["sources"]["darker"]["drifted"]

    for place, pixels in enumerate(darker):
        Image.fromarray(pixels).save(tmp_path / f"{place}.png")
    done = cli("drift", bundle.folder, tmp_path, trained.raw("xray") / "images", "--json")
    assert (done.status, json.loads(done.out)["drifted"]) == (1, [str(tmp_path)])
    assert "as expected" in cli("drift", bundle.folder, trained.raw("xray") / "images").out
