"""What must hold of every network."""

import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

from threatscope import Detector
from threatscope.config.networks import NETWORKS, SIZES, TWO_STAGE_BASES, Network, network_values
from threatscope.core.boxes import iou
from threatscope.core.preprocessing import Preprocessing
from threatscope.core.thresholds import OperatingPoint
from threatscope.models.batch import Batch, LossSettings, Targets
from threatscope.models.batch_norm import recalibrate_batch_norm
from threatscope.models.build import build_model, build_pretrained_model
from threatscope.models.heat_maps import Explainer
from threatscope.models.inference import detect, find_candidates
from threatscope.models.pretrained import PretrainedWeights
from threatscope.runtime.backends.openvino import OpenVinoBackend
from threatscope.runtime.backends.openvino_runner import OpenVinoRunner
from threatscope.runtime.bundle import Bundle

from projects import command

OURS = {name: Network(**network_values(name, "n")) for name in ("gema", "gema-seg", "lim", "fer", "eod")}
OURS["everything on yolov5"] = Network(
    base="yolov5",
    gelan="neck",
    attention=True,
    doam=True,
    lim="before",
    fer_stem=True,
    dropout=0.05,
    bottleneck_share=0.6,
    head_convs=1,
    activation="hardswish",
    class_loss="varifocal",
    box_loss="inner-ciou",
)
STOCK = {name: Network(**NETWORKS[name]) for name in SIZES}
STOCK["ssd with doam and lim"] = Network(base="ssd", size="m", doam=True, lim="replace")
STOCK["ssd with panet"] = Network(base="ssd", size="m", pyramid="panet")
SMALL_TORCHVISION = {
    "small fcos with doam and lim": Network(base="fcos", doam=True, lim="replace"),
    "small faster-rcnn": Network(base="faster-rcnn"),
}
SWIFT = {"swift": STOCK.pop("swift")}
ON_TIMM = {"yolov8 on convnext": Network(backbone="test_convnext")}
MORE_ON_TIMM = {
    "gema-seg on a vit": Network(**network_values("gema-seg", "n", "test_vit")),
    "lim with doam on a channels-last model": Network(lim="replace", doam=True, backbone="test_mambaout"),
    "fer with p2 on resnet": Network(**network_values("fer", "n", "test_resnet"), p2=True),
    "eod on yolov5 on mobileone": Network(**network_values("eod", "n", "mobileone_s0"), base="yolov5"),
    "yolo26 on efficientnet": Network(base="yolo26", backbone="test_efficientnet"),
    "fcos with doam on resnet": Network(base="fcos", doam=True, backbone="test_resnet"),
    "faster-rcnn on convnext": Network(base="faster-rcnn", backbone="test_convnext"),
}
ALL = [
    *(pytest.param(network, id=name) for name, network in (OURS | SMALL_TORCHVISION | SWIFT | ON_TIMM).items()),
    *(pytest.param(network, id=name, marks=pytest.mark.long) for name, network in (STOCK | MORE_ON_TIMM).items()),
]
RATES = {"rtdetr": 1e-4, "ssd": 3e-4, "fcos": 5e-4, "faster-rcnn": 5e-4, "qaga": 2e-4}
BOXES = np.array([[4, 6, 52, 44], [14, 20, 60, 60], [10, 2, 50, 56], [2, 16, 48, 62]], np.float32)


def side_of(model):
    return model.traits.fixed_image_size or 64


