"""A model YAML, a P2 head and a user's class build, learn and export as the built-in networks do."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import ultralytics

from threatscope.config.networks import Network, network_values
from threatscope.core.errors import ThreatscopeError
from threatscope.models.batch import Batch, LossSettings, Targets
from threatscope.models.build import build_model, build_pretrained_model, traits_of
from threatscope.models.inference import find_candidates
from threatscope.models.pretrained import PretrainedWeights
from threatscope.runtime.backends.onnx import box_graph_files
from threatscope.runtime.backends.openvino_runner import OpenVinoRunner
from threatscope.runtime.bundle import ONNX

from builders import own_part, picture, write

LAYOUT = """
activation: torch.nn.ReLU()
scales: {n: [1, 0.5, 1024], s: [1, 1, 1024]}
backbone:
  - [-1, 1, Conv, [16, 3, 4]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [32, 9, 8]]
head:
  - [[0, 2], 1, Detect, [nc]]
"""
WITH_MASKS = LAYOUT.replace("[[0, 2], 1, Detect, [nc]]", "[[1, 2], 1, Segment, [nc, 32, 32]]")


def network_of(folder, text, path="nets/mine.yaml", size=None):
    file = path if path.endswith(".yaml") else "mine.py"
    return Network(**network_values(own_part(folder, path, {file: text}), size))


def test_a_layouts_head_decides_its_traits(tmp_path):
    traits = traits_of(network_of(tmp_path, LAYOUT))
    assert (traits.interface.stride, traits.finest_stride, traits.interface.needs_nms) == (64, 4, True)
    assert not traits_of(network_of(tmp_path, LAYOUT + "end2end: true")).interface.needs_nms
    assert traits_of(network_of(tmp_path, WITH_MASKS)).interface.has_masks


@pytest.mark.parametrize(
    ("path", "size", "width"), [("mine.yaml", None, 8), ("mine.yaml", "s", 16), ("yolov8s-mine.yaml", None, 16)]
)
def test_a_layouts_size_is_the_settings_or_its_names_or_its_first(tmp_path, path, size, width):
    first_layer = build_model(network_of(tmp_path, LAYOUT, path, size), 2).model[0]
    assert (first_layer.conv.out_channels, type(first_layer.act)) == (width, torch.nn.ReLU)
    assert ultralytics.nn.modules.Conv.default_act is not first_layer.act


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("mine.yaml", "a: 1\nb: [", "mine.yaml, line 2: this is not valid YAML"),
        ("mine.yaml", "names: [gun]", "no list of layers under `backbone`"),
        ("mine.yaml", LAYOUT.replace("Detect", "Pose"), "its last layer is Pose"),
        ("mine.yaml", LAYOUT.replace("[0, 2]", "[2, 0]"), "from fine to coarse"),
        ("mine.yaml", LAYOUT.replace("Conv", "Cnov"), "mine.yaml: KeyError: 'Cnov'"),
        ("mine.yaml", LAYOUT + "scale: x", "no size 'x'"),
        ("mine:Net", "import torch\nclass Net(torch.nn.Module): ...", "line 2: a network must be a subclass"),
        ("mine:Net", "from threatscope import Model\nclass Net(Model): ...", "still needs candidates, loss"),
    ],
)
def test_a_network_that_cannot_work_is_refused(tmp_path, path, text, message):
    with pytest.raises(ThreatscopeError, match=message):
        traits_of(network_of(tmp_path, text, path))


@pytest.mark.parametrize("kind", ["layout", "yolov8", pytest.param("yolo26", marks=pytest.mark.long)])
def test_stride_4_is_trained_alone_and_served_through_box_graphs(tmp_path, kind):
    network = network_of(tmp_path, LAYOUT) if kind == "layout" else Network(base=kind, p2=True)
    torch.manual_seed(0)
    model = build_model(network, 2)
    assert model.traits.finest_stride == 4
    untrained_weights = model.keep_finest_level()
    model.configure_loss(LossSettings())
    targets = Targets(torch.tensor([0]), torch.tensor([1]), torch.tensor([[0.5, 0.5, 0.1, 0.1]]))
    loss = model.loss(Batch(torch.rand(2, 3, 64, 64), targets), model)
    outputs = model(torch.rand(2, 3, 64, 64))
    assert outputs.get("one2many", outputs)["scores"].shape[-1] == 16 * 16
    assert loss.parts["box_loss"] > 0

    served = build_model(network, 2)
    served.load_state_dict(untrained_weights | model.state_dict())
    served.eval().fuse_for_inference()
    rgb = np.array(picture(0, (128, 64)))
    exported = served.export(128, [rgb], single_graph=False)
    assert list(exported.box_graphs) == [4]
    (expected,) = find_candidates(served, [rgb])
    (actual,) = OpenVinoRunner({ONNX: exported.onnx} | box_graph_files(exported))([rgb])
    np.testing.assert_allclose(actual.scores, expected.scores[: 32 * 16], atol=1e-5)
    np.testing.assert_allclose(actual.boxes_xyxy, expected.boxes_xyxy[: 32 * 16], atol=0.01)


@pytest.mark.parametrize(("base", "head"), [("yolov8", 22), ("yolo26", 23)])
def test_a_p2_network_takes_the_weights_of_its_three_level_parent(base, head):
    parent = build_model(Network(base=base), 2).state_dict()
    child, share = build_pretrained_model(
        Network(base=base, p2=True), ["a", "b"], PretrainedWeights(Path(), parent, [])
    )
    weights = child.state_dict()
    assert share > 0.8
    assert torch.equal(weights[f"model.{head + 3}.conv.weight"], parent[f"model.{head - 3}.conv.weight"])
    assert torch.equal(weights[f"model.{head + 6}.cv2.3.0.conv.weight"], parent[f"model.{head}.cv2.2.0.conv.weight"])


def test_the_papers_parts_go_on_a_p2_neck():
    network = Network(p2=True, attention=True, gelan="neck", lim="before", dropout=0.1, head_convs=1)
    assert build_model(network, 2).eval().candidates(torch.zeros(1, 3, 64, 64)).scores.shape == (1, 256 + 64 + 16 + 4)


def test_the_model_command_shows_a_users_network(tmp_path, cli, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "custom_network.py"
    monkeypatch.chdir(write(tmp_path, {"tiny.py": example.read_text(), "mine.yaml": LAYOUT}))
    shown = json.loads(cli("model", "tiny:TinyNet", "--classes", 2, "--set", "width=8", "--json").out)
    assert shown["layers"][-1]["parameters"] == (16 + 1) * (4 + 2)
    assert shown["gflops"] > 0
    assert "Detect" in cli("model", "mine.yaml", "--classes", 2).out
