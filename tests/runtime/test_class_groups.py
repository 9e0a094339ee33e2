"""A box that decides nothing must not displace one that does."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import safetensors.torch

from threatscope.config.networks import Network, network_values
from threatscope.config.package import Package
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.thresholds import OperatingPoint
from threatscope.models.build import build_model
from threatscope.models.inference import load_model
from threatscope.runtime.backends.openvino import OpenVinoBackend
from threatscope.runtime.bundle import Bundle
from threatscope.runtime.detector import Detector
from threatscope.runtime.postprocessing import Candidates
from threatscope.runtime.variant import Variant

CLASSES = ["person", "knife", "gun"]
IMAGE = np.zeros((64, 64, 3), np.uint8)


def bundle_scoring(folder, scores, name="yolov8", **described):
    """A real network that gives every cell these scores."""
    network = Network.model_validate(network_values(name, None if name == "rtdetr" else "n"))
    model = build_model(network, len(CLASSES)).requires_grad_(False)
    head = model.model[-1]
    if name == "rtdetr":
        last_layers = head.dec_score_head
    else:
        last_layers = [branch[-1] for branch in (head.one2one_cv3 if model.end2end else head.cv3)]
    for layer in last_layers:
        layer.weight.zero_()
        layer.bias.copy_(layer.bias.new_tensor(scores).logit())
    point = OperatingPoint(thresholds={"knife": 0.95, "gun": 0.5})
    defaults = {"context": ["person"], "preprocessing": Preprocessing(image_size=64), "alarm": point, "review": point}
    weights = safetensors.torch.save({key: tensor.clone() for key, tensor in model.state_dict().items()})
    return Bundle.create(folder, weights, network=network, classes=CLASSES, synthetic=True, **defaults | described)


def names(result):
    return {detection.name for detection in result.detections}


@pytest.mark.parametrize("name", ["yolov8", "yolo26", pytest.param("rtdetr", marks=pytest.mark.long)])
def test_a_person_does_not_erase_a_gun_in_its_cell(tmp_path, name):
    (result,) = Detector(bundle_scoring(tmp_path, [0.9, 0.01, 0.8], name)).scan(IMAGE)
    assert (result.decision, names(result)) == ("alarm", {"person", "gun"})
    assert result.score == pytest.approx(0.8)


def test_nor_does_it_in_a_graph(tmp_path):
    bundle = bundle_scoring(tmp_path, [0.9, 0.01, 0.8])
    (wanted,) = Detector(bundle).scan(IMAGE)
    with_box_graphs = load_model(bundle).export(64, single_graph=False)
    portable = load_model(bundle).export(64, single_graph=True)
    files = OpenVinoBackend().build(SimpleNamespace(exported=with_box_graphs), "fp32")
    (result,) = Detector(bundle.with_changes(files, variant=Variant(backend="openvino", device="cpu"))).scan(IMAGE)
    assert (result.decision, len(result.detections)) == ("alarm", len(wanted.detections))
    np.testing.assert_allclose(
        *([detection.box_xyxy for detection in each.detections] for each in (result, wanted)), atol=0.1
    )
    boxes, scores, classes = onnxruntime.InferenceSession(portable.onnx).run(None, {"rgb": IMAGE[None]})
    assert len(boxes) == len(scores)
    assert scores[classes == 2].max() == pytest.approx(0.8)


def test_nor_does_a_threat_that_has_a_stricter_threshold(tmp_path):
    package = Package.parse({"alarm": {"pfa_by_class": {"gun": 0.1}}}, "test")
    (result,) = Detector(bundle_scoring(tmp_path, [0.01, 0.9, 0.8], package=package)).scan(IMAGE)
    assert (result.decision, names(result)) == ("alarm", {"gun"})


class Crowd:
    """Proposes 4,000 separate people, and one gun with a lower score than any of them."""

    worker_threads = 1

    def __call__(self, inputs, min_score=0.0, alone=False):
        corners = np.stack(np.divmod(np.arange(4001), 64), 1).astype(np.float32)
        scores, classes = np.r_[np.full(4000, 0.9), 0.8], np.r_[np.zeros(4000, int), 2]
        return [Candidates(np.hstack([corners, corners + 1]), scores, classes)] * len(inputs)


@pytest.mark.parametrize("width", [64, 200], ids=["one tile", "several"])
def test_a_crowd_does_not_push_a_gun_out(tmp_path, width):
    bundle = bundle_scoring(tmp_path, [0.5] * 3, preprocessing=Preprocessing(image_size=64, aspect=1.0))
    (result,) = Detector(bundle, Crowd()).scan(np.zeros((64, width, 3), np.uint8))
    assert (result.decision, result.score) == ("alarm", 0.8)
    assert sum(detection.name == "person" for detection in result.detections) == 100