def tiny_set(side=64):
    images, masks = np.random.default_rng(0).integers(0, 40, (4, 64, 64, 3), np.uint8), torch.zeros(4, 16, 16)
    for place, (x1, y1, x2, y2) in enumerate(BOXES.astype(int)):
        images[place, y1:y2, x1:x2, place % 2] = 255
        masks[place, y1 // 4 : y2 // 4, x1 // 4 : x2 // 4] = 1
    centred = torch.from_numpy(np.hstack([BOXES[:, :2] + BOXES[:, 2:], 2 * (BOXES[:, 2:] - BOXES[:, :2])]) / 128)
    targets = Targets(torch.arange(4), torch.tensor([0, 1, 0, 1]), centred, masks.int())
    images = np.stack([cv2.resize(image, (side, side)) for image in images])
    return images, Batch(torch.from_numpy(images).permute(0, 3, 1, 2) / 255, targets)


def learnt(model, images):
    found = detect(model, [(image, (64, 64)) for image in images], side_of(model))
    return all(
        len(best.scores) and best.class_ids[0] == place % 2 and iou(best.boxes_xyxy[0], BOXES[place]) > 0.5
        for place, best in enumerate(found)
    )


def without_training_vgg(model, images):
    """Return SSD's forward pass on maps that are computed once, because a step of VGG-16 takes a CPU many seconds."""
    parts = list(model.backbone)
    after_body = parts.index(model.backbone.body) + 1
    with torch.no_grad():
        maps = torch.nn.Sequential(*parts[:after_body])(images)
    rest = torch.nn.Sequential(*parts[after_body:], model.head)
    return lambda _: (rest(maps), None)


@pytest.fixture(scope="module", params=ALL)
def fitted(request):
    """The model once it has overfitted four images, or has had its chance."""
    torch.manual_seed(0)
    model = build_model(request.param, 2)
    model.configure_loss(LossSettings())
    optimiser = torch.optim.AdamW(model.parameters(), RATES.get(request.param.base, 2e-3), weight_decay=0, fused=True)
    images, batch = tiny_set(side_of(model))
    batch = batch._replace(images=model.normalise(torch.from_numpy(images).permute(0, 3, 1, 2)))
    forward = without_training_vgg(model, batch.images) if request.param.base == "ssd" else model
    for step in range(1, 301):
        optimiser.zero_grad()
        model.loss(batch, forward).total.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()
        if step % 15 == 0 and learnt(served := recalibrate_batch_norm(model, [batch.images]), images):
            break
    served.network = request.param
    return served


def test_a_tiny_set_can_be_overfitted(fitted):
    assert learnt(fitted, tiny_set(side_of(fitted))[0])


@pytest.mark.parametrize("network", ALL)
def test_every_trainable_parameter_moves(network):
    torch.manual_seed(0)
    model = build_model(network, 2)
    model.configure_loss(LossSettings())
    first = deepcopy(model.state_dict())
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-30, fused=True)
    sides = torch.tensor([[0.15], [0.6], [0.98], [0.98]])
    boxes_cxcywh = torch.cat([torch.full((4, 2), 0.5), sides, sides], 1)
    targets = Targets(torch.tensor([0, 0, 0, 1]), torch.tensor([0, 1, 0, 1]), boxes_cxcywh, torch.ones(2, 16, 16).int())
    if network.base == "ssd":  # Each of its six levels learns from boxes of its own size only.
        sides = torch.tensor([[0.08], [0.18], [0.35], [0.53], [0.72], [0.95]])
        targets = Targets(
            torch.arange(6) // 3, torch.arange(6) % 2, torch.cat([torch.full((6, 2), 0.5), sides, sides], 1)
        )
    batch = Batch(torch.rand(2, 3, side_of(model), side_of(model)), targets)
    criterion = getattr(model, "criterion", model)  # Only Ultralytics' networks have one.
    for part in (criterion, *vars(criterion).values()):
        if hasattr(part, "assigner"):  # Train all anchors, so that no level of the head goes without.
            cells = 20 if network.base == "yolov3-tiny" else 84
            part.assigner.topk = part.assigner.topk2 = cells + 256 if network.p2 else cells
    for _ in range(3):
        optimiser.zero_grad()
        model.loss(batch, model).total.backward()
        optimiser.step()
    assert [
        name for name, weight in model.named_parameters() if weight.requires_grad and torch.equal(weight, first[name])
    ] == []


def assert_same_in_any_order(boxes, scores, classes, wanted):
    """Proposals that nearly tie may change places."""
    assert scores.shape == wanted.scores.shape
    assert (scores > 0.001).sum() == pytest.approx((wanted.scores > 0.001).sum(), abs=2)
    for index in np.argsort(-wanted.scores)[:10]:
        nearest = np.abs(boxes - wanted.boxes_xyxy[index]).sum(1).argmin()
        np.testing.assert_allclose(boxes[nearest], wanted.boxes_xyxy[index], atol=0.1)
        assert scores[nearest] == pytest.approx(wanted.scores[index], abs=2e-3)
        assert classes[nearest] == wanted.classes[index]


