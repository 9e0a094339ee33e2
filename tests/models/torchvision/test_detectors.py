"""What the detectors on torchvision must do besides the contract: agree with torchvision, and put threats first."""

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.ops import box_iou, nms

from threatscope.config.networks import Network
from threatscope.models.batch import Batch, Targets
from threatscope.models.build import build_model, build_pretrained_model
from threatscope.models.pretrained import read_pretrained
from threatscope.models.torchvision.proposals import select_proposals
from threatscope.models.torchvision.ssd import MAP_SIDES, _pyramid

NO_TARGETS = Targets(torch.zeros(0).long(), torch.zeros(0).long(), torch.zeros(0, 4))


@pytest.fixture(scope="module")
def faster_rcnn():
    torch.manual_seed(0)
    return build_model(Network(base="faster-rcnn"), 2).eval().requires_grad_(False)


@pytest.mark.parametrize(
    "network",
    [
        Network(base="fcos"),
        Network(base="faster-rcnn"),
        pytest.param(Network(base="ssd", size="m", pyramid="fpn"), marks=pytest.mark.long),
    ],
    ids=lambda network: network.base,
)
def test_a_batch_without_boxes_teaches_the_background(network):
    model = build_model(network, 2)
    side = model.traits.fixed_image_size or 64
    loss = model.loss(Batch(torch.randn(2, 3, side, side), NO_TARGETS), model)
    loss.total.backward()
    assert loss.parts["cls_loss"] > 0
    assert loss.parts["box_loss"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    assert model.backbone.body.first_convolution.weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("switches", "goes_up"),
    [
        ({"pyramid": "fpn"}, False),
        ({"pyramid": "panet"}, True),
        ({"lim": "replace", "lim_steps": "top-down"}, False),
        ({"lim": "replace", "lim_steps": "both"}, True),
    ],
    ids=str,
)
@torch.no_grad()
def test_ssds_pyramids_keep_the_sides_and_pass_changes_as_named(switches, goes_up):
    torch.manual_seed(0)
    pyramid = _pyramid(Network(base="ssd", size="m", **switches), [4] * 6).eval()
    maps = [torch.randn(1, 4, side, side) for side in MAP_SIDES]
    outputs = pyramid(maps)
    assert tuple(output.shape[3] for output in outputs) == MAP_SIDES
    assert not torch.equal(pyramid([*maps[:-1], 1000 * maps[-1]])[0], outputs[0])
    assert torch.equal(pyramid([1000 * maps[0], *maps[1:]])[-1], outputs[-1]) != goes_up


@pytest.mark.parametrize("count", [40, 2000])
def test_proposals_are_those_of_top_k_and_nms(faster_rcnn, count):
    rpn = faster_rcnn.rpn
    generator = torch.Generator().manual_seed(0)
    corners = 60 * torch.rand(count, 2, generator=generator)
    boxes = torch.cat([corners, corners + 20 + 20 * torch.rand(count, 2, generator=generator)], 1)
    objectness = torch.rand(count, generator=generator)
    best = objectness.argsort(descending=True)[: rpn.pre_nms_top_n()]
    wanted = boxes[best][nms(boxes[best], objectness[best], 0.7)][: rpn.post_nms_top_n()]

    proposals, is_real = select_proposals(rpn, boxes, objectness, (100, 100))
    assert len(proposals) == rpn.post_nms_top_n()
    assert torch.equal(proposals[is_real], wanted)


def test_a_crowd_of_context_boxes_cannot_take_a_threats_proposal(faster_rcnn, monkeypatch):
    images = torch.zeros(1, 3, 128, 128)
    features, logits, offsets = faster_rcnn(images)
    threat_box = torch.tensor([[56.0, 56, 72, 72]])
    threat_anchor = box_iou(threat_box, faster_rcnn._anchors(features)).argmax()
    logits[..., 0] = -9
    logits[0, threat_anchor, 0] = 1
    logits[..., 1] = torch.linspace(9, 5, logits.shape[1])  # Every anchor is surer of a person.
    monkeypatch.setattr(faster_rcnn, "forward", lambda _: (features, logits, torch.zeros_like(offsets)))
    # The second stage keeps each proposal as it is, and prefers the person too.
    second_stage = lambda _, boxes: (torch.tensor([0.0, 1, 2]).expand(len(boxes[0]), 3), torch.zeros(len(boxes[0]), 12))  # noqa: E731
    monkeypatch.setattr(faster_rcnn, "_second_stage", second_stage)

    def finds_threat(class_groups):
        monkeypatch.setattr(faster_rcnn, "class_groups", class_groups)
        boxes, scores, classes = (field[0] for field in faster_rcnn.candidates(images)[:3])
        is_threat = (classes == 0) & (scores > 0.001)
        return bool((box_iou(threat_box, boxes[is_threat]) > 0.99).any())

    assert finds_threat([[0], [1]])
    assert not finds_threat([[0, 1]])


@torch.no_grad()
def test_each_group_of_fcos_has_a_candidate_in_every_cell():
    model = build_model(Network(base="fcos"), 3).eval()
    model.head.classification_head.cls_logits.bias[1] = 9
    model.class_groups = [[0, 2], [1]]
    candidates = model.candidates(torch.randn(1, 3, 64, 96))
    threats, context = candidates.classes[0].chunk(2)
    assert len(threats) == 8 * 12 + 4 * 6 + 2 * 3 + 2 + 1
    assert (threats != 1).all()
    assert (context == 1).all()
    assert torch.equal(*candidates.boxes_xyxy[0].chunk(2))


@pytest.mark.long
@pytest.mark.parametrize(
    ("base", "builder", "side", "first_label"),
    [
        ("fcos", detection.fcos_resnet50_fpn, 128, 0),
        ("ssd", detection.ssd300_vgg16, 300, 1),
        ("faster-rcnn", detection.fasterrcnn_resnet50_fpn, 128, 1),
    ],
)
@torch.no_grad()
def test_torchvisions_weights_give_torchvisions_best_detection(base, builder, side, first_label, tmp_path):
    torch.manual_seed(0)
    sizes = {} if base == "ssd" else {"min_size": side, "max_size": side}
    theirs = builder(weights=None, weights_backbone=None, num_classes=2 + first_label, **sizes).eval()
    theirs.score_thresh = 0
    for name, layer in theirs.named_modules():  # Untrained, these layers would let the activations grow without bound.
        if name.endswith("bn3"):
            layer.weight.fill_(0.1)
    rgb = torch.randint(0, 256, (1, 3, side, side), dtype=torch.uint8)
    if base == "ssd":
        theirs.backbone.features[0].weight.div_(100)
    if base == "fcos":
        nn.init.ones_(theirs.head.regression_head.bbox_reg.bias)
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    (wanted,) = theirs(list(rgb / 255))

    pretrained = read_pretrained(tmp_path / "weights.pth")
    ours, share = build_pretrained_model(Network(base=base, size="m"), ["a", "b"], pretrained)
    boxes, scores, classes = (field[0] for field in ours.eval().candidates(ours.normalise(rgb))[:3])
    nearest = (boxes.clamp(0, side) - wanted["boxes"][0]).abs().sum(1).argmin()
    assert share == pytest.approx(1)
    assert boxes[nearest].clamp(0, side).tolist() == pytest.approx(wanted["boxes"][0].tolist(), abs=0.3)
    assert scores[nearest].item() == pytest.approx(wanted["scores"][0].item(), abs=2e-3)
    assert classes[nearest] + first_label == wanted["labels"][0]
