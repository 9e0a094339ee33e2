"""What is particular to `swift`. The contract covers the rest."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from threatscope.config.networks import Network
from threatscope.config.training import Train
from threatscope.models.build import build_model, build_pretrained_model
from threatscope.models.pretrained import PretrainedWeights
from threatscope.runtime.backends.openvino import OpenVinoBackend
from threatscope.runtime.backends.openvino_runner import CORE

SWIFT = Network(base="swift")


def cell_count(model):
    with torch.no_grad():
        return model.eval().candidates(torch.rand(1, 3, 64, 96)).scores.shape[1]


@pytest.mark.parametrize("size", "nsm")
def test_a_box_lies_about_its_cell_at_the_distances_that_the_head_gives(size):
    model = build_model(Network(base="swift", size=size), 2).eval().requires_grad_(False)
    for head in model.heads:
        head.log_distances.weight.zero_()
        head.log_distances.bias.copy_(torch.tensor([1.0, 2, 3, 4]).log())
    boxes = model.candidates(torch.rand(1, 3, 64, 96)).boxes_xyxy[0]
    assert len(boxes) == 8 * 12 + 4 * 6 + 2 * 3
    # Row 1 and column 2 of the finest level has its centre at (20, 12). The last cell of all has its at (80, 48).
    assert boxes[12 + 2].tolist() == pytest.approx([20 - 8, 12 - 16, 20 + 24, 12 + 32], abs=1e-4)
    assert boxes[-1].tolist() == pytest.approx([80 - 32, 48 - 64, 80 + 96, 48 + 128], abs=1e-4)


def test_weights_remember_their_levels_but_a_child_may_use_all():
    trained = build_model(SWIFT, 2)
    trained.keep_finest_level()
    loaded = build_model(SWIFT, 2)
    loaded.load_state_dict(trained.state_dict())
    assert cell_count(loaded) == 8 * 12

    parent = PretrainedWeights(Path("parent"), trained.state_dict(), ["a", "b"])
    child, _ = build_pretrained_model(SWIFT, ["a", "b"], parent)
    assert torch.equal(child.stem.conv.weight, trained.stem.conv.weight)
    assert cell_count(child) == 8 * 12 + 4 * 6 + 2 * 3


@pytest.mark.parametrize(("precision", "in_float"), [("int8", 0), ("int8-backbone", 5)])
def test_int8_covers_every_convolution_that_it_is_meant_to(precision, in_float):
    model = build_model(SWIFT, 2).eval()
    model.keep_finest_level()
    model.fuse_for_inference()
    inputs = list(np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8))
    files = OpenVinoBackend().build(SimpleNamespace(exported=model.export(64), calibration_inputs=inputs), precision)
    nodes = CORE.read_model(files["model.xml"], files["model.bin"]).get_ordered_ops()
    kernels = [node.input_value(1).get_node() for node in nodes if node.get_type_name() == "Convolution"]
    assert sum(kernel.get_type_name() == "Constant" for kernel in kernels) == in_float


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "coco"}, "no published weights"),
        ({"weights": "yolov8n.pt"}, "no published weights"),
        ({"backbone": "resnet18"}, "backbone can be switched on .* only, not swift"),
        ({"size": "x"}, "swift has no size 'x'"),
    ],
)
def test_what_swift_cannot_take_is_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        Train(dataset="d", data="split", pixels="original", network="swift", **settings)
