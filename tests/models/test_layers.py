"""Our layers against references written from the papers' formulas, with plain loops."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from scipy import signal, special

from threatscope.config.networks import Network, network_values
from threatscope.models.batch import LossSettings
from threatscope.models.build import build_model
from threatscope.models.cost import count_parameters
from threatscope.models.heat_maps import grad_cam_plus_plus
from threatscope.models.layers.attention import MultiScaleAttention
from threatscope.models.layers.lim import LateralInhibition, boundary_scans
from threatscope.models.ultralytics.losses import InnerBoxLoss, Varifocal, scaled_iou


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "classes", "count", "gflops"),
    [
        ("yolov8n", 12, 3_013_188, 8.20),
        ("gema", 12, 4_551_220, 16.16),
        ("gema-seg", 12, 4_803_988, 19.45),
        ("lim", 8, 2_367_928, 7.55),
        ("fer", 2, 25_859_678, 79.55),
        ("eod", 6, 35_535_186, 119.9),
    ],
)
def test_costs_are_those_of_the_specification(cli, name, classes, count, gflops):
    cost = json.loads(cli("model", name, "--classes", classes, "--json").out)
    assert (cost["parameters"], cost["gflops"]) == (count, pytest.approx(gflops, abs=0.05))


def test_the_other_counts_of_the_specification():
    assert count_parameters(build_model(Network(**network_values("eod") | {"bottleneck_share": 0.6}), 6)) == 43_085_906
    assert count_parameters(LateralInhibition([64, 128, 256], 64, "boundary")) == 342_400
    assert count_parameters(MultiScaleAttention(256)) == 10 * 8**2 + 4 * 8


def test_model_lists_layers_and_refuses_a_wrong_call(cli):
    assert "C2f + MultiScaleAttention" in cli("model", "gema", "--classes", 3).out
    assert "MultiScaleAttention" not in cli("model", "gema", "--classes", 3, "--set", "attention=false").out
    assert (
        cli("model", "gemma", "--classes", 3).status
        == cli("model", "yolo11", "--classes", 3, "--set", "attention=true").status
        == 2
    )


@pytest.mark.parametrize(
    ("ratio", "inner", "loss"), [(0.75, 0.285714, 0.754286), (1.0, 0.391304, 0.648696), (1.25, 0.470588, 0.569412)]
)
def test_inner_ciou(ratio, inner, loss):
    first, second = torch.tensor([[[0.0, 0, 4, 4]]]), torch.tensor([[[1.0, 1, 5, 5]]])
    assert scaled_iou(first[0], second[0], ratio).item() == pytest.approx(inner, abs=1e-6)
    one = torch.ones(1, 1, 1)
    found, _ = InnerBoxLoss(16, ratio)(
        torch.zeros(1, 1, 64), first, torch.full((1, 2), 2.0), second, one, one.sum(), one[0].bool(), None, None
    )
    assert found.item() == pytest.approx(loss, abs=1e-5)


def test_boxes_apart_on_both_axes_do_not_overlap():
    assert scaled_iou(torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[5.0, 5, 6, 6]]), 0.7).item() == 0


def test_varifocal():
    found = Varifocal()(torch.tensor([0.0, 0.0]), torch.tensor([0.8, 0.0]))
    assert found.tolist() == pytest.approx([0.8 * np.log(2), 0.75 * 0.25 * np.log(2)])


def test_attention():
    layer = MultiScaleAttention(96).double()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    x = torch.randn(2, 96, 5, 7).double()
    weights = {name: value.numpy() for name, value in layer.state_dict().items()}
    wanted = np.empty(x.shape)
    for image, group in product(range(2), range(32)):
        z = x[image, 3 * group : 3 * group + 3].numpy()
        rows, columns = (
            special.expit(weights["profile.weight"][:, :, 0, 0] @ z.mean(axis) + weights["profile.bias"][:, None])
            for axis in (2, 1)
        )
        u, v = np.empty_like(z), np.empty_like(z)
        for c in range(3):
            gated = z[c] * np.outer(rows[c], columns[c])
            u[c] = (gated - gated.mean()) / np.sqrt(gated.var() + 1e-5) * weights["norm.weight"][c] + weights[
                "norm.bias"
            ][c]
            v[c] = (
                sum(signal.correlate2d(z[k], weights["local.weight"][c, k], "same") for k in range(3))
                + weights["local.bias"][c]
            )
        w = sum(special.softmax(u.mean((1, 2)))[c] * v[c] + special.softmax(v.mean((1, 2)))[c] * u[c] for c in range(3))
        wanted[image, 3 * group : 3 * group + 3] = z * special.expit(w)
    for memory in (torch.contiguous_format, torch.channels_last):
        np.testing.assert_allclose(layer(x.contiguous(memory_format=memory)).detach(), wanted, atol=1e-9)


@pytest.mark.parametrize("exporting", [False, True])
def test_boundary_activation(monkeypatch, exporting):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: exporting)
    x = torch.randn(5, 9)
    scans = boundary_scans(x[None, None])[0]
    for i, j in product(range(5), range(9)):
        assert scans[:, i, j].tolist() == [
            x[i, j],
            x[i, : j + 1].max(),
            x[i, j:].max(),
            x[: i + 1, j].max(),
            x[i:, j].max(),
        ]


def test_grad_cam_plus_plus():
    maps, gradients = torch.rand(3, 4, 5).double(), torch.randn(3, 4, 5).double()
    gradients[:, 0] = 0
    wanted = torch.zeros(4, 5).double()
    for k in range(3):
        weight = 0
        for i, j in product(range(1, 4), range(5)):
            g = gradients[k, i, j]
            weight += g**2 / (2 * g**2 + g**3 * maps[k].sum()) * max(g, 0)
        wanted += weight * maps[k]
    torch.testing.assert_close(grad_cam_plus_plus(maps, gradients), wanted.clamp(min=0))


def test_a_person_does_not_take_the_anchors_of_a_gun():
    model = build_model(Network(), 2)
    anchors, predicted = (
        torch.tensor([[50.0, 50.0]]).repeat(10, 1),
        torch.tensor([[[0.0, 0, 100, 100]]]).repeat(1, 10, 1),
    )
    labels, boxes = torch.tensor([[[0.0], [1.0]]]), torch.tensor([[[0.0, 0, 100, 100], [30, 30, 70, 70]]])

    def winners(context_ids):
        model.configure_loss(LossSettings(context_ids=context_ids))
        scores = torch.full((1, 10, 2), 0.5)
        return model.criterion.assigner(scores, predicted, anchors, labels, boxes, torch.ones(1, 2, 1))[0].unique()

    assert winners([]).tolist() == [0]
    assert winners([0]).tolist() == [1]