def test_onnx_and_openvino_agree_with_pytorch_at_another_shape(fitted):
    fused = deepcopy(fitted).requires_grad_(False)
    fused.fuse_for_inference()
    square = fitted.traits.interface.square_input
    side = side_of(fitted) if square else 128
    portable = fused.export(side)
    # Only a YOLO has another form, which leaves its boxes to graphs of their own.
    forms = [portable, fused.export(side, single_graph=False)] if "yolo" in fitted.network.base else [portable]
    rgb = tiny_set(side)[0][0] if square else np.hstack(tiny_set()[0][:2])[:, :96].copy()
    (wanted,) = find_candidates(fitted, [rgb])
    in_onnx = onnxruntime.InferenceSession(portable.onnx).run(None, {"rgb": rgb[None]})
    for boxes, scores, classes, *masks in (
        in_onnx,
        *(
            OpenVinoRunner(OpenVinoBackend().build(SimpleNamespace(exported=exported), "fp32"))([rgb])[0]
            for exported in forms
        ),
    ):
        if fitted.network.base in TWO_STAGE_BASES:
            assert_same_in_any_order(boxes, scores, classes, wanted)
            continue
        np.testing.assert_allclose(scores, wanted.scores, atol=2e-3)
        # RT-DETR's order of near ties is not stable.
        cells = [scores.argmax()] if fitted.network.base == "rtdetr" else slice(None)
        np.testing.assert_allclose(boxes[cells], wanted.boxes_xyxy[cells], atol=0.1)
        assert classes[scores.argmax()] == wanted.classes[scores.argmax()]
        for output, reference in zip(masks, wanted[3:], strict=True) if fitted.traits.interface.has_masks else ():
            np.testing.assert_allclose(output, reference, atol=2e-3)


def test_the_bundle_loads_in_a_new_process_and_explains_itself(fitted, tmp_path):
    network, model, point = fitted.network, fitted, OperatingPoint(thresholds={"a": 0.001, "b": 0.001})
    weights = safetensors.torch.save({name: tensor.clone() for name, tensor in model.state_dict().items()})
    Bundle.create(
        tmp_path,
        weights,
        network=network,
        classes=["a", "b"],
        context=[],
        preprocessing=Preprocessing(image_size=side_of(model)),
        synthetic=True,
        alarm=point,
        review=point,
    )
    side = side_of(model)
    images = tiny_set(side)[0]
    np.save(tmp_path / "image.npy", images[0])
    script = (
        "import numpy, threatscope; "
        "print(*next(threatscope.Detector.load('.').predict([numpy.load('image.npy')])).boxes_xyxy[0])"
    )
    box = [float(value) for value in command(tmp_path, sys.executable, "-c", script).stdout.split()]
    assert box == pytest.approx(detect(model, [(images[0], (side, side))], side)[0].boxes_xyxy[0].tolist(), abs=0.05)
    detector = Detector.load(tmp_path)
    explainer = Explainer(detector)
    assert explainer.feature_picture(images[0], 0).std() > 0
    if model.traits.interface.has_heat_maps:
        explained = explainer.explain(images[0], detector.scan(images[0])[0].detections[:3])
        assert max(explanation.heat.max() for explanation in explained) == 1


@pytest.fixture(scope="module")
def parent():
    torch.manual_seed(0)
    model = build_model(Network(), 2)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.2, 0.6)
            torch.nn.init.normal_(layer.bias, 0.5, 0.3)
    return recalibrate_batch_norm(model, [torch.rand(4, 3, 96, 96)])


@pytest.mark.parametrize(
    ("switches", "error", "carried"),
    [
        ({"bottleneck_share": 0.6}, 1e-4, 1),
        ({"head_convs": 3}, 0, 1),
        ({"lim": "before"}, 0, 1),
        ({"doam": True}, 1e-4, 1),
        ({"doam": True, "fer_stem": True}, 1e-4, 1),
        ({"fer_stem": True, "dropout": 0.2}, 1e-4, 1),
        ({"attention": True}, 0.1, 1),
        ({"gelan": "backbone"}, None, 0.75),
        ({"gelan": "neck"}, None, 0.99),
    ],
    ids=str,
)
def test_the_function_is_kept_where_claimed(parent, switches, error, carried):
    model, share = build_pretrained_model(
        Network(**switches), ["a", "b"], PretrainedWeights(Path("parent"), parent.state_dict(), ["a", "b"])
    )
    images = torch.rand(2, 3, 96, 96)
    with torch.no_grad():
        ours, theirs = (each.eval()(images)[1]["boxes"] - 2 for each in (model, parent))  # Less the constant bias.
    relative = (ours - theirs).norm() / theirs.norm()
    assert relative > 0.1 if error is None else relative <= error
    assert share == pytest.approx(carried, abs=0.03)


@pytest.mark.parametrize("size", ["s", *(pytest.param(size, marks=pytest.mark.long) for size in "mlx")])
def test_other_sizes_build_and_run(size):
    for network in OURS.values():
        with torch.no_grad():
            found = (
                build_model(network.model_copy(update={"size": size}), 3).eval().candidates(torch.rand(1, 3, 64, 96))
            )
        assert found.boxes_xyxy.shape == (1, 8 * 12 + 4 * 6 + 2 * 3, 4)
